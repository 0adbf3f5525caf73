"""Checks and times candidates in this process. Only a supervised child should: a candidate can kill it."""

import math
import time
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch

from autotune.compat.ptxas import settle_assembler
from autotune.device import Device
from autotune.errors import InputError, MemoryTakenError, machine_fault, summary
from autotune.measure import correctness
from autotune.measure.originals import Originals
from autotune.measure.results import Failure, HeadToHead, Outcome, Roofline, Status, Timing
from autotune.measure.roofline import PeakRates, measure_peak_rates
from autotune.measure.timer import Recording, Timer, summarise
from autotune.problem import Config
from autotune.target import Case, Cost, Expected, Site, Target

_LEAST_REFERENCE_BYTES = 320 << 20
_WORKING_BYTES = 1 << 30  # those references, graphs and compiled kernels
_MOST_LOADED_BYTES = 512 << 20
_HEAD_TO_HEAD_ROUNDS = 9
_LONG_ENOUGH_US = 1000  # for one graph, by the roofline
_LONG_ENOUGH_TO_DECIDE_US = 8000  # where the draws differ in cost


def _bytes(expected: Sequence[Expected]) -> int:
    return sum(each.value.nbytes for each in expected)


def launch_status(error: Exception) -> Status:
    text = summary(error)
    if isinstance(error, torch.OutOfMemoryError) or "out of memory" in text:
        return "out_of_memory"
    if "shared memory" in text:
        return "out_of_shared_memory"
    is_illegal = any(words in text for words in ("illegal", "misaligned address", "launch failure"))
    return "illegal_access" if is_illegal else "launch_error"


