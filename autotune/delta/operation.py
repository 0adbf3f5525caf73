"""`autotune delta`, and what the other commands need to know of the gated delta rule."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

from typer import Option

from autotune.delta.problem import DeltaProblem
from autotune.models.files import Model, size
from autotune.models.quantisation import half_dtype
from autotune.models.split import Split, share
from autotune.operation import SizedOperation
from autotune.problem import Problem


@dataclass(frozen=True)
class DeltaFlags:
    """Tune the gated delta rule's decode step: that of --model, or one with these sizes on one GPU."""

    key_heads: Annotated[int | None, Option(help="Query and key heads.  [default: 16]")] = None
    value_heads: Annotated[int | None, Option(help="Value heads.  [default: 32]")] = None
    key_dim: Annotated[int | None, Option(help="The width of a query and a key.  [default: 128]")] = None
    value_dim: Annotated[int | None, Option(help="The width of a value.  [default: 128]")] = None
    dtype: Annotated[str | None, Option(help="bf16 or fp16.  [default: bf16]")] = None
    state_dtype: Annotated[str | None, Option(help="fp32, bf16 or fp16.  [default: fp32]")] = None
    max_requests: Annotated[int | None, Option(help="The largest bucket.  [default: 256]")] = None


class Delta(SizedOperation):
    name = "delta"
    layer_name = "the gated delta rule's decode step"
    function = "gated_delta_step"
    flags = DeltaFlags
    problem = DeltaProblem
    target_path = "autotune.delta.target:DeltaTarget"
    has_run: ClassVar = {"sm_90": ("bf16", "fp16")}
    bucket_label = "requests"

    def samples(self) -> Mapping[Problem, Sequence[int]]:
        return {DeltaProblem(): (1,)}

    def of_model(self, model: Model, split: Split) -> Iterator[Problem]:
        names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim"
        key_heads, value_heads, key_dim, value_dim = (size(model.text, [f"linear_{name}"]) for name in names)
        if key_heads and value_heads and key_dim and value_dim:
            key_heads, value_heads = (
                share("linear attention's heads", each, split.tp) for each in (key_heads, value_heads)
            )
            dtype = half_dtype(model)
            state_dtype = "fp32" if model.text.get("mamba_ssm_dtype") == "float32" else dtype
            yield DeltaProblem(key_heads, value_heads, key_dim, value_dim, dtype, state_dtype)


DELTA = Delta()
