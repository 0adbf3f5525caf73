"""What the engines' plugins share: their switch, and which steps of a layer go to our kernel."""

from __future__ import annotations

import os
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby, pairwise
from typing import Any, ClassVar, NamedTuple

from autotune.device import Device
from autotune.engines.engine import Engine
from autotune.errors import InputError, printable, summary
from autotune.log import log
from autotune.problem import Problem, powers_of_two
from autotune.store import choices, missing
from autotune.store.comparisons import OURS, ROUTED, Comparison, Standing, takes_all
from autotune.store.loader import Loader, nearest, served_range

ON = ("1", "true", "on", "yes")
_OFF = ("", "0", "false", "off", "no")
_LARGEST = 1 << 31  # no step has as many tokens
_TO_COMPARE = "To compare: autotune missing --tune"


@dataclass(frozen=True)
class Switch:
    """What the plugin's variable asks for."""

    is_measured: bool = False  # ours runs where a comparison says that it wins
    forced: frozenset[str] = frozenset()  # operations that are ours everywhere

    @classmethod
    def of(cls, engine: Engine) -> Switch | None:
        """None if it is off."""
        text = os.environ.get(engine.switch, "")
        words = {word for word in text.lower().replace(",", " ").split() if word not in _OFF}
        if words - {*ON, "all", *engine.plugged}:
            known = ", ".join(engine.plugged)
            raise InputError(f"{engine.switch} is {printable(text, 60)!r}, and must be 1, all, or a list of: {known}")
        forced = frozenset(engine.plugged if "all" in words else words.difference(ON))
        return cls(not words.isdisjoint(ON), forced) if words else None

    def covers(self, op: str) -> bool:
        return self.is_measured or op in self.forced


class Span(NamedTuple):
    """Sizes that are decided alike."""

    low: int
    high: int
    standing: Standing | None  # of ours; None if they were not compared


