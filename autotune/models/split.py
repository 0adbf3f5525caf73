"""How a model is split over GPUs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from autotune.errors import InputError

T = TypeVar("T")
Sizes = dict[str, Any]  # under the names of the command's flags


class SplitError(InputError):
    """A size does not divide over the GPUs."""


@dataclass(frozen=True)
class Split:
    """`tp` GPUs share a layer. They hold its experts in `ep` groups, and each group slices its experts further."""

    tp: int = 1
    ep: int = 1

    def __post_init__(self) -> None:
        for name, count in vars(self).items():
            if count < 1:
                raise InputError(f"--{name} {count} is not a number of GPUs. Use a whole number from 1.")

    @property
    def expert_tp(self) -> int:
        if self.tp % self.ep and self.ep % self.tp:
            raise SplitError(f"{self.ep} groups of experts do not lie evenly on {self.tp} GPUs")
        return max(1, self.tp // self.ep)


def share(what: str, total: int, parts: int) -> int:
    if total % parts:
        raise SplitError(f"{what}, {total}, does not divide by {parts}")
    return total // parts


def divided(split: Split, divide: Callable[[Split], T]) -> T:
    """`divide(split)`, or else an error that lists the splits that work."""

    def working(flag: str, others: Iterable[Split]) -> str:
        counts = []
        for other in others:
            try:
                divide(other)
            except SplitError:
                continue
            counts.append(str(getattr(other, flag)))
        return f"--{flag} {', '.join(counts)}" if counts else ""

    try:
        return divide(split)
    except SplitError as error:
        counts = range(1, 129)
        given = f"--tp {split.tp}" + (f" --ep {split.ep}" if split.ep > 1 else "")
        by_tp = working("tp", (replace(split, tp=count) for count in counts))
        by_ep = working("ep", (replace(split, ep=count) for count in counts if count <= max(split.tp, split.ep)))
        ways = " or ".join(filter(None, (by_tp, by_ep))) or working("tp", (Split(count) for count in counts))
        raise InputError(f"{given} cannot be used: {error}. These work: {ways}.") from None
