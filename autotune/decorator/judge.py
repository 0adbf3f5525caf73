"""Checks a call's candidates against its reference, and sorts them into groups that agree."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

import torch
from torch import Tensor

from autotune.decorator.agreement import Output, Outputs, difference, unlike_values
from autotune.decorator.job import BUCKET, Candidate, Job, Launch
from autotune.decorator.sandbox import Sandbox
from autotune.device import Device
from autotune.errors import summary
from autotune.measure.bench import launch_status
from autotune.measure.correctness import WrongResultError
from autotune.measure.results import Failure, Outcome, Timing
from autotune.measure.rounds import time_in_rounds
from autotune.measure.timer import summarise

_ROUNDS = 7
_MOST_GROUPS = 32
_GROUP_BYTES = 2 << 30  # beyond the first few groups


@dataclass(frozen=True)
class Judged(Outcome):
    """A candidate that ran. Whether it is right shows only when the groups are counted."""

    group: int | None = None  # None if it agrees with no other, and there was no room to keep its result
    differences: Mapping[int, str] = field(default_factory=dict)  # from the groups before its own
    written: int = 0  # elements
    rewritten: int = 0
    stores: int = 0  # as `written`, with the zeros that were stored over zeros


class Judge:
    """In a worker, the job's folder holds each group's result, for the next worker if this one dies."""

    def __init__(self, job: Job, memories: Sequence[Tensor], device: Device, folder: Path | None = None) -> None:
        self.job = job
        self._folder = folder
        self._sandbox = Sandbox(job, memories, device)
        self._groups: list[Outputs] = []
        while folder and (file := folder / f"group-{len(self._groups)}").exists():
            self._groups.append({name: Output(*parts) for name, parts in torch.load(file).items()})

    def _output(self, outputs: Outputs, name: str) -> Output:
        return outputs.get(name) or Output.untouched(self._sandbox.before(name))

    def _expected(self, outputs: Outputs) -> Mapping[str, Tensor]:
        if (expected := self.job.expected) is None or isinstance(expected, Mapping):
            return expected or {}
        views = self.job.arguments.views
        distinct = {view: name for name, view in reversed(list(views.items())) if name in self._sandbox.tolerances}
        names = [name for name, view in views.items() if distinct.get(view) == name]  # An alias counts once.
        written = {name for name in names if name in outputs}
        if len(written) > len(expected):
            raise WrongResultError(
                f"it writes to {len(written)} tensors, and the reference gives {len(expected)}; a dict would name them"
            )
        # An output that holds its result already, as zeros may, shows no write. Any tensor that matches stands for it.
        ways = [
            dict(zip(way, expected, strict=True)) for way in combinations(names, len(expected)) if written <= {*way}
        ]
        if not ways:
            raise WrongResultError(f"it has {len(names)} tensors, and the reference gives {len(expected)}")
        return next((way for way in ways if len(ways) == 1 or not self._mismatch(outputs, way)), ways[-1])

    def _mismatch(self, outputs: Outputs, expected: Mapping[str, Tensor]) -> str | None:
        for name, wanted in expected.items():
            found = self._output(outputs, name).values
            if wanted.numel() != found.numel():
                return f"{name} has shape {list(found.shape)}, and the reference {list(wanted.shape)}"
            wanted, everywhere = wanted.reshape(found.shape).to(found.device), torch.ones_like(found, dtype=torch.bool)
            if unlike := unlike_values(found, wanted, everywhere, self._sandbox.tolerances[name]):
                return f"{name} differs from the reference in {unlike}"
        return None

    def observed(self, launch: Launch) -> Outputs:
        """Launches once, and raises if the result is not the reference's."""
        outputs = self._sandbox.observe(launch)
        if mismatch := self._mismatch(outputs, self._expected(outputs)):
            raise WrongResultError(mismatch)
        return outputs

    def _difference(self, outputs: Outputs, others: Outputs) -> str | None:
        known = self._expected(outputs)
        for name in {**outputs, **others}:
            tolerance = None if name in known else self._sandbox.tolerances[name]
            if found := difference(self._output(outputs, name), self._output(others, name), tolerance):
                return f"{name} differs in {found}"
        return None

    def _group(self, outputs: Outputs) -> tuple[int | None, dict[int, str]]:
        differences: dict[int, str] = {}
        for at, others in enumerate(self._groups):
            if (found := self._difference(outputs, others)) is None:
                return at, differences
            differences[at] = found
        at, size = len(self._groups), sum(part.nbytes for output in outputs.values() for part in output)
        if at >= _MOST_GROUPS or (at > 3 and at * size > _GROUP_BYTES):
            return None, differences
        self._groups.append(outputs)
        if self._folder:
            torch.save({name: tuple(output) for name, output in outputs.items()}, draft := self._folder / "draft")
            draft.replace(self._folder / f"group-{at}")
        return at, differences

    def measure(self, candidate: Candidate) -> Outcome:
        started = time.monotonic()
        try:
            outputs = self.observed(launch := candidate.opened())
            timing = Timing(self._sandbox.time_us(launch))
            group, differences = self._group(outputs)
        except Exception as error:
            is_wrong = isinstance(error, WrongResultError)
            failure = Failure("wrong_result", str(error)) if is_wrong else Failure(launch_status(error), summary(error))
            return Outcome(candidate, failure=failure, measure_s=time.monotonic() - started)
        written = sum(int(output.written.sum()) for output in outputs.values())
        return Judged(
            config=candidate,
            timings={BUCKET: timing},
            measure_s=time.monotonic() - started,
            group=group,
            differences=differences,
            written=written,
            stores=written + self._sandbox.zeros_stored,
            rewritten=sum(int(output.rewritten.sum()) for output in outputs.values()),
        )

    def head_to_head(self, candidates: Sequence[Candidate], group: int) -> list[Outcome] | Failure:
        """Each is checked once more, since a race need not show the first time. Then they are timed in turns."""
        launches = {each: each.opened() for each in candidates}
        failed = []
        try:
            for candidate, launch in list(launches.items()):
                if found := self._difference(self._sandbox.observe(launch), self._groups[group]):
                    failed.append(Outcome(candidate, failure=Failure("wrong_result", f"when run again, {found}")))
                    del launches[candidate]
            samples = time_in_rounds(launches, lambda each: self._sandbox.time_us(launches[each]), _ROUNDS)
        except Exception as error:
            return Failure(launch_status(error), summary(error))
        return [*failed, *(Outcome(each, {BUCKET: summarise(times)}) for each, times in samples.items())]
