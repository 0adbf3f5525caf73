"""`autotune norm`, and what the other commands need to know of RMS norms."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

from typer import Option

from autotune.models.files import Model, size
from autotune.models.quantisation import half_dtype
from autotune.models.split import Split, share
from autotune.norm.problem import NormProblem
from autotune.operation import SizedOperation
from autotune.problem import Problem


@dataclass(frozen=True)
class NormFlags:
    """Tune an RMS norm: each of --model's, or one with these sizes."""

    width: Annotated[int | None, Option(help="Of a row.  [default: 2048]")] = None
    heads: Annotated[int | None, Option(help="The rows of a token, if it has several.")] = None
    gated: Annotated[bool, Option("--gated", help="It has a gate after it, and no residual before it.")] = False
    dtype: Annotated[str | None, Option(help="bf16 or fp16.  [default: bf16]")] = None
    fp8: Annotated[bool, Option("--fp8", help="It quantises its rows, for a projection in block fp8.")] = False
    max_tokens: Annotated[int | None, Option(help="The largest bucket.  [default: 4096]")] = None


class Norm(SizedOperation):
    name = "norm"
    layer_name = "the norms"
    function = "rms_norm"
    flags = NormFlags
    problem = NormProblem
    target_path = "autotune.norm.target:NormTarget"
    has_run: ClassVar = {"sm_90": ("bf16", "fp16", "fp8")}

    def samples(self) -> Mapping[Problem, Sequence[int]]:
        gated = NormProblem(128, 32, gated=True, dtype="fp16")
        return {NormProblem(7168): (1,), gated: (4096,), NormProblem(fp8=True): (4096,)}

    def of_model(self, model: Model, split: Split) -> Iterator[Problem]:
        text, dtype = model.text, half_dtype(model)
        if not any(name.endswith(("norm_eps", "norm_epsilon")) for name in text):
            return
        for name in ("hidden_size", "q_lora_rank"):
            if width := size(text, [name]):
                yield NormProblem(width, dtype=dtype)
        if (heads := size(text, ["linear_num_value_heads"])) and (width := size(text, ["linear_value_head_dim"])):
            yield NormProblem(width, share("linear attention's heads", heads, split.tp), gated=True, dtype=dtype)


NORM = Norm()
