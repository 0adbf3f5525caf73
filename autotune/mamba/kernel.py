"""`autotune mamba`, and what the other commands need to know of the state update."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from autotune.device import Device
from autotune.engines.engine import Engine
from autotune.engines.kernel import EngineKernel, Named
from autotune.engines.names import COUNT, DEVICE, matched
from autotune.engines.vllm.engine import VLLM
from autotune.errors import InputError
from autotune.models.files import Model, size
from autotune.models.quantisation import half_dtype
from autotune.models.split import Sizes, Split, share

if TYPE_CHECKING:
    from autotune.mamba.target import MambaTarget

_NAME = rf"headdim=(?P<width>{COUNT}),dstate=(?P<state>{COUNT}),{DEVICE},cache_dtype=(?P<cache>\w+)\.json"
_USUAL = {"head_dim": 64, "state": 128, "heads": 64, "groups": 8, "dtype": "bf16", "cache_dtype": "fp32"}
_TYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_FIELDS = {
    "head_dim": ("mamba_head_dim", "mamba_d_head", "mamba_headdim"),
    "state": ("ssm_state_size", "mamba_d_state", "mamba_state_dim", "state_size"),
    "heads": ("mamba_num_heads", "mamba_n_heads", "n_mamba_heads"),
    "groups": ("mamba_n_groups", "mamba_ngroups", "n_groups"),
}


@dataclass(frozen=True)
class Flags:
    """Tune vLLM's Mamba state update. Sizes that you leave out are those of --model, or else of Nemotron-3-Nano."""

    head_dim: Annotated[int | None, Option("--head-dim", "--headdim", help="A head's width.  [default: 64]")] = None
    state: Annotated[int | None, Option("--state", "--dstate", help="The state's size.  [default: 128]")] = None
    heads: Annotated[int | None, Option("--heads", "--nheads", help="Of the whole layer.  [default: 64]")] = None
    groups: Annotated[int | None, Option("--groups", "--ngroups", help="Of heads that share B and C.")] = None
    dtype: Annotated[str | None, Option(help="Of the inputs: bf16 or fp16.  [default: bf16]")] = None
    cache_dtype: Annotated[
        str | None, Option("--cache-dtype", "--mamba-ssm-cache-dtype", help="fp32, bf16 or fp16.  [default: fp32]")
    ] = None
    max_requests: Annotated[int | None, Option(help="The largest batch.  [default: 512]")] = None


def _of_model(model: Model) -> Sizes | None:
    """None if it has no Mamba layer."""
    text = model.text
    found: Sizes = {flag: value for flag, names in _FIELDS.items() if (value := size(text, names))}
    if "state" not in found:
        return None
    if model.is_of("mamba2"):
        found = {"head_dim": size(text, ["head_dim"]), "heads": size(text, ["num_heads"]), **found}
    inner = size(text, ["mamba_d_ssm"]) or (
        (size(text, ("mamba_expand", "expand")) or 2) * (size(text, ["hidden_size"]) or 0)
    )
    heads = found.get("heads") or inner // (found.get("head_dim") or inner or 1)  # the first Mamba has one, as wide
    if not heads or not (width := found.get("head_dim") or inner // heads):
        raise model.missing("the width of a Mamba head", _FIELDS["head_dim"], "--head-dim")
    cache = text.get("mamba_ssm_cache_dtype") or ("float32" if model.is_of("nemotron_h") else None)
    types = {"dtype": half_dtype(model), "cache_dtype": _TYPES.get(str(cache), half_dtype(model))}
    return {"groups": 1, **found, "heads": heads, "head_dim": width, **types}


def _on_one_gpu(whole: Sizes, split: Split) -> Sizes:
    types = {name: _TYPES.get(whole[name], whole[name]) for name in ("dtype", "cache_dtype")}
    if whole["heads"] == 1:
        return {**whole, **types, "head_dim": share("the Mamba layer's width", whole["head_dim"], split.tp)}
    groups = whole["groups"] // split.tp if whole["groups"] % split.tp == 0 else 1
    return {**whole, **types, "heads": share("the number of Mamba heads", whole["heads"], split.tp), "groups": groups}


def _layer(base: Sizes, given: Sizes, split: Split) -> Sizes:
    whole = {**base, **given}
    return _on_one_gpu(
        {**whole, "groups": 1} if "groups" not in given and whole["heads"] % whole["groups"] else whole, split
    )


class Mamba(EngineKernel):
    name, layer_name, warning, prefix = "mamba", "Mamba", "Using default Mamba SSU config", "headdim="
    engines, flags, unit = (VLLM,), Flags, "requests"

    def layers(self, model: Model | None, given: Sizes, split: Split, engine: Engine, device: Device) -> list[Sizes]:
        base = _USUAL if model is None else _of_model(model)
        return [_layer(base, given, split)] if base else []

    def named(self, file_name: str) -> Named:
        found = matched(_NAME, file_name, "headdim=64,dstate=128,device_name=NVIDIA_L4,cache_dtype=float32.json")
        if found["cache"] not in ("float16", "float32"):
            raise InputError(f"vLLM never asks for cache_dtype={found['cache']}. For 16 bits it asks for float16.")
        sizes = {"head_dim": int(found["width"]), "state": int(found["state"]), "cache_dtype": _TYPES[found["cache"]]}
        return Named(VLLM, sizes, found["device"])

    def named_layer(self, named: Named, model: Model | None, given: Sizes, split: Split) -> Sizes:
        """Its keys count heads too, so a guess at their number changes little."""
        guessed = {**_USUAL, "heads": 1, "groups": 1} if named.sizes["head_dim"] > 256 else _USUAL
        layer = {**_layer((model and _of_model(model)) or guessed, given, split), **named.sizes}
        return {**layer, "cache_dtype": layer["dtype"]} if layer["cache_dtype"] == "fp16" else layer

    def target(self, engine: Engine, sizes: Sizes) -> "MambaTarget":
        from autotune.mamba.problem import MambaProblem
        from autotune.mamba.target import MambaTarget

        return MambaTarget(MambaProblem(**sizes))
