"""Times calls as serving runs them: replayed from a CUDA graph, each on other inputs, so that L2 does not help."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from autotune.compat.stall import stall
from autotune.measure.results import Timing
from autotune.measure.rounds import time_in_rounds


@dataclass(frozen=True)
class Recording:
    replay: Callable[[], Any]
    calls: int
    result: Any = None  # of the last call; a replay writes it again, and other recordings may overwrite it


def _call_all(calls: Sequence[Callable[[], Any]]) -> None:
    for call in calls:
        call()


class Timer:
    """Without a GPU it uses the wall clock, which says nothing about any GPU."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._stream = torch.cuda.Stream(device) if self._on_gpu else None
        self._keeper: torch.cuda.CUDAGraph | None = None
        self._last_mark: Any = None

    def release(self) -> None:
        """Let go of the graphs' memory."""
        self._keeper = None

    def record(self, calls: Sequence[Callable[[], Any]], is_graphed: bool = True) -> Recording:
        """The calls must have run before, so that nothing compiles now.

        Without a graph they follow each other as fast as they can, so the slower of the host and the GPU sets the time.
        """
        if not self._on_gpu:
            return Recording(calls[-1], 1)
        if not is_graphed:
            return Recording(partial(_call_all, calls), len(calls))
        graph, result = torch.cuda.CUDAGraph(), None
        torch.cuda.synchronize()
        # Not torch.cuda.graph, which collects garbage and empties the allocator's cache at every capture.
        with torch.cuda.stream(self._stream):
            # All graphs share one pool, which lives as long as one of them does. A pool each would fill the GPU.
            graph.capture_begin(pool=self._keeper.pool() if self._keeper else None)
            try:
                for call in calls:
                    result = None  # frees it for the next call, as a model would
                    result = call()
            finally:
                graph.capture_end()
        self._keeper = graph
        return Recording(graph.replay, len(calls), result)

    def _mark(self) -> torch.cuda.Event | float:
        """Notes the time at which the device has done all that was launched so far."""
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _replay(self, recording: Recording) -> Callable[[], float]:
        """Starts a replay, and returns what waits for it and gives its microseconds a call."""
        start = self._last_mark
        recording.replay()
        end = self._last_mark = self._mark()

        def time_us() -> float:
            if isinstance(end, float):
                return 1e6 * (end - start) / recording.calls
            end.synchronize()
            return 1e3 * start.elapsed_time(end) / recording.calls

        return time_us

    def _lead_in(self, recordings: Sequence[Recording], is_queued: bool = False) -> None:
        """The host queues the timed replays during an untimed one, so that no launch gap is counted."""
        if self._on_gpu:
            started = time.perf_counter()
            recordings[-1].replay()
            if is_queued:
                stall(2 * len(recordings) * (time.perf_counter() - started))
        self._last_mark = self._mark()

    def sample(self, recordings: Sequence[Recording], is_queued: bool = False) -> list[float]:
        """Returns the microseconds a call, for each recording in turn.

        With `is_queued` the GPU waits until the host has launched them, so that only the GPU's time counts.
        """
        self._lead_in(recordings, is_queued)
        pending = [self._replay(recording) for recording in recordings]
        return [time_us() for time_us in pending]

    def head_to_head(self, recordings: Sequence[Recording], rounds: int) -> np.ndarray:
        """Returns the microseconds a call, as [rounds, recordings]."""
        if self._on_gpu:
            self.sample(recordings)  # A graph's first replay also uploads it.
        self._lead_in(recordings)
        pending = time_in_rounds(range(len(recordings)), lambda at: self._replay(recordings[at]), rounds)
        return np.array([[time_us() for time_us in own] for own in pending.values()]).T


def median_and_spread(samples: Sequence[float] | np.ndarray) -> tuple[float, float]:
    """The spread is half the range of the middle half."""
    low, middle, high = np.percentile(samples, [25, 50, 75])
    return float(middle), float(high - low) / 2


def summarise(times_us: Sequence[float] | np.ndarray, row_error: float | None = None) -> Timing:
    return Timing(*median_and_spread(times_us), row_error)
