"""Chooses the buckets that a run tunes."""

from collections.abc import Sequence

from autotune.errors import InputError, printable
from autotune.parsing import parse_sizes
from autotune.problem import LARGEST_BUCKET, Problem


def buckets_of(problem: Problem, batch_sizes: str | None, largest: int | None) -> Sequence[int] | None:
    """Returns the buckets that `--batch-sizes` or `--max-UNIT` ask for, or None for the standard ones."""
    scale = problem.buckets_per_unit
    if largest is None:
        if batch_sizes is None:
            return None
        return [scale * size for size in parse_sizes("--batch-sizes", batch_sizes, "1,8,64")]
    if not 0 < scale * largest <= LARGEST_BUCKET or batch_sizes is not None:
        raise InputError(
            f"--max-{problem.batch_unit} {printable(largest)} must be from 1 to {LARGEST_BUCKET // scale}, "
            "and does not go with --batch-sizes."
        )
    return problem.buckets_up_to(scale * largest)
