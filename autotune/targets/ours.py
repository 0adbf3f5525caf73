"""From a problem of one of our own kernels to its target."""

from autotune.kernels.attention.problem import AttentionProblem
from autotune.kernels.moe.problem import MoEProblem
from autotune.problem import Problem
from autotune.targets.attention import AttentionTarget
from autotune.targets.base import Target
from autotune.targets.moe import MoETarget


def target_for(problem: Problem) -> Target:
    if isinstance(problem, MoEProblem):
        return MoETarget(problem)
    assert isinstance(problem, AttentionProblem)
    return AttentionTarget(problem)
