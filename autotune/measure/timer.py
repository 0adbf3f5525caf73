"""Times calls as serving runs them: replayed from a CUDA graph, each on other inputs, so that L2 does not help."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from autotune.compat.stall import stall
from autotune.measure.results import Timing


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

    def sample(self, recordings: Sequence[Recording], is_queued: bool = False) -> list[float]:
        """Microseconds a call, for each recording in turn.

        With `is_queued` the GPU waits until the host has launched them, so that only the GPU's time counts.
        """
        if not self._on_gpu:
            clock = [time.perf_counter()]
            for recording in recordings:
                recording.replay()
                clock.append(time.perf_counter())
            return [1e6 * (end - start) for start, end in pairwise(clock)]
        events = [torch.cuda.Event(enable_timing=True) for _ in range(len(recordings) + 1)]
        started = time.perf_counter()
        recordings[-1].replay()  # untimed: the host queues the others meanwhile, so no launch gap is counted
        if is_queued:
            stall(2 * len(recordings) * (time.perf_counter() - started))
        events[0].record()
        for recording, event in zip(recordings, events[1:], strict=True):
            recording.replay()
            event.record()
        events[-1].synchronize()
        spans = zip(pairwise(events), recordings, strict=True)
        return [1e3 * start.elapsed_time(end) / recording.calls for (start, end), recording in spans]

    def head_to_head(self, recordings: Sequence[Recording], rounds: int) -> np.ndarray:
        """[rounds, recordings], interleaved in a new order each round, so that drift and heat fall on all alike."""
        shuffle = np.random.default_rng(0)
        order = np.array([shuffle.permutation(len(recordings)) for _ in range(rounds)])
        if self._on_gpu:
            self.sample(recordings)  # a graph's first replay also uploads it
        samples = np.array(self.sample([recordings[int(index)] for index in order.flat])).reshape(order.shape)
        return np.take_along_axis(samples, order.argsort(axis=1), axis=1)


def summarise(samples: Sequence[float] | np.ndarray, row_error: float | None = None) -> Timing:
    low, middle, high = np.percentile(samples, [25, 50, 75])
    return Timing(float(middle), float(high - low) / 2, row_error)
