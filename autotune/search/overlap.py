"""Tunes several targets at once on the same GPUs.

A run leaves the GPU idle while it starts and compiles, and the cores idle in its final selection. Other runs fill those
gaps. Their workers take turns, so nothing else is on the GPU while a kernel is timed.
"""

import tempfile
import threading
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import replace
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from autotune import machine
from autotune.problem import cdiv
from autotune.search.run import TuneResult
from autotune.target import Target
from autotune.workers.group import LocalGroup, WorkerGroup
from autotune.workers.spawning import spare_cores

_AT_ONCE = 3
_LEAST_CORES = 4
_WORKER_BYTES = 2 << 30  # its context, references and graphs


class Share(NamedTuple):
    """What one run is given."""

    group: WorkerGroup
    jobs: int | None = None
    check: Callable[[], None] = lambda: None  # raises once the run is to stop


def fit_side_by_side(group: WorkerGroup, largest: Mapping[Target, int]) -> list[Target]:
    """Returns the targets that can share this group. `largest` has the largest size at which each is checked."""
    if not isinstance(group, LocalGroup) or spare_cores(len(group.gpus)) < _LEAST_CORES:
        return []
    room = min(machine.free_bytes(gpu) or 0 for gpu in group.gpus) / (_AT_ONCE + 1) - _WORKER_BYTES
    fitting = [each for each, size in largest.items() if each.memory_bytes(size) + each.reference_bytes(size) < room]
    return fitting if len(fitting) > 1 else []


def side_by_side(
    group: WorkerGroup, targets: list[Target], tune: Callable[[Target, Share], TuneResult]
) -> Generator[tuple[Target, Future[TuneResult]], None, None]:
    """Yields each run as it ends. Closing this stops the others, which keep their finished trials."""
    assert isinstance(group, LocalGroup)
    is_stopped = threading.Event()

    def check() -> None:
        if is_stopped.is_set():
            raise KeyboardInterrupt

    with tempfile.TemporaryDirectory(prefix="autotune-") as locks, threadpool_limits(1):
        share = Share(replace(group, locks=locks), cdiv(spare_cores(len(group.gpus)), 2), check)
        threads = ThreadPoolExecutor(_AT_ONCE)
        try:
            runs = {threads.submit(tune, target, share): target for target in targets}
            yield from ((runs[run], run) for run in as_completed(runs))
        finally:
            is_stopped.set()
            threads.shutdown(cancel_futures=True)
