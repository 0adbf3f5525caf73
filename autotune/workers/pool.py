"""Several runners, one for each GPU of a kind, as one."""

import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from autotune.errors import AutotuneError
from autotune.log import log
from autotune.measure.results import Failure, HeadToHead, Outcome
from autotune.problem import Config
from autotune.target import Case
from autotune.workers.runner import Runner

_POLL_S = 0.005


class LostError(AutotuneError):
    """A runner's process or machine is gone."""


class PoolRunner:
    """A lost member's trials go to the others. Head-to-heads may be run from several threads; each stays on one GPU."""

    def __init__(self, members: Sequence[Runner]) -> None:
        self._flying: dict[Runner, dict[Config, Mapping[int, float]]] = {member: {} for member in members}
        self._idle, self._changed = list(members), threading.Condition()

    @property
    def capacity(self) -> int:
        return sum(member.capacity for member in self._flying)

    @property
    def width(self) -> int:
        return len(self._flying)

    def now(self) -> float:
        return time.monotonic()

    def _drop(self, member: Runner, error: LostError) -> None:
        orphans = self._flying.pop(member)
        if member in self._idle:
            self._idle.remove(member)
        if not self._flying:
            raise AutotuneError(f"All workers are lost ({error}). Run the same command; finished trials are kept.")
        log.warning("autotune: a worker was lost (%s). The other %d go on.", error, len(self._flying))
        for config, cutoffs_us in orphans.items():
            self.submit(config, cutoffs_us)

    def submit(self, config: Config, cutoffs_us: Mapping[int, float]) -> None:
        member = min(self._flying, key=lambda each: len(self._flying[each]) / each.capacity)
        self._flying[member][config] = cutoffs_us
        member.submit(config, cutoffs_us)

    def collect(self, timeout_s: float) -> list[Outcome]:
        deadline, outcomes = self.now() + timeout_s, []
        while True:
            for member in list(self._flying):
                try:
                    for outcome in member.collect(0):
                        del self._flying[member][outcome.config]
                        outcomes.append(outcome)
                except LostError as error:
                    self._drop(member, error)
            if outcomes or self.now() >= deadline:
                return outcomes
            time.sleep(_POLL_S)

    def abandon(self) -> None:
        for member, flying in self._flying.items():
            flying.clear()
            member.abandon()

    def _on_one(self, method: str, *args: Any) -> Any:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._idle or not self._flying)
                if not self._flying:
                    raise AutotuneError("All workers are lost. Run the same command; finished trials are kept.")
                member = self._idle.pop()
            try:
                return getattr(member, method)(*args)
            except LostError as error:
                with self._changed:
                    self._drop(member, error)
            finally:
                with self._changed:
                    self._idle += [member] if member in self._flying else []
                    self._changed.notify_all()

    def verify(self, config: Config, cases: Sequence[Case]) -> Failure | None:
        return self._on_one("verify", config, cases)

    def head_to_head(self, bucket: int, configs: Sequence[Config]) -> HeadToHead | Failure:
        return self._on_one("head_to_head", bucket, configs)
