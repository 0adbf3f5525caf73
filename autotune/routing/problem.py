"""The sizes and the rule of a router."""

from dataclasses import dataclass
from typing import ClassVar

from autotune.errors import InputError
from autotune.problem import Config, Problem, one_of

SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
MOST_EXPERTS = 4096


@dataclass(frozen=True)
class RouteConfig(Config):
    warps: int = one_of(1, 2, 4, default=1)  # for each token


@dataclass(frozen=True)
class RouteProblem(Problem):
    """The defaults are Qwen3-30B-A3B's."""

    op: ClassVar = "route"
    structures: ClassVar = (RouteConfig,)
    buckets: ClassVar = (1, 8, 64, 512, 4096)

    experts: int = 128
    topk: int = 8
    scoring: str = "softmax"
    bias: bool = False
    groups: int | None = None
    topk_groups: int | None = None

    def __post_init__(self) -> None:
        self.require_positive("experts", "topk", "groups", "topk_groups", most=MOST_EXPERTS)
        self.require_switches("bias")
        self.require_one_of("scoring", SCORINGS)
        groups, chosen = self.groups or 1, self.topk_groups or 1
        if self.experts % groups or chosen > groups:
            raise InputError(
                f"--groups {groups} must divide {self.experts} experts, and be at least {chosen} chosen ones."
            )
        if self.topk > (left := self.experts // groups * chosen):
            raise InputError(f"--topk {self.topk} is more than the {left} experts that a token can choose from.")
        object.__setattr__(self, "groups", groups if chosen < groups else None)
        object.__setattr__(self, "topk_groups", chosen if chosen < groups else None)
