"""How a model is split over GPUs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

from autotune.errors import InputError, printable
from autotune.problem import cdiv

T = TypeVar("T")
MOST_GPUS = 4096


class SplitError(InputError):
    """A size does not divide over the GPUs."""


@dataclass(frozen=True)
class Split:
    """`tp` GPUs share an attention layer, in each of `dp` replicas.

    An MoE layer is spread over all of them. They hold its experts in `ep` groups, and each group slices its experts
    further. With `redundant` copies, the groups hold that many experts more between them.
    """

    tp: int = 1
    ep: int = 1
    dp: int = 1
    redundant: int = 0
    mlp_tp: int | None = None  # the GPUs that share a dense MLP, where an engine sets them apart from `tp`
    shared_tp: int | None = None  # the same for a shared expert

    def __post_init__(self) -> None:
        for name in ("tp", "dp", "ep", "mlp_tp", "shared_tp"):
            if (count := getattr(self, name)) is not None and not 1 <= count <= MOST_GPUS:
                raise InputError(
                    f"--{name} {printable(count)} is not a number of GPUs. Use a whole number from 1 to {MOST_GPUS}."
                )
        if self.redundant < 0:
            raise InputError(f"--redundant-experts {printable(self.redundant)} must be 0 or more.")

    @property
    def gpus(self) -> int:
        """`ep` beyond `tp` implies replicas."""
        return max(self.tp * self.dp, self.ep)

    @property
    def replicas(self) -> int:
        """The data-parallel copies of each attention layer."""
        return self.gpus // self.tp

    @property
    def expert_tp(self) -> int:
        if self.gpus % self.ep or self.gpus % (self.tp * self.dp):
            raise SplitError(f"{self.ep} groups of experts do not lie evenly on {self.tp * self.dp} GPUs")
        return self.gpus // self.ep

    def experts_held(self, experts: int) -> list[int]:
        """The distinct counts among the groups, the larger first."""
        if self.redundant:
            if self.ep == 1:
                raise InputError("--redundant-experts needs expert parallelism. Add --enable-expert-parallel.")
            return [share("the number of experts with their copies", experts + self.redundant, self.ep)]
        if 0 < experts < self.ep:
            raise SplitError(f"{experts} experts are too few for {self.ep} groups")
        return distinct([cdiv(experts, self.ep), experts // self.ep])


def distinct(values: Iterable[T]) -> list[T]:
    """Returns the distinct values, in order. They need not be hashable."""
    found: list[T] = []
    for value in values:
        if value not in found:
            found.append(value)
    return found


def share(what: str, total: int, parts: int) -> int:
    if total % parts:
        raise SplitError(f"{what}, {printable(total)}, does not divide by {parts}")
    return total // parts


def divided(split: Split, divide: Callable[[Split], T]) -> T:
    """`divide(split)`, or else an error that lists the splits that work."""

    def working(flag: str, others: Iterable[Split]) -> str:
        counts = []
        for other in others:
            try:
                divide(other)
            except InputError:
                continue
            counts.append(str(getattr(other, flag)))
        return f"--{flag} {', '.join(counts)}" if counts else ""

    try:
        return divide(split)
    except SplitError as error:
        counts = range(1, 129)
        given = f"--tp {split.tp}" + "".join(
            f" --{flag} {n}" for flag in ("dp", "ep") if (n := getattr(split, flag)) > 1
        )
        by_tp = working("tp", (replace(split, tp=count) for count in counts))
        by_ep = working("ep", (replace(split, ep=count) for count in counts if count <= split.gpus))
        ways = " or ".join(filter(None, (by_tp, by_ep))) or working("tp", (Split(count) for count in counts))
        raise InputError(f"{given} cannot be used: {error}. These work: {ways}.") from None
