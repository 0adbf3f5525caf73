"""`autotune linear`, and what the other commands need to know of projections."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from typer import Option

from autotune.device import Device
from autotune.models.files import Model
from autotune.models.split import Split
from autotune.operation import SizedOperation
from autotune.parsing import parse_sizes
from autotune.problem import Config, Problem
from autotune.projection.model import decode_projections
from autotune.projection.problem import LinearProblem


@dataclass(frozen=True)
class LinearFlags:
    """Tune a projection of a few tokens: each of --model's, or one with these sizes on one GPU."""

    n: Annotated[int | None, Option("--n", help="Outputs.  [default: 5120]")] = None
    k: Annotated[int | None, Option("--k", help="Inputs.  [default: 2048]")] = None
    dtype: Annotated[str | None, Option(help="Of the weights: bf16, fp16 or fp8.  [default: bf16]")] = None
    block_shape: Annotated[
        str | None, Option(metavar="NxK", help="fp8 weights under one scale.  [default: 128x128]")
    ] = None
    scales: Annotated[str | None, Option(help="fp8 without blocks: channel or tensor.")] = None
    input_dtype: Annotated[str | None, Option(help="Beside fp8 weights: bf16 or fp16.  [default: bf16]")] = None
    heads: Annotated[int | None, Option(help="Each has a matrix of its own, as in MLA's absorbed products.")] = None
    transposed: Annotated[bool, Option("--transposed", help="The weights' outputs lie side by side.")] = False
    float32_out: Annotated[bool, Option("--float32-out", help="The result is float32.")] = False
    max_tokens: Annotated[int | None, Option(help="The largest bucket.  [default: 64]")] = None

    def __post_init__(self) -> None:
        if isinstance(self.block_shape, str):
            object.__setattr__(self, "block_shape", parse_sizes("--block-shape", self.block_shape, "128x128"))


class Linear(SizedOperation):
    name = "linear"
    layer_name = "the projections"
    function = "linear"
    flags = LinearFlags
    problem = LinearProblem
    target_path = "autotune.projection.target:LinearTarget"
    has_run: ClassVar = {"sm_90": ("bf16", "fp16", "fp8")}

    def samples(self) -> Mapping[Problem, Sequence[int]]:
        absorbed = LinearProblem(512, 128, "fp16", heads=16, transposed=True)
        return {LinearProblem(2880, 2880): (1, 8, 512), LinearProblem(dtype="fp8"): (1, 8, 64), absorbed: (1,)}

    def of_model(self, model: Model, split: Split) -> Iterator[Problem]:
        return decode_projections(model, split)

    def shared_bytes(self, problem: Any, config: Config, device: Device) -> int:
        return problem.shared_bytes(config)


LINEAR = Linear()
