"""From flags, a model or a log to targets. Flags count before a model's fields, and both give whole-model sizes."""

from __future__ import annotations

import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from autotune.engines import files
from autotune.engines.problem import ENGINES, INTEGER_DTYPES
from autotune.errors import InputError
from autotune.kernels.attention.problem import AttentionProblem
from autotune.kernels.moe.problem import MoEProblem
from autotune.models import attention, experts
from autotune.models.files import Model
from autotune.models.formats import UnsupportedFormatError
from autotune.models.logs import missing_files
from autotune.models.split import Sizes, Split, divided
from autotune.targets.attention import AttentionTarget
from autotune.targets.engine import EngineTarget
from autotune.targets.moe import MoETarget

_USUAL = {"experts": 512, "hidden": 2048, "intermediate": 512, "topk": 10, "dtype": "bf16"}


def require_runnable(sizes: Sizes, engine: str) -> None:
    if engine == "native" and sizes["dtype"] in INTEGER_DTYPES:
        raise UnsupportedFormatError(sizes["dtype"], "Tune the engine's own kernel: add --engine vllm or sglang.")


def moe_target(sizes: Sizes, engine: str) -> MoETarget:
    """From one GPU's sizes."""
    sizes = dict(sizes)
    workload = sizes.pop("routing", "uniform"), sizes.pop("activation", "silu")
    sizes["ungated"] = sizes.get("ungated") or workload[1] == "relu2"
    if engine != "native":
        return EngineTarget(ENGINES[engine](**sizes), *workload)
    require_runnable(sizes, engine)
    if sizes.pop("group_size", None):
        raise InputError(f"--dtype {sizes['dtype']} has no groups. Drop --group-size.")
    sizes.pop("shared_experts", None)
    return MoETarget(MoEProblem(**sizes), *workload)


def moe_layer(model: Model | None, given: Sizes, split: Split, engine: str) -> MoETarget:
    whole = {**_USUAL, **given} if model is None else experts.whole_layer(model, given)
    if "shared_experts" not in whole and engine == "sglang" and model is not None:
        whole["shared_experts"] = int(experts.sglang_fuses_shared(model, whole, split))
    sizes = divided(split, lambda each: experts.on_one_gpu(whole, each, engine))
    if shared := sizes.pop("shared_experts", 0):
        if shared < 0 or sizes.get("global_experts"):
            raise InputError(f"--shared-experts {shared} must be 0 or more, and does not go with --ep.")
        sizes.update(experts=sizes["experts"] + shared, topk=sizes["topk"] + shared, shared_experts=shared)
    return moe_target(sizes, engine)


def named_layer(name: files.Name, engine: str, model: Model | None, given: Sizes) -> MoETarget:
    """The layer that an engine's file name stands for. What the name lacks is never guessed."""
    name.require_asked_by(engine)
    named = name.sizes(engine)
    known = given if model is None else experts.whole_layer(model, given)
    if lacking := [f"--{flag} N" for flag in ("hidden", "topk") if flag not in known]:
        raise InputError(
            f"The file's name holds neither the hidden size nor top-k. Supply --model, or {' and '.join(lacking)}."
        )
    total, width = known.get("experts", name.experts), known.get("intermediate", named["intermediate"])
    if width % named["intermediate"] or (total % name.experts and not 0 < name.experts - total <= 2):
        raise InputError(
            f"E={name.experts},N={name.width} is no share of {total} experts of width {width}. Check --model."
        )
    is_same = known.get("dtype") in ((named["dtype"],) if "dtype" in named else ("bf16", "fp16"))
    sizes = {flag: value for flag, value in known.items() if is_same or flag not in experts.FORMAT_FLAGS}
    sizes.pop("block_shape", None)
    if "block_shape" in named:
        sizes.pop("scales", None)
    elif engine == "vllm" and "scales" in sizes:  # vLLM's name does not tell channels from tensors
        named.pop("scales", None)
    sizes = {"dtype": "bf16", **sizes, **named}
    if total > name.experts:
        sizes["global_experts"] = total
    if shared := sizes.pop("shared_experts", max(0, name.experts - total)):
        sizes.update(topk=sizes["topk"] + shared, shared_experts=shared)
    if sizes["dtype"] in INTEGER_DTYPES and (group := sizes.get("group_size")):
        sizes["group_size"] = experts.finer("scale groups", group, sizes["intermediate"], sizes["hidden"])
    return moe_target(sizes, engine)


def as_native(target: MoETarget) -> MoETarget:
    sizes = {name: value for name, value in target.problem.shape().items() if name != "engine"}
    return moe_target({**sizes, "routing": target.routing, "activation": target.activation}, "native")


def names_in_log(source: str) -> list[tuple[str, files.Name]]:
    try:
        with Path(source).expanduser().open("rb") if source != "-" else sys.stdin.buffer as file:
            found = missing_files(file)
    except OSError as error:
        raise InputError(f"--from-log {source} cannot be read: {error.strerror}.") from None
    if not found:
        raise InputError(
            f'--from-log {source} holds no "Using default MoE config" warning. Paste it whole, up to the ".json".'
        )
    return [(engine, files.parse_name(name)) for engine, name in found]


def attention_target(kind: type[AttentionProblem], whole: Sizes, split: Split) -> AttentionTarget:
    wanted: dict[str, Any] = {each.name: whole[each.name] for each in fields(kind) if whole.get(each.name) is not None}
    kind(**wanted)  # what is wrong with the whole is no fault of the split
    return AttentionTarget(kind(**divided(split, lambda each: attention.on_one_gpu(wanted, each))))
