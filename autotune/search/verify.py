"""Is a file's config right on this device, at each bucket, and how does it compare with the default?"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from autotune.device import Device
from autotune.measure.results import Failure, Timing
from autotune.problem import Config
from autotune.search.selection import edge_cases
from autotune.store.loader import served_range
from autotune.target import Target
from autotune.workers.runner import Runner

_ALLOWED = 0.02  # slower than the default; the measured spread counts instead if it is larger


@dataclass(frozen=True)
class Verdict:
    bucket: int
    failure: Failure | None = None
    timing: Timing | None = None
    default: Timing | None = None  # None if the default itself fails
    served: Timing | None = None  # the same, of what is served today

    @property
    def launches(self) -> bool:
        return self.failure is None or self.failure.status == "wrong_result"

    @property
    def is_slower(self) -> bool:
        if self.timing is None or self.default is None:
            return False
        return self.default.clearly_beats(self.timing) and self.timing.time_us > (1 + _ALLOWED) * self.default.time_us


def build_all(runner: Runner, entrants: Iterable[tuple[int, Config]]) -> dict[Config, Failure]:
    """Compiles these configs side by side, each for its buckets. Returns those that failed before any launch."""
    wanted: dict[Config, dict[int, float]] = {}
    for bucket, config in entrants:
        wanted.setdefault(config, {})[bucket] = 0.0
    for config, buckets in wanted.items():
        runner.submit(config, buckets)
    unbuilt, left = {}, len(wanted)
    while left:
        for outcome in runner.collect(1.0):
            left -= 1
            if outcome.failure and outcome.failure.bucket is None:
                unbuilt[outcome.config] = outcome.failure
    return unbuilt


def verify(target: Target, configs: Mapping[int, Config], device: Device, runner: Runner) -> list[Verdict]:
    problem = target.problem
    defaults = {bucket: problem.default_config(bucket, device) for bucket in configs}
    today = {**defaults, **target.shelf(device, None).incumbents(list(configs))}
    entrants = *configs.items(), *defaults.items(), *today.items()
    unbuilt = build_all(runner, [(at, config) for at, config in entrants if not problem.obstacle(config, device)])
    runner.abandon()

    def judge(bucket: int, config: Config, default: Config) -> Verdict:
        if obstacle := problem.obstacle(config, device):
            return Verdict(bucket, Failure("launch_error", obstacle))
        if config in unbuilt:
            return Verdict(bucket, unbuilt[config])
        others = [each for each in (default, today[bucket]) if each not in unbuilt]
        result = runner.head_to_head(bucket, list(dict.fromkeys([config, *others])))
        if isinstance(result, Failure):
            result = runner.head_to_head(bucket, [config])
        if isinstance(result, Failure):
            return Verdict(bucket, result)
        low, high = served_range(bucket, configs)
        failure = runner.verify(config, edge_cases(target, bucket, low, high if bucket < max(configs) else bucket))
        return Verdict(bucket, failure, *map(result.timings.get, (config, default, today[bucket])))

    return [judge(bucket, configs[bucket], defaults[bucket]) for bucket in sorted(configs, reverse=True)][::-1]
