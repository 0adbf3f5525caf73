"""The number formats of expert weights, one module each. Other code asks `problem.format`, and never tests its name."""

from autotune.moe.formats.base import WeightFormat
from autotune.moe.formats.fp8 import Fp8
from autotune.moe.formats.half import Half
from autotune.moe.formats.integer import Integer

FORMATS: dict[str, WeightFormat] = {
    each.name: each
    for each in (Half("bf16", 16), Half("fp16", 16), Fp8("fp8", 8), Integer("int8_w8a16", 8), Integer("int4_w4a16", 4))
}
# Other names, as torch and the engines' tuning scripts spell them.
ALIASES = {"bfloat16": "bf16", "float16": "fp16", "fp8_w8a8": "fp8", "int4": "int4_w4a16"}
