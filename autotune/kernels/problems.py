"""The problems of our own kernels, by operation."""

from autotune.kernels.attention.problem import DecodeProblem, MLAProblem, VarlenProblem
from autotune.kernels.moe.problem import MoEProblem
from autotune.problem import Problem

PROBLEMS: dict[str, type[Problem]] = {kind.op: kind for kind in (MoEProblem, DecodeProblem, MLAProblem, VarlenProblem)}
