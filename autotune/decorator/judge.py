"""Checks a call's candidates against its reference, and sorts them into groups that agree."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from autotune.decorator.agreement import Output, Outputs, difference, unlike_values
from autotune.decorator.job import BUCKET, Candidate, Job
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


class Judge:
    """In a worker, the job's folder holds each group's result, for the next worker if this one dies."""

    def __init__(self, job: Job, memories: Sequence[Tensor], device: Device, folder: Path | None = None) -> None:
        self._job, self._folder = job, folder
        self._sandbox = Sandbox(job, memories, device, is_apart=folder is not None)
        self._groups: list[Outputs] = []
        while folder and (file := folder / f"group-{len(self._groups)}").exists():
            self._groups.append({name: Output(*parts) for name, parts in torch.load(file).items()})

    def _output(self, outputs: Outputs, name: str) -> Output:
        return outputs.get(name) or Output.untouched(self._sandbox.before(name))

    def _expected(self, outputs: Outputs) -> Mapping[str, Tensor]:
        if (expected := self._job.expected) is None or isinstance(expected, Mapping):
            return expected or {}
        names = [name for name in self._job.arguments.views if name in outputs]
        if len(names) != len(expected):
            raise WrongResultError(
                f"it writes to {len(names)} tensors, and the reference gives {len(expected)}; a dict would name them"
            )
        return dict(zip(names, expected, strict=True))

    def _require_expected(self, outputs: Outputs) -> None:
        for name, wanted in self._expected(outputs).items():
            found = self._output(outputs, name).values
            if wanted.numel() != found.numel():
                raise WrongResultError(f"{name} has shape {list(found.shape)}, and the reference {list(wanted.shape)}")
            wanted, everywhere = wanted.reshape(found.shape).to(found.device), torch.ones_like(found, dtype=torch.bool)
            if unlike := unlike_values(found, wanted, everywhere, self._sandbox.tolerances[name]):
                raise WrongResultError(f"{name} differs from the reference in {unlike}")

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
            outputs = self._sandbox.observe(launch := candidate.opened())
            self._require_expected(outputs)
            timing = Timing(self._sandbox.time_us(launch))
            group, differences = self._group(outputs)
        except Exception as error:
            is_wrong = isinstance(error, WrongResultError)
            failure = Failure("wrong_result", str(error)) if is_wrong else Failure(launch_status(error), summary(error))
            return Outcome(candidate, failure=failure, measure_s=time.monotonic() - started)
        return Judged(
            config=candidate,
            timings={BUCKET: timing},
            measure_s=time.monotonic() - started,
            group=group,
            differences=differences,
            written=sum(int(output.written.sum()) for output in outputs.values()),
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
