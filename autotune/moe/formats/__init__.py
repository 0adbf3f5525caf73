"""The number formats of expert weights, one module each. Other code asks `problem.format`, and never tests its name."""

from autotune.moe.formats.base import WeightFormat
from autotune.moe.formats.fp8 import Fp8
from autotune.moe.formats.half import Half
from autotune.moe.formats.int4 import Int4
from autotune.moe.formats.integer import Integer
from autotune.moe.formats.mxfp4 import MXFP4
from autotune.moe.formats.nvfp4 import NVFP4
from autotune.moe.shape import MoEShape

_OURS = Half("bf16", 16), Half("fp16", 16), Fp8("fp8", 8), MXFP4("mxfp4", 4), NVFP4("nvfp4", 4), Int4("int4", 4)
_OF_ENGINES = Integer("int8_w8a16", 8), Integer("int4_w4a16", 4)  # as their Triton kernels take them
FORMATS: dict[str, WeightFormat] = {each.name: each for each in (*_OURS, *_OF_ENGINES)}
INT4_NAMES = "int4", "int4_w4a16"  # ours and the engines'; either is taken for the other
# Other names, as torch and the engines' tuning scripts spell them.
ALIASES = {"bfloat16": "bf16", "float16": "fp16", "fp8_w8a8": "fp8", "int4": "int4_w4a16"}


def format_of(shape: MoEShape) -> WeightFormat:
    return FORMATS[shape.dtype]
