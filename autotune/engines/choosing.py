"""Decides, from a stored comparison, which steps of a layer go to our kernel."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import NamedTuple

from autotune.device import Device
from autotune.engines import status
from autotune.engines.engine import Engine
from autotune.engines.status import LayerStatus, State
from autotune.problem import LARGEST_BUCKET, Problem, powers_of_two
from autotune.store import choices, missing
from autotune.store.comparisons import OURS, Comparison, Verdict, takes_all
from autotune.store.loader import Loader, completed, nearest, served_range

_LARGEST = 1 << 31  # No step has as many tokens.


class Span(NamedTuple):
    """A range of sizes that are decided alike."""

    low: int
    high: int
    verdict: Verdict | None  # on ours; None if these sizes were not compared


class Choice:
    """Decides whether a step of one problem runs our kernel or the engine's.

    The answer comes from the stored comparison, by the batch's size and, for prefill, by its kind. Sizes without a
    current comparison go to the engine, and `announce` notes them for `autotune missing`.
    """

    def __init__(self, engine: Engine, problem: Problem, device: Device, default: str, is_forced: bool) -> None:
        """`default` is the engine's own back end. If it is empty, it is taken to be that of the comparison."""
        self.problem = problem
        self.default = default
        self.gap = ""  # why there is no comparison
        self._engine = engine
        self._device = device
        self.is_forced = is_forced
        self._is_announced = False
        self._configs = Loader(problem, device, quiet=True)
        self.comparison: Comparison | None = None
        try:
            if not is_forced:
                find = partial(choices.find, problem, device.name, engine.software(problem))
                self.default = default or find(None).default
                self.comparison = find(self.default)
        except choices.NoChoiceError as error:
            self.gap = str(error)
        self._rows = self.comparison.rows if self.comparison else {}
        self._timed = {bucket: completed(problem, row.config) for bucket, row in self._rows.items()}
        self._ends = self._span_ends()
        self._spans = {
            kind: [Span(low + 1, high, self._verdict(high, kind)) for low, high in pairwise([0, *self._ends])]
            for kind in (None, *problem.told_kinds)
        }

    @property
    def title(self) -> str:
        return self.problem.in_words()

    def _span_ends(self) -> list[int]:
        """A span ends wherever the reach of a compared bucket, a tuned config or a default does."""
        ends = set(powers_of_two(1, _LARGEST))
        for own in (self._rows, self._configs.tuned):
            buckets = {*self.problem.buckets, *own}
            ends.add(2 * max(own, default=1))
            ends.update(served_range(bucket, buckets)[1] for bucket in buckets)
        return sorted(ends)

    def _verdict(self, size: int, kind: str | None) -> Verdict | None:
        return "wins" if self.is_forced else self._compared(size, kind, OURS, self.default)

    def _compared(self, size: int, kind: str | None, backend: str, rival: str) -> Verdict | None:
        """A compared bucket holds only for the config of ours that it was timed with."""
        bucket = nearest(size, {*self.problem.buckets, *self._rows})
        if self.comparison is None or bucket not in self._rows or size > 2 * max(self._rows):
            return None
        if self._timed[bucket] != self._configs.serve(size).to_dict():
            return None
        return self.comparison.verdict(backend, rival, bucket, kind)

    def is_ours(self, size: int, kind: str | None = None) -> bool:
        return self._spans[kind][bisect_left(self._ends, size)].verdict == "wins"

    def spans(self, largest: int, kind: str | None = None) -> list[Span]:
        """Returns the spans from 1 to `largest`, each as long as it can be."""
        within = (span for span in self._spans[kind] if span.low <= largest)
        runs = (list(run) for _, run in groupby(within, lambda span: span.verdict))
        return [Span(run[0].low, min(run[-1].high, largest), run[0].verdict) for run in runs]

    def verdicts(self, largest: int) -> set[Verdict | None]:
        return {span.verdict for kind in self._spans for span in self.spans(largest, kind)}

    def ever_wins(self, largest: int) -> bool:
        return "wins" in self.verdicts(largest)

    def takes(self, first: int, last: int, kind: str | None = None) -> bool:
        """Tells whether ours may have all of these sizes: it must win at some, and lose at none."""
        return takes_all(span.verdict or "loses" for span in self.spans(last, kind) if span.high >= first)

    def reach(self, largest: int) -> int:
        """Returns the largest size up to which ours may have all sizes from 1, or 0."""
        return max((span.high for span in self.spans(largest) if self.takes(1, span.high)), default=0)

    def largest_of_theirs(self, size: int) -> int:
        """Returns the largest size up to this one that the engine's own back end serves, or 0."""
        spans = self._spans[None][: bisect_left(self._ends, size) + 1]
        return min(size, max((span.high for span in spans if span.verdict != "wins"), default=0))

    def sizes_to_warm(self, largest: int) -> list[int]:
        """Returns the smallest size for each config that ours will run with."""
        spans = (span for own in self._spans.values() for span in own)
        lows = sorted({span.low for span in spans if span.low <= largest and span.verdict == "wins"})
        return list({repr(self._configs.serve(low).to_dict()): low for low in reversed(lows)}.values())

    def _ranges(self, largest: int, verdict: Verdict | None, kind: str | None = None) -> str:
        spans = (span for span in self.spans(largest, kind) if span.verdict == verdict)
        return ", ".join(f"{low} to {high}" if low < high else str(low) for low, high, _ in spans)

    def _where_ours_wins(self, largest: int) -> str:
        unit = self.problem.bucket_unit
        usual = self._ranges(largest, "wins")
        places = [f"at {usual} {unit}"] if usual else []
        for kind in self.problem.told_kinds:
            own = self._ranges(largest, "wins", kind)
            if own != usual:
                places.append(f"in {kind} batches at {own} {unit}" if own else f"never in {kind} batches")
        return ", ".join(places)

    def _account(self, largest: int, takes_whole: bool | None, command: str) -> str:
        theirs = f"{self._engine.title}'s {self.default or 'kernel'}"
        if self.is_forced:
            return f"runs on our kernel, as was asked, in place of {theirs}."
        if self.gap:
            return f"stays on {theirs}, because {self.gap}. To compare: {command}"
        if takes_whole or self.verdicts(largest) == {"wins"}:
            return f"runs on our kernel, which was faster than {theirs}."
        won = self._where_ours_wins(largest)
        advice = ""
        if gaps := self._ranges(largest, None):
            unit = self.problem.bucket_unit
            advice = f" {gaps} {unit} were not compared with the configs that are served now. To compare: {command}"
        if takes_whole is None and won:
            return f"runs on our kernel {won}, and on {theirs} elsewhere.{advice}"
        return f"stays on {theirs}, since ours was not faster{' throughout' if won else ''}.{advice}"

    def status(self, largest: int, takes_whole: bool | None, command: str) -> LayerStatus:
        """`takes_whole` is the outcome where the two cannot take turns, and `command` would fill a gap."""
        verdicts = self.verdicts(largest)
        state: State = "shared" if takes_whole is None and "wins" in verdicts else "engine"
        if None in verdicts:
            state = "uncompared"
        elif takes_whole or verdicts == {"wins"}:
            state = "ours"
        is_limited = self.problem.most_useful < LARGEST_BUCKET
        title = f"{self.title}, up to {largest} {self.problem.bucket_unit}," if is_limited else self.title
        return LayerStatus(state, f"{title} {self._account(largest, takes_whole, command)}")

    def keep_quiet(self) -> None:
        """Marks the choice as announced, where another has already said what serves its layer."""
        self._is_announced = True

    def announce(self, largest: int, takes_whole: bool | None = None) -> None:
        """Says once what serves this layer. `takes_whole` is the outcome where the two cannot take turns."""
        if self._is_announced:
            return
        self._is_announced = True
        command = ""
        if gaps := [span.high for span in self.spans(largest) if span.verdict is None]:
            command = missing.note(self.problem, self._device.name, gaps[-1], self._engine.name, self.default)
        status.report(self.problem, self.status(largest, takes_whole, command))


def wins_whole(parts: Sequence[tuple[Choice, int]]) -> bool:
    """Tells whether ours may have all sizes of these problems. A size that was not compared counts as lost."""
    return takes_all(each or "loses" for choice, largest in parts for each in choice.verdicts(largest))


def takes_layer(parts: Sequence[tuple[Choice, int]]) -> bool:
    """Decides and announces whether ours replaces a back end that has a layout of its own.

    Each of the layer's problems comes with its largest size.
    """
    is_taken = wins_whole(parts)
    for choice, largest in parts:
        choice.announce(largest, is_taken)
    return is_taken
