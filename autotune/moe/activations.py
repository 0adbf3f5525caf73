"""The activations of an expert. `KINDS` has an entry for each, and `kernels/steps.py` its step in the kernels."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from autotune.errors import InputError, printable
from autotune.problem import suggest

_LARGEST_CONSTANT = 65_504  # fp16's largest value


@dataclass(frozen=True)
class Kind:
    reference: Callable[..., Tensor]  # takes gate and up in float32, then the constants
    is_gated: bool = True
    clamps: str | None = "before"  # where a limit clamps the gate: "before" or "after" its curve; None if it takes none
    usual_limit: float | None = None
    usual_constants: tuple[float, ...] = ()
    aliases: tuple[str, ...] = ()


def _situ(gate: Tensor, up: Tensor, gate_bound: float, up_bound: float | None = None) -> Tensor:
    up = up if up_bound is None else up_bound * torch.tanh(up / up_bound)
    return gate_bound * torch.tanh(gate / gate_bound) * gate.sigmoid() * up


KINDS = {
    "silu": Kind(lambda gate, up: functional.silu(gate) * up, aliases=("swish", "swiglu")),
    "gelu": Kind(lambda gate, up: functional.gelu(gate) * up),
    "gelu_tanh": Kind(
        lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
        aliases=("gelu-tanh", "gelu_pytorch_tanh", "gelu_new", "gelu_fast"),
    ),
    "relu2": Kind(lambda rows, same: rows.relu().square(), is_gated=False, clamps=None),
    "swigluoai": Kind(
        lambda gate, up, alpha: gate * (alpha * gate).sigmoid() * (up + 1), usual_limit=7.0, usual_constants=(1.702,)
    ),
    "swiglustep": Kind(lambda gate, up: functional.silu(gate) * up, clamps="after", usual_limit=7.0),
    "situ": Kind(_situ, clamps=None, usual_constants=(4.0, 25.0)),
}
NAMES = {spelling: name for name, kind in KINDS.items() for spelling in (name, *kind.aliases)}


def _constant(what: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-3 <= value <= _LARGEST_CONSTANT:
        raise InputError(f"{what} is {printable(value)}. It must be a number from 0.001 to {_LARGEST_CONSTANT}.")
    return float(value)


@dataclass(frozen=True)
class Activation:
    """What turns an expert's gate and up rows, g and u, into one row. docs/api.md has the formulas.

    Args:
        name: silu, gelu, gelu_tanh, relu2, swigluoai, swiglustep or situ.
        limit: Clamps g from above, and u from both sides. 7 for swigluoai and swiglustep, unless it is given.
        constants: For swigluoai, the factor inside the sigmoid. For situ, the bound of g and perhaps that of u.
    """

    name: str = "silu"
    limit: float | None = None
    constants: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name not in NAMES:
            raise InputError(f"The activation {printable(self.name)} is not supported. {suggest(self.name, KINDS)}")
        kind = KINDS[name := NAMES[self.name]]
        if self.limit is not None and kind.clamps is None:
            raise InputError(f"The activation {name} has no clamp. Drop swiglu_limit (--swiglu-limit).")
        constants = kind.usual_constants if self.constants is None else self.constants
        most = len(kind.usual_constants)
        if not isinstance(constants, tuple | list) or not min(1, most) <= len(constants) <= most:
            raise InputError(f"The activation {name} takes up to {most} constants, not {printable(constants)}.")
        object.__setattr__(self, "name", name)
        limit = kind.usual_limit if self.limit is None else _constant("swiglu_limit", self.limit)
        object.__setattr__(self, "limit", limit)
        object.__setattr__(self, "constants", tuple(_constant(f"A constant of {name}", each) for each in constants))

    @property
    def is_gated(self) -> bool:
        return KINDS[self.name].is_gated

    @property
    def reach(self) -> float:
        """How large gate and up must get before all of the activation shows."""
        return self.limit or max((1.0, *(self.constants or ())[:1]))

    def fields(self) -> dict[str, object]:
        """Returns it as fields of `MoEProblem`. What is usual is None, and so stays out of a file's name."""
        return {
            "ungated": not self.is_gated,
            "activation": None if self.name in ("silu", "relu2") else self.name,
            "swiglu_limit": self.limit,
            "activation_constants": None if self.constants == KINDS[self.name].usual_constants else self.constants,
        }

    def reference(self, rows: Tensor) -> Tensor:
        """Takes the first GEMM's result, gate columns then up columns, in float32."""
        kind = KINDS[self.name]
        gate, up = rows.chunk(2, dim=-1) if kind.is_gated else (rows, rows)
        if self.limit is None:
            return kind.reference(gate, up, *self.constants or ())
        up = up.clamp(-self.limit, self.limit)
        if kind.clamps == "after":
            return kind.reference(gate, 1.0).clamp(max=self.limit) * up
        return kind.reference(gate.clamp(max=self.limit), up, *self.constants or ())
