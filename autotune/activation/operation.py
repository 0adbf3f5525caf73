"""`autotune activate`, and what the other commands need to know of shared experts' activations."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

from typer import Option

from autotune.activation.problem import ActivateProblem
from autotune.models.experts import shared_expert
from autotune.models.files import Model, size
from autotune.models.quantisation import half_dtype
from autotune.models.split import Split, share
from autotune.operation import SizedOperation
from autotune.problem import Problem


@dataclass(frozen=True)
class ActivateFlags:
    """Tune a shared expert's activation: that of --model, or one with these sizes on one GPU."""

    width: Annotated[int | None, Option(help="Of a token's result.  [default: 512]")] = None
    ungated: Annotated[bool, Option("--ungated", help="It takes one row, as relu2 does.")] = False
    gate_width: Annotated[int | None, Option(help="The inputs of the gate that weights the expert, if any.")] = None
    dtype: Annotated[str | None, Option(help="bf16 or fp16.  [default: bf16]")] = None
    max_tokens: Annotated[int | None, Option(help="The largest bucket.  [default: 4096]")] = None


class Activate(SizedOperation):
    name = "activate"
    layer_name = "the shared expert's activation"
    function = "activate"
    flags = ActivateFlags
    problem = ActivateProblem
    target_path = "autotune.activation.target:ActivateTarget"
    has_run: ClassVar = {"sm_90": ("bf16", "fp16")}

    def samples(self) -> Mapping[Problem, Sequence[int]]:
        return {ActivateProblem(gate_width=2048): (1,), ActivateProblem(5376, ungated=True, dtype="fp16"): (1,)}

    def of_model(self, model: Model, split: Split) -> Iterator[Problem]:
        if shared := shared_expert(model):
            gate_width = size(model.text, ["hidden_size"]) if shared.has_gate else None
            width = share("the shared expert's width", shared.width, split.shared_tp or split.tp)
            yield ActivateProblem(width, shared.is_ungated, gate_width, half_dtype(model))


ACTIVATE = Activate()
