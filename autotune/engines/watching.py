"""What `autotune profile` does in any engine's worker: it traces launches, and adds up the least that a step costs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple
from typing import Any, NamedTuple

import torch

from autotune import device as devices
from autotune.measure.roofline import measure_peak_rates
from autotune.runtime.checks import FP8
from autotune.target import Cost


class Batch(NamedTuple):
    """What a step works on."""

    requests: int
    queries: int  # of each request
    keys: int

    @property
    def name(self) -> str:
        return f"a prompt of {self.queries}" if self.queries > 1 else f"decoding {self.requests}"

    @property
    def tokens(self) -> int:
        return self.requests * self.queries


Costs = Iterator[tuple[str, Cost]]  # a part of the step and a cost, for each layer


def product_cost(layer: Any, tokens: int) -> Cost:
    weights = max(layer.parameters(), key=lambda each: each.nbytes)
    return Cost(weights.nbytes, 2 * tokens * weights.numel(), weights.dtype in FP8)


def attention_cost(batch: Batch, token_bytes: int, multiplied: int, window: int | None) -> Cost:
    """`multiplied` is the width of a key and a value, over all query heads. A prompt's query sees half of its keys."""
    seen = min(window or batch.keys, batch.keys if batch.queries == 1 else batch.keys / 2)
    return Cost(batch.requests * max(seen, batch.queries) * token_bytes, 2 * batch.tokens * seen * multiplied)


def recurrent_cost(batch: Batch, states: Iterable[torch.Tensor]) -> Cost:
    """A decode step reads and writes each request's states. `states` are one request's."""
    return Cost(2 * batch.requests * sum(each.nbytes for each in states), 0)


class Watcher:
    """Its methods take and give only what JSON holds, since they are called from another process."""

    def __init__(self, costs: Callable[[Batch], Costs]) -> None:
        self._costs = costs

    def start_trace(self) -> None:
        self._trace = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._trace.start()

    def end_trace(self) -> list[tuple[str, float, float, int]]:
        """Returns the name, the start, the end and the stream of each launch."""
        torch.cuda.synchronize()
        self._trace.stop()
        on_gpu = (each for each in self._trace.events() or () if each.device_type.name == "CUDA")
        return [(each.name, each.time_range.start, each.time_range.end, each.device_resource_id) for each in on_gpu]

    def costs(self, *batch: int) -> list[tuple[Any, ...]]:
        return [(part, *astuple(cost)) for part, cost in self._costs(Batch(*batch))]

    def peak_rates(self) -> tuple[float, ...]:
        return astuple(measure_peak_rates(devices.select()))