class Bench:
    def __init__(self, target: Target, device: Device, seed: int, largest: int) -> None:
        self._target, self._site = target, Site(device, torch.device(device.torch_name), seed)
        self._originals = Originals()
        self._on_gpu = not device.is_interpreter
        self._rates: PeakRates | None = None
        self._inputs: dict[Case, Any] = {}
        self._costs: dict[tuple[int, str], Cost] = {}
        self._references: OrderedDict[Hashable, list[Expected]] = OrderedDict()
        self._reference_bytes = max(_LEAST_REFERENCE_BYTES, target.reference_bytes(largest))
        if self._on_gpu:
            torch.cuda.set_device(self._site.tensors)
            settle_assembler(device.arch)
            needed, free = target.memory_bytes(largest) + _WORKING_BYTES, torch.cuda.mem_get_info()[0]
            if needed > free:
                raise InputError(
                    f"This shape needs {needed / 1e9:.1f} GB, and {device.name} has {free / 1e9:.1f} GB free. Give the "
                    "sizes of one GPU's shard, tune smaller batches, or stop other programs on the GPU."
                )
            self._reference_bytes = min(self._reference_bytes, _LEAST_REFERENCE_BYTES + free - needed)
            self._rates = measure_peak_rates(device)
        self._timer = Timer(self._site.tensors)
        self._held: list[Recording] = []
        self._loaded_bytes: list[int] = []  # by trial: what it left outside torch's allocator

    @staticmethod
    def prepare(target: Target, *others: object) -> None:
        target.prepare()

    def memory_bytes(self) -> int | None:
        if not self._on_gpu:
            return None
        free, total = torch.cuda.mem_get_info()
        return total - free

    def is_spent(self) -> bool:
        """Whether only a new process can go on: the context is poisoned, or loaded kernels have piled up."""
        if not self._on_gpu:
            return False
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            return True
        return sum(self._loaded_bytes[1:]) > _MOST_LOADED_BYTES  # The first trial also loads torch's libraries.

    def _bytes_outside_torch(self) -> int:
        return (self.memory_bytes() or 0) - torch.cuda.memory_reserved()

    def _diagnose(self, error: Exception, bucket: int | None = None) -> Failure:
        """What the config did wrong. Raises `MachineError` if it did nothing wrong."""
        if isinstance(error, correctness.WrongResultError):
            return Failure("wrong_result", str(error), bucket)
        if fault := machine_fault(error):
            raise fault from None
        text = summary(error)
        if (status := launch_status(error)) == "out_of_memory" and not self._has_its_memory():
            raise MemoryTakenError(f"other programs have taken the memory that tuning needs ({text})") from None
        return Failure(status, text, bucket)

    def _has_its_memory(self) -> bool:
        """Whether this process has the GPU nearly to itself, so that a config that runs out of memory is too large."""
        if not self._on_gpu:
            return False
        free, total = torch.cuda.mem_get_info()
        return free + torch.cuda.memory_reserved() >= 0.9 * total - _WORKING_BYTES

    def _launch(self, inputs: Any, config: Config) -> Any:
        self._originals.restore(self._target.updated(inputs))
        return self._target.launch(inputs, config, self._site.device)

    def _kept_inputs(self, case: Case) -> Any:
        if case not in self._inputs:
            self._inputs[case] = self._target.inputs(case, self._site)
            self._originals.restore(self._target.updated(self._inputs[case]))  # the first copy is no part of a graph
        return self._inputs[case]

    def _reference(self, inputs: Any, config: Config) -> list[Expected]:
        self._originals.restore(updated := self._target.updated(inputs))
        expected = correctness.as_list(self._target.reference(inputs, config))
        if updated:  # a reference may hand back an input itself, which would then agree with any kernel
            expected = [replace(each, value=each.value.clone()) for each in expected]
        if _bytes(expected) > 16 << 20:  # or a large case's temporaries and its scratch would add up
            torch.cuda.empty_cache()
        return expected

    def _expected(self, case: Case, inputs: Any, config: Config) -> list[Expected]:
        key = case, self._target.numerics(config)
        if key not in self._references:
            self._references[key] = self._reference(inputs, config)
        self._references.move_to_end(key)
        expected = self._references[key]
        while sum(map(_bytes, self._references.values())) > self._reference_bytes:
            self._references.popitem(last=False)
        return expected

    def _rotation(self, bucket: int, kind: str, decides: bool) -> list[Any]:
        """Enough draws to pass 20 times the L2's size through it. The checked one, draw 0, comes last.

        There are more where the times decide what is served than in the search, which only finds the finalists.
        """
        if (bucket, kind) not in self._costs:
            self._costs[bucket, kind] = self._target.cost(self._kept_inputs(Case(bucket, kind)))
        cost, count = self._costs[bucket, kind], 1
        if self._rates is not None:
            least = 8 if decides else 3
            count = max(least, min(32, math.ceil(20 * self._site.device.cache_bytes / max(cost.bytes, 1))))
            enough_us = _LONG_ENOUGH_TO_DECIDE_US if decides and not self._target.has_even_draws else _LONG_ENOUGH_US
            count = min(count, math.ceil(enough_us / max(self._rates.time_us(cost), 1)))
        return [self._kept_inputs(Case(bucket, kind, draw)) for draw in reversed(range(count))]

    def _checked_recording(
        self, config: Config, bucket: int, kind: str, decides: bool, is_graphed: bool = True
    ) -> tuple[Recording, float]:
        rotation = self._rotation(bucket, kind, decides)
        expected = self._expected(Case(bucket, kind), rotation[-1], config)
        with correctness.Poison():
            result = self._launch(rotation[-1], config)
        error = correctness.check(result, expected)
        if self._target.updated(rotation[-1]):  # the replay writes to the same memory
            result = [each.clone() for each in correctness.as_list(result)]
        timed = partial(self._target.launch, device=self._site.device) if self._target.is_steady else self._launch
        recording = self._timer.record([partial(timed, inputs, config) for inputs in rotation], is_graphed)
        if self._on_gpu and is_graphed:  # kernels overlap only in a graph, so a race between them shows only here
            self._originals.restore(self._target.updated(rotation[-1]))
            recording.replay()
            if self._target.is_repeatable:
                correctness.check_same_bits(recording.result, result)
            else:
                error = max(error, correctness.check(recording.result, expected))
        return Recording(recording.replay, recording.calls), error

    def _time(self, config: Config, bucket: int, cutoff_us: float) -> Timing:
        checked = [self._checked_recording(config, bucket, kind, decides=False) for kind in self._target.timed_kinds]
        recordings = [recording for recording, _ in checked]
        samples = np.array([self._timer.sample(recordings)])
        if self._on_gpu and (geometric_mean(samples[0]) < cutoff_us):
            samples = np.vstack([samples, np.reshape(self._timer.sample(recordings * 3), (3, -1))])
        return self._summarise(samples, max(error for _, error in checked))

    def _summarise(self, samples: np.ndarray, row_error: float) -> Timing:
        """Of times by round and kind of batch."""
        timing = summarise(np.exp(np.log(samples).mean(axis=1)), row_error)
        if len(self._target.timed_kinds) == 1 and not self._target.problem.told_kinds:
            return timing
        return replace(
            timing, kinds_us=dict(zip(self._target.timed_kinds, np.median(samples, 0).tolist(), strict=True))
        )

    def measure(self, config: Config, cutoffs_us: Mapping[int, float]) -> Outcome:
        """Check and time at each bucket. A first time above the cutoff has clearly lost, and is not repeated."""
        timings, started, before = {}, time.monotonic(), self._bytes_outside_torch()
        for bucket in sorted(cutoffs_us, reverse=True):  # smaller buckets then reuse the larger ones' memory
            try:
                timings[bucket] = self._time(config, bucket, cutoffs_us[bucket])
            except Exception as error:
                return Outcome(config, failure=self._diagnose(error, bucket), measure_s=time.monotonic() - started)
        if (growth := self._bytes_outside_torch() - before) > -_MOST_LOADED_BYTES / 2:  # or another worker has ended
            self._loaded_bytes.append(growth)
        return Outcome(config, timings, measure_s=time.monotonic() - started, memory_bytes=self.memory_bytes())

    def verify(self, config: Config, cases: Sequence[Case]) -> Failure | None:
        self._make_room()
        for case in cases:
            try:
                inputs = self._target.inputs(case, self._site)
                expected = self._reference(inputs, config)
                with correctness.Poison():
                    result = self._launch(inputs, config)
                correctness.check(result, expected)
            except Exception as error:
                failure = self._diagnose(error)
                return Failure(failure.status, f"{case.kind} batch of {case.size}: {failure.cause}")
        return None

    def head_to_head(self, bucket: int, configs: Sequence[Config]) -> HeadToHead | Failure:
        kinds, rounds = self._target.timed_kinds, _HEAD_TO_HEAD_ROUNDS if self._on_gpu else 2
        try:
            checked = [
                [self._checked_recording(config, bucket, kind, decides=True) for kind in kinds] for config in configs
            ]
            samples = self._timer.head_to_head([recording for row in checked for recording, _ in row], rounds)
        except Exception as error:
            return self._diagnose(error, bucket)
        samples = np.reshape(samples, (rounds, len(configs), len(kinds)))
        timings = {
            config: self._summarise(samples[:, index], max(error for _, error in checked[index]))
            for index, config in enumerate(configs)
        }
        return HeadToHead(timings, self._roofline(bucket), self.memory_bytes())

    def record(self, config: Config, bucket: int, is_graphed: bool) -> Failure | None:
        """Checks each kind of batch, and holds it ready for `sample`. What was held before is dropped."""
        self._held = []
        self._make_room()
        try:
            for kind in self._target.timed_kinds:
                # An engine may plan or compile when it first meets a batch.
                for inputs in self._rotation(bucket, kind, decides=True):
                    self._launch(inputs, config)
                recording, _ = self._checked_recording(config, bucket, kind, decides=True, is_graphed=is_graphed)
                self._held.append(recording)
        except Exception as error:
            return self._diagnose(error, bucket)
        return None

    def sample(self, is_queued: bool) -> list[float]:
        """One time for each kind of batch. Each is taken alone, or the host would run ahead during another's."""
        return [self._timer.sample([recording], is_queued)[0] for recording in self._held]

    def _roofline(self, bucket: int) -> Roofline | None:
        if (rates := self._rates) is None:
            return None
        means = []
        for kind in self._target.timed_kinds:
            costs = map(self._target.cost, self._rotation(bucket, kind, decides=True))
            means.append(np.mean([(rates.time_us(cost), cost.bytes, cost.operations) for cost in costs], axis=0))
        return Roofline(*(np.prod(means, axis=0) ** (1 / len(means))).tolist())

    def _make_room(self) -> None:
        """Winners are verified at up to twice their bucket, in the memory that their head-to-head no longer needs."""
        self._inputs.clear()
        self._references.clear()
        self._timer.release()
        torch.cuda.empty_cache()
