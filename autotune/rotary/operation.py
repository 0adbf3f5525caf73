"""`autotune rope`, and what the other commands need to know of RoPE with the cache write."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

from typer import Option

from autotune.attention.flags import DecodeFlags
from autotune.attention.layers import AttentionLayer, LatentLayer
from autotune.attention.model import text_layers
from autotune.models.files import Model
from autotune.models.split import Split
from autotune.operation import SizedOperation
from autotune.problem import Problem
from autotune.rotary.problem import RopeProblem


@dataclass(frozen=True)
class RopeFlags:
    """Tune the heads' norms, RoPE and the cache write: those of --model, or with these sizes on one GPU."""

    heads: Annotated[int | None, Option(help="Query heads.  [default: 32]")] = None
    kv_heads: Annotated[int | None, Option(help="Key and value heads.  [default: 4]")] = None
    head_dim: Annotated[int | None, Option(help="The width of a query and a key.  [default: 128]")] = None
    value_dim: Annotated[int | None, Option(help="The width of a value, if it differs.")] = None
    dtype: Annotated[str | None, Option(help="bf16 or fp16.  [default: bf16]")] = None
    kv_dtype: Annotated[str | None, Option(help="Of the cache: the same, or fp8.")] = None
    max_tokens: Annotated[int | None, Option(help="The largest bucket.  [default: 4096]")] = None


def problem_before(layer: AttentionLayer) -> RopeProblem:
    """Returns what comes before one GPU's share of an attention layer."""
    if isinstance(layer, LatentLayer):
        return RopeProblem(layer.heads, 1, layer.rope or 64, layer.latent, layer.dtype or "bf16", layer.kv_dtype)
    sizes = layer.heads, layer.kv_heads or layer.heads, layer.head_dim or 128, layer.value_dim
    return RopeProblem(*sizes, layer.dtype or "bf16", layer.kv_dtype)


class Rope(SizedOperation):
    name = "rope"
    layer_name = "RoPE with the cache write"
    function = "rope_and_cache"
    flags = RopeFlags
    problem = RopeProblem
    target_path = "autotune.rotary.target:RopeTarget"
    has_run: ClassVar = {"sm_90": ("bf16", "fp16", "fp8")}

    def samples(self) -> Mapping[Problem, Sequence[int]]:
        return {RopeProblem(): (4096,), RopeProblem(16, 1, 64, 512, kv_dtype="fp8"): (1,)}

    def of_model(self, model: Model, split: Split) -> Iterator[Problem]:
        for layer in text_layers(model, DecodeFlags()):
            if getattr(layer, "rope", None) != 0:
                yield problem_before(layer.on_one_gpu(split))


ROPE = Rope()
