"""Is a file's config right on this device, at each bucket, and how does it compare with the default?"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from autotune.device import Device
from autotune.measure.results import Failure, Timing, combined
from autotune.problem import Config
from autotune.search.selection import edge_cases
from autotune.store.loader import served_range
from autotune.target import Target
from autotune.workers.runner import Runner

_ALLOWED = 0.02  # slower than the default; the measured spread counts instead if it is larger


@dataclass(frozen=True)
class BucketReport:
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


def verify(
    target: Target,
    configs: Mapping[int, Config],
    device: Device,
    runner: Runner,
    kinds: Mapping[int, Mapping[str, Config]] | None = None,
) -> list[BucketReport]:
    """`kinds` has, by bucket, the configs of the kinds of batch that have their own."""
    problem, shelf = target.problem, target.shelf(device, None)
    defaults = {bucket: problem.default_config(bucket, device) for bucket in configs}
    today, kinds_today = {**defaults, **shelf.incumbents(list(configs))}, shelf.kind_incumbents(list(configs))

    def sides(bucket: int) -> list[tuple[Config, Mapping[str, Config]]]:
        """The file's, the default, and what is served today."""
        own = (kinds or {}).get(bucket, {})
        return [(configs[bucket], own), (defaults[bucket], {}), (today[bucket], kinds_today.get(bucket, {}))]

    def members(some: Iterable[tuple[Config, Mapping[str, Config]]]) -> list[Config]:
        return list(dict.fromkeys(each for config, own in some for each in (config, *own.values())))

    entrants = [(bucket, config) for bucket in configs for config in members(sides(bucket))]
    obstacles = {config: cause for _, config in entrants if (cause := problem.obstacle(config, device))}
    unbuilt = build_all(runner, [(bucket, config) for bucket, config in entrants if config not in obstacles])
    unbuilt |= {config: Failure("launch_error", cause) for config, cause in obstacles.items()}
    runner.abandon()

    def judge(bucket: int) -> BucketReport:
        mine = members(sides(bucket)[:1])
        if failures := [unbuilt[config] for config in mine if config in unbuilt]:
            return BucketReport(bucket, failures[0])
        result = runner.head_to_head(bucket, [config for config in members(sides(bucket)) if config not in unbuilt])
        if isinstance(result, Failure):
            result = runner.head_to_head(bucket, mine)
        if isinstance(result, Failure):
            return BucketReport(bucket, result)
        low, high = served_range(bucket, configs)
        cases = edge_cases(target, bucket, low, high if bucket < max(configs) else bucket)
        failure = next(filter(None, (runner.verify(config, cases) for config in mine)), None)
        return BucketReport(bucket, failure, *(combined(result.timings, *side) for side in sides(bucket)))

    return [judge(bucket) for bucket in sorted(configs, reverse=True)][::-1]