class Choice:
    """Ours or the engine's, for each size and told kind of batch of one problem. What it lacks is noted as missing."""

    compiles_ahead: ClassVar[bool] = True  # not in a comparison, which has no request to keep waiting

    def __init__(self, engine: Engine, problem: Problem, device: Device, default: str, is_forced: bool) -> None:
        self._engine, self.problem, self._device, self.default = engine, problem, device, default
        self._is_forced, self._is_announced, self.is_cold = is_forced, False, self.compiles_ahead
        self._configs = Loader(problem, device, quiet=True)
        self._comparison: Comparison | None = None
        self.gap = ""  # why there is no comparison
        try:
            if not is_forced:
                self._comparison = choices.find(problem, device.name, engine.software(problem), default)
        except choices.NoChoiceError as error:
            self.gap = str(error)
        self._rows = self._comparison.rows if self._comparison else {}
        # A span ends wherever a row, a tuned config or a default one does.
        ends = set(powers_of_two(1, _LARGEST))
        for own in (self._rows, self._configs.tuned):
            buckets = {*problem.buckets, *own}
            ends |= {2 * max(own, default=1), *(served_range(bucket, buckets)[1] for bucket in buckets)}
        self._ends = sorted(ends)
        self._spans = {
            kind: [Span(low + 1, high, self._standing(high, kind)) for low, high in pairwise([0, *self._ends])]
            for kind in (None, *problem.told_kinds)
        }

    def _standing(self, size: int, kind: str | None, backend: str = OURS, other: str = "") -> Standing | None:
        """A row holds only for the config of ours that it was timed with."""
        if self._is_forced:
            return "wins"
        bucket = nearest(size, {*self.problem.buckets, *self._rows})
        if self._comparison is None or bucket not in self._rows or size > 2 * max(self._rows):
            return None
        is_current = self._rows[bucket].config == self._configs.serve(size).to_dict()
        return self._comparison.standing(backend, other or self.default, bucket, kind) if is_current else None

    def is_ours(self, size: int, kind: str | None = None) -> bool:
        """For a back end that shares our layout."""
        return self._spans[kind][bisect_left(self._ends, size)].standing == "wins"

    def router_wins(self, size: int) -> bool:
        """Whether our experts are faster behind our router than behind the engine's."""
        return self._standing(size, None, ROUTED, OURS) == "wins"

    def spans(self, largest: int, kind: str | None = None) -> list[Span]:
        """From 1 to `largest`, each as long as it can be."""
        within = (span for span in self._spans[kind] if span.low <= largest)
        runs = (list(run) for _, run in groupby(within, lambda span: span.standing))
        return [Span(run[0].low, min(run[-1].high, largest), run[0].standing) for run in runs]

    def standings(self, largest: int) -> set[Standing | None]:
        return {span.standing for kind in self._spans for span in self.spans(largest, kind)}

    def ever_wins(self, largest: int) -> bool:
        """If not, the engine can call its own back end directly, and we cost it nothing."""
        return "wins" in self.standings(largest)

    def largest_of_theirs(self, size: int) -> int:
        """The largest size up to this one that the engine's own back end serves, or 0."""
        spans = self._spans[None][: bisect_left(self._ends, size) + 1]
        return min(size, max((span.high for span in spans if span.standing != "wins"), default=0))

    def sizes_to_warm(self, largest: int) -> list[int]:
        """The smallest size for each config that ours will run with."""
        spans = (span for own in self._spans.values() for span in own)
        lows = sorted({span.low for span in spans if span.low <= largest and span.standing == "wins"})
        return list({repr(self._configs.serve(low).to_dict()): low for low in reversed(lows)}.values())

    def warm(self, largest: int, operation: Callable[..., Any], sample: Mapping[str, Any]) -> None:
        """Compiles all that ours will run with, once. If that fails, every step goes back to the engine."""
        from autotune.engines.declining import is_capturing, say_once
        from autotune.runtime.warmup import warm_sizes

        if self.is_cold and not is_capturing():
            self.is_cold = False
            try:
                warm_sizes(operation, self.sizes_to_warm(largest), sample)
            except Exception as error:
                self._spans = {
                    kind: [span._replace(standing="loses") for span in own] for kind, own in self._spans.items()
                }
                say_once(self.problem.in_words(), self._engine.title, f"ours did not start ({summary(error)})")

    def _ranges(self, largest: int, standing: Standing | None, kind: str | None = None) -> str:
        spans = (span for span in self.spans(largest, kind) if span.standing == standing)
        return ", ".join(f"{low} to {high}" if low < high else str(low) for low, high, _ in spans)

    def _account(self, largest: int, whole: bool | None) -> str:
        theirs, unit = f"{self._engine.title}'s {self.default}", self.problem.bucket_unit
        if self._is_forced:
            return f"runs on our kernel, as was asked, in place of {theirs}."
        if self.gap:
            return f"stays on {theirs}, because {self.gap}. {_TO_COMPARE}"
        usual, gaps = self._ranges(largest, "wins"), self._ranges(largest, None)
        places = [f"at {usual} {unit}"] if usual else []
        for kind in self.problem.told_kinds:
            if (own := self._ranges(largest, "wins", kind)) != usual:
                places.append(f"in {kind} batches at {own or 'no'} {unit}")
        won = ", ".join(places)
        rest = f" {gaps} {unit} were not compared with the configs that are served now. {_TO_COMPARE}" if gaps else ""
        if whole or self.standings(largest) == {"wins"}:
            return f"runs on our kernel, which was faster than {theirs}."
        if whole is None and won:
            return f"runs on our kernel {won}, and on {theirs} elsewhere.{rest}"
        return f"stays on {theirs}, since ours was not faster{' throughout' if won else ''}.{rest}"

    def announce(self, largest: int, whole: bool | None = None) -> None:
        """Says once what serves this layer. `whole` is the outcome, where the two cannot alternate."""
        if not self._is_announced:
            self._is_announced = True
            if gaps := [span.high for span in self.spans(largest) if span.standing is None]:
                missing.note(self.problem, self._device.name, gaps[-1], self._engine.name, self.default)
            log.warning("autotune: %s %s", self.problem.in_words(), self._account(largest, whole))


choice_for = cache(Choice)  # a model's layers of one shape share it


def takes_layer(parts: Sequence[tuple[Choice, int]]) -> bool:
    """Where the engine's back end has a layout of its own. Each of a layer's problems comes with its largest size."""
    is_taken = takes_all(each or "loses" for choice, largest in parts for each in choice.standings(largest))
    for choice, largest in parts:
        choice.announce(largest, is_taken)
    return is_taken


def start_plugin(engine: Engine, install: Callable[[Switch], None]) -> None:
    """What an engine's entry point does. Whatever stops the plugin, the server goes on, after one line."""
    try:
        if (switch := Switch.of(engine)) is None:
            return
        if (reason := engine.plugin_obstacle()) is None:
            return install(switch)
    except Exception as error:
        reason = str(error) if isinstance(error, InputError) else f"the plugin could not start ({summary(error)})"
    log.warning("autotune: %s keeps its own kernels, because %s.", engine.title, reason)
