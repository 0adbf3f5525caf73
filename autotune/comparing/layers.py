"""Compares the back ends of one layer after another.

Each back end has a supervised child. They build, compile and check side by side, and then take turns on the GPU, in
several rounds, so that drift and heat fall on all alike.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple

import numpy as np

from autotune import machine
from autotune.backend import OperationTarget
from autotune.comparing.worker import OUT_OF_MEMORY, ComparisonWorker
from autotune.device import Device
from autotune.engines.baseline import Candidates
from autotune.engines.engine import Engine
from autotune.errors import AutotuneError
from autotune.measure.rounds import time_in_rounds
from autotune.measure.timer import summarise
from autotune.problem import Config
from autotune.store.comparisons import OURS, Comparison, Row, Time, backend_named
from autotune.store.loader import Loader
from autotune.workers.spawning import spare_cores, started_early
from autotune.workers.supervisor import Call, Death, Supervised, call_all

_ROUNDS = 7
_USUAL_CHILDREN = 4  # started at once, since importing an engine takes longer than most comparisons
_MOST_CHILDREN = 6
_HELPERS = 3  # further children that only compile ours
_PURPOSE = "comparing"
_CONTEXT_BYTES = 2 << 30
_SPARED = "it takes long to build, so it is timed only with --all-backends"
TIMEOUT_S = 180.0  # some back ends compile with nvcc when they are first called
_BUILD_TIMEOUT_S = 1800.0  # for one that is known to, and that FlashInfer's autotuner may then try in many forms
_LONGEST_SILENCE_S = 15


@dataclass(frozen=True)
class _Job:
    target: OperationTarget
    kinds: Sequence[str]
    configs: Mapping[int, Config]  # ours, by bucket
    candidates: Candidates


class _Times(NamedTuple):
    """The times of one back end at one bucket, by kind of batch."""

    as_run: Mapping[str, Time]
    on_gpu: Mapping[str, Time] | None = None  # without the host's share, for a step outside a graph


def _by_kind(kinds: Sequence[str], rounds: Sequence[Sequence[float]]) -> dict[str, Time]:
    timings = zip(kinds, map(summarise, np.transpose(rounds)), strict=True)
    return {kind: (round(timing.time_us, 2), round(timing.spread_us, 2)) for kind, timing in timings}


def importing_early(engine: Engine) -> AbstractContextManager[None]:
    """Within this, the children of a later comparison import the engine."""
    modules = [ComparisonWorker.__module__, *filter(None, (each.baseline for each in engine.integrations))]
    environment = {**engine.quiet, **os.environ, engine.switch: "0", "TRITON_INTERPRET": "0"}
    return started_early(_USUAL_CHILDREN + _helpers(), _PURPOSE, modules, environment)


def _helpers() -> int:
    return min(_HELPERS, spare_cores() // 4)


class Comparer:
    def __init__(
        self,
        engine: Engine,
        device: Device,
        environment: Mapping[str, str],
        seed: int = 0,
        timeout_s: float = TIMEOUT_S,
        builds_all: bool = False,
        say: Callable[[str], None] = lambda text: None,
    ) -> None:
        """`environment` is the server's: it names the folders of tuned files."""
        self._engine = engine
        self._device = device
        self._seed = seed
        self._timeout_s = timeout_s
        self._builds_all = builds_all
        self._say = say
        self._started = self._said = time.monotonic()
        self._environment = {**environment, engine.switch: "0", "TRITON_INTERPRET": str(int(device.is_interpreter))}
        self._children: list[Supervised] = []  # the first builds only ours, since the plugin cannot be taken out again
        self._helpers: list[Supervised] = []

    def __enter__(self) -> Comparer:
        return self

    def __exit__(self, *error: object) -> None:
        for child in (*self._children, *self._helpers):
            child.stop()

    def _new_child(self) -> Supervised:
        return Supervised(ComparisonWorker, (self._engine, self._device), self._environment, _PURPOSE)

    def _child(self, number: int) -> Supervised:
        while len(self._children) <= number:
            self._children.append(self._new_child())
        return self._children[number]

    def _ask(
        self, calls: Mapping[Supervised, tuple[Any, ...]], names: Mapping[Supervised, str], where: str = ""
    ) -> dict[Supervised, Any]:
        """A death comes back as text, like any other failure. `names` has the back end of each child."""

        def timeout_s(child: Supervised, method: str) -> float:
            builds = method in ("enter", "record") and names[child].startswith(self._engine.slow_to_build)
            return max(self._timeout_s, _BUILD_TIMEOUT_S) if builds else self._timeout_s

        def tell(waiting: Sequence[Supervised]) -> None:
            if (now := time.monotonic()) - self._said >= _LONGEST_SILENCE_S:
                self._said = now
                work = "timing" if calls[waiting[0]][0] == "sample" else "building and checking"
                self._say(f"  {now - self._started:.0f} s: {where}{work} {', '.join(names[each] for each in waiting)}")

        results = call_all(
            {child: Call(method, tuple(args), timeout_s(child, method)) for child, (method, *args) in calls.items()},
            tell,
        )
        return {
            child: f"{'hung' if result.timed_out else 'crashed'}: {result.cause}"
            if isinstance(result, Death)
            else result
            for child, result in results.items()
        }

    def _at_once(self, needed_bytes: int) -> int:
        if self._device.is_interpreter:
            return _MOST_CHILDREN
        return max(1, min(_MOST_CHILDREN, (machine.free_bytes(self._device) or 0) // (needed_bytes + _CONTEXT_BYTES)))

    def _waves(self, names: Sequence[str], needed_bytes: int) -> Iterator[dict[Supervised, str]]:
        """Yields as many back ends at once as the GPU's memory holds. Ours and the default come first."""
        count = self._at_once(needed_bytes)
        for first in range(0, len(names), count):
            theirs = [name for name in names[first : first + count] if name != OURS]
            wave = {self._child(1 + at): name for at, name in enumerate(theirs)}
            yield {**wave, self._child(0): OURS} if OURS in names[first : first + count] else wave

    def _time(self, job: _Job, wave: dict[Supervised, str], not_run: dict[str, str]) -> dict[str, dict[int, _Times]]:
        """Returns the times by back end and bucket. One that fails anywhere is used nowhere."""
        everyone = list(wave)
        times = {name: dict[int, _Times]() for name in wave.values()}

        def ask(calls: Mapping[Supervised, tuple[Any, ...]], where: str = "") -> dict[Supervised, Any]:
            results = self._ask(calls, wave, where)
            for child, result in results.items():
                if isinstance(result, str):
                    not_run[wave[child]] = f"{where}{result}"
                    del times[wave.pop(child)]
            return results

        def take_turns(where: str, is_queued: bool) -> dict[Supervised, dict[str, Time]]:
            def sample(child: Supervised) -> Any:
                """One that has failed in an earlier round is not asked again."""
                return ask({child: ("sample", is_queued)}, where)[child] if child in wave else None

            samples = time_in_rounds(wave, sample, 1 if self._device.is_interpreter else _ROUNDS)
            return {child: _by_kind(job.kinds, samples[child]) for child in wave}

        flags = job.candidates.flags
        seed = self._seed
        largest = max(job.configs)
        ask({child: ("enter", job.target, name, flags.get(name, ""), seed, largest) for child, name in wave.items()})
        for bucket in sorted(job.configs, reverse=True):
            where = f"at {bucket} {job.target.problem.bucket_unit}, "
            is_graphed = bucket <= job.candidates.largest_graphed
            ask(dict.fromkeys(wave, ("record", job.configs[bucket], bucket, is_graphed)), where)
            as_run = take_turns(where, is_queued=False)
            on_gpu = {} if is_graphed else take_turns(where, is_queued=True)
            for child, name in wave.items():
                times[name][bucket] = _Times(as_run[child], on_gpu.get(child))
        self._ask({child: ("leave",) for child in everyone if child in wave}, wave)
        return times

    def _is_spared(self, name: str) -> bool:
        return not self._builds_all and name.startswith(self._engine.slow_to_build)

    def start_for(self, targets: Iterable[OperationTarget]) -> None:
        """Starts at once all the children that will be needed, since importing an engine takes long."""
        self._child(_USUAL_CHILDREN - 1)
        if any(target.compiles_slowly for target in targets) and not self._device.is_interpreter:
            self._helpers = [self._new_child() for _ in range(_helpers())]

    def compile_ours(self, target: OperationTarget, buckets: Sequence[int], configs: Loader) -> str | None:
        """Runs ours in the engine's layer at these sizes, which leaves its kernels in Triton's cache.

        The helpers share the sizes. Returns why it failed, if it did.
        """
        at_once = self._at_once(2 * target.memory_bytes(max(buckets)))
        names = dict.fromkeys([self._child(0), *self._helpers][:at_once], OURS)
        records = [("record", configs.serve(bucket).config, bucket, False) for bucket in sorted(buckets, reverse=True)]
        rounds = (records[first : first + len(names)] for first in range(0, len(records), len(names)))
        enter: Sequence[tuple[Any, ...]] = [("enter", target, OURS, "", self._seed, max(buckets))] * len(names)
        failure = None
        for calls in (enter, *rounds):
            failure = failure or next(
                filter(None, self._ask(dict(zip(names, calls, strict=False)), names).values()), None
            )
        self._ask(dict.fromkeys(names, ("leave",)), names)
        return failure

    def compare(
        self, target: OperationTarget, buckets: Sequence[int], configs: Loader, flag: str | None = None
    ) -> Comparison:
        """`flag` is that with which the user names a back end."""
        problem, title = target.problem, self._engine.title
        (candidates,) = self._ask(
            {self._child(1): ("candidates", problem)}, {self._child(1): f"{title}'s layer"}
        ).values()
        if not isinstance(candidates, Candidates):
            raise AutotuneError(f"{title} could not build {problem.in_words()}: {candidates}.")
        if target.compiles_slowly and self._helpers:
            self.compile_ours(target, buckets, configs)  # A failure shows again below, and is recorded there.
        ours = {bucket: configs.serve(bucket).config for bucket in buckets}
        job = _Job(target, target.timed_kinds, ours, candidates)
        baseline = candidates.default if flag is None else backend_named(candidates.flags, flag)
        if baseline not in candidates.flags:
            why = candidates.refused.get(baseline, f"it has {', '.join(candidates.flags)} for it")
            raise AutotuneError(f"{title} does not run {problem.in_words()} with {flag}: {why}.")
        others = [name for name in candidates.flags if name != baseline]
        spared = list(filter(self._is_spared, others))
        not_run = {**candidates.refused, **dict.fromkeys(spared, _SPARED)}
        times = {}
        # Each holds our weights or cache, for the reference, and the engine's copy.
        needed_bytes = 2 * target.memory_bytes(max(buckets))
        for wave in self._waves([OURS, baseline, *(name for name in others if name not in spared)], needed_bytes):
            times.update(self._time(job, wave, not_run))
        for name in [name for name, why in not_run.items() if OUT_OF_MEMORY in why]:  # it may fit alone
            del not_run[name]
            (alone,) = self._waves([name], needed_bytes)
            times.update(self._time(job, alone, not_run))
        if not times:
            raise AutotuneError(f"No back end ran {problem.in_words()}. {baseline}: {not_run[baseline]}.")
        rows = {}
        for bucket in sorted(ours):
            timed = {name: own[bucket] for name, own in times.items() if bucket in own}
            rows[bucket] = Row(
                configs.serve(bucket).to_dict(),
                bucket <= candidates.largest_graphed,
                {name: each.as_run for name, each in timed.items()},
                {name: each.on_gpu for name, each in timed.items() if each.on_gpu},
            )
        return Comparison(
            software=self._engine.software(problem),
            date=date.today().isoformat(),
            default=candidates.default,
            flags=dict(candidates.flags),
            alternating=list(candidates.same_layout),
            not_run=not_run,
            rows=rows,
            told_kinds=list(problem.told_kinds),
        )
