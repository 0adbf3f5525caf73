"""`autotune mamba`, and what the other commands need to know of the state update."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from autotune.device import Device
from autotune.engines.engine import Engine
from autotune.engines.tuned.kernel import TunedKernel
from autotune.engines.tuned.names import COUNT, DEVICE, FileName, matched
from autotune.engines.vllm.engine import VLLM
from autotune.errors import InputError
from autotune.models.files import Model
from autotune.models.recurrent import TYPES, MambaLayer, mamba_layer
from autotune.models.split import Split, share
from autotune.parsing import stated

if TYPE_CHECKING:
    from autotune.engines.tuned.mamba.target import MambaTarget

_NAME = rf"headdim=(?P<width>{COUNT}),dstate=(?P<state>{COUNT}),{DEVICE},cache_dtype=(?P<cache>\w+)\.json"


@dataclass(frozen=True)
class MambaFlags:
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


@dataclass(frozen=True)
class MambaName(FileName):
    head_dim: int
    state: int
    cache_dtype: str


def _on_one_gpu(base: MambaLayer, flags: MambaFlags, split: Split) -> MambaLayer:
    whole = replace(base, **{name: value for name, value in stated(flags).items() if name != "max_requests"})
    whole = replace(
        whole,
        groups=1 if flags.groups is None and whole.heads % whole.groups else whole.groups,
        dtype=TYPES.get(whole.dtype, whole.dtype),
        cache_dtype=TYPES.get(whole.cache_dtype, whole.cache_dtype),
    )
    if whole.heads == 1:
        return replace(whole, head_dim=share("the Mamba layer's width", whole.head_dim, split.tp))
    groups = whole.groups // split.tp if whole.groups % split.tp == 0 else 1
    return replace(whole, heads=share("the number of Mamba heads", whole.heads, split.tp), groups=groups)


class TunedMamba(TunedKernel[MambaFlags, MambaLayer, MambaName]):
    name = "mamba"
    layer_name = "Mamba"
    warning = "Using default Mamba SSU config"
    name_start = r"headdim=\d{1,9},dstate=\d{1,9}"
    engines = (VLLM,)
    flags = MambaFlags

    def layers(
        self, engine: Engine, model: Model | None, flags: MambaFlags, split: Split, device: Device
    ) -> list[MambaLayer]:
        base = MambaLayer() if model is None else mamba_layer(model)
        return [_on_one_gpu(base, flags, split)] if base else []

    def target(self, engine: Engine, layer: MambaLayer, flags: MambaFlags | None = None) -> "MambaTarget":
        from autotune.engines.tuned.mamba.problem import MambaProblem
        from autotune.engines.tuned.mamba.target import MambaTarget

        return MambaTarget(MambaProblem(**vars(layer)))

    def parse_name(self, file_name: str) -> MambaName:
        found = matched(_NAME, file_name, "headdim=64,dstate=128,device_name=NVIDIA_L4,cache_dtype=float32.json")
        if found["cache"] not in ("float16", "float32"):
            raise InputError(f"vLLM never asks for cache_dtype={found['cache']}. For 16 bits it asks for float16.")
        return MambaName(VLLM, found["device"], int(found["width"]), int(found["state"]), TYPES[found["cache"]])

    def named_layer(
        self, name: MambaName, engine: Engine, model: Model | None, flags: MambaFlags, split: Split
    ) -> MambaLayer:
        """The file's keys count heads too, so a guess at their number changes little."""
        guessed = MambaLayer(heads=1, groups=1) if name.head_dim > 256 else MambaLayer()
        layer = _on_one_gpu((model and mamba_layer(model)) or guessed, flags, split)
        cache_dtype = layer.dtype if name.cache_dtype == "fp16" else name.cache_dtype  # One name covers all 16 bits.
        return replace(layer, head_dim=name.head_dim, state=name.state, cache_dtype=cache_dtype)
