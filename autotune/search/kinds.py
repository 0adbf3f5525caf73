"""Gives a kind of batch a config of its own, where a call can tell the kind and another config is clearly faster.

Where a call cannot tell, it keeps a small gain in the mean from costing one kind much.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from statistics import geometric_mean

from autotune.measure.results import Timing
from autotune.problem import Config

_FINALISTS = 2  # of each kind
_CLEAR_GAIN = 0.02  # a further config is a further kernel to compile when a server starts
_SLIGHT_LOSS = 0.02


def _groups(told: Collection[str], timings: Iterable[Timing]) -> dict[str | None, list[str]]:
    """The timed kinds that share a config. Under None are those that a call cannot tell apart."""
    groups: dict[str | None, list[str]] = {}
    for kind in next((timing.kinds_us for timing in timings if told and timing.kinds_us), ()):
        groups.setdefault(kind if kind in told else None, []).append(kind)
    return groups


def _times(timings: Mapping[Config, Timing], kinds: Sequence[str]) -> dict[Config, float]:
    """Over these kinds alone, from the fastest on."""
    times = {
        config: geometric_mean(each.kinds_us[kind] for kind in kinds)
        for config, each in timings.items()
        if each.kinds_us
    }
    return dict(sorted(times.items(), key=lambda item: item[1]))


def without_bad_trades(timings: Mapping[Config, Timing], served: Config) -> dict[Config, Timing]:
    """Leaves out each config that slows a kind of batch by more than it speeds up their mean."""
    if (today := timings.get(served)) is None:
        return dict(timings)

    def is_bad(timing: Timing) -> bool:
        allowed = max(today.time_us / timing.time_us, 1 + _SLIGHT_LOSS)
        return any(time_us > allowed * today.kinds_us[kind] for kind, time_us in timing.kinds_us.items())

    return {config: timing for config, timing in timings.items() if not is_bad(timing)}


def finalists(told: Collection[str], timings: Mapping[Config, Timing]) -> list[Config]:
    groups = _groups(told, timings.values()).values()
    return [config for kinds in groups for config in list(_times(timings, kinds))[:_FINALISTS]]


def divide(
    told: Collection[str],
    timings: Mapping[Config, Timing],
    winner: Config,
    served: Callable[[str | None], Config],
    is_right: Callable[[Config], bool],
) -> tuple[Config, dict[str, Config]]:
    """The bucket's config, and those of the kinds that have their own. No kind gets slower than it is served today.

    Args:
        winner: The best over all kinds, which is known to be right.
    """
    chosen = {}
    for name, kinds in _groups(told, timings.values()).items():
        times = _times(timings, kinds)
        holders = [config for config in times if config in (winner, served(name))]
        better = [config for config in times if times[config] < (1 - _CLEAR_GAIN) * times[holders[0]]]
        chosen[name] = next(config for config in (*better, *holders) if config == winner or is_right(config))
    config = chosen.get(None, winner)
    return config, {name: own for name, own in chosen.items() if name and own != config}
