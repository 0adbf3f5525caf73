"""What a model's comparisons add up to: whether to turn the plugin on, and which of the engine's own flags to give."""

from collections.abc import Sequence
from statistics import geometric_mean

from autotune.store.comparisons import OURS, Comparison, takes_all


def plugin_gain(comparison: Comparison, baseline: str | None = None) -> float:
    """Returns the gain over this back end or the default, as a geometric mean over the buckets and kinds of batch."""
    default = baseline or comparison.default
    won = comparison.won(default)
    return geometric_mean(
        row.times[default][kind][0] / row.times[OURS][kind][0] if (bucket, kind) in won else 1
        for bucket, row in comparison.rows.items()
        for kind in row.kinds
    )


def gain_of(comparison: Comparison, backend: str) -> float:
    return geometric_mean(row.time_us(comparison.default) / row.time_us(backend) for row in comparison.rows.values())


def better_backends(comparisons: Sequence[Comparison]) -> dict[str, float]:
    """Returns the gains of the engine's back ends that win somewhere in these layers and never lose, best first."""
    gains = {
        name: geometric_mean(gain_of(each, name) for each in comparisons)
        for name in comparisons[0].flags
        if takes_all([verdict for each in comparisons for verdict in each.verdicts(name, each.default)])
    }
    return dict(sorted(gains.items(), key=lambda item: -item[1]))


def recommended(comparisons: Sequence[Comparison]) -> tuple[bool, list[str]]:
    """Returns whether the plugin gains anything, and the flags.

    A flag sets all layers of a kind.
    """
    by_option: dict[str, list[Comparison]] = {}
    for each in comparisons:
        by_option.setdefault(each.flags.get(each.default, "").partition(" ")[0], []).append(each)
    uses_plugin, flags = False, []
    for layers in by_option.values():
        ours = geometric_mean(map(plugin_gain, layers))
        name, gain = next(iter(better_backends(layers).items()), ("", 0.0))
        if gain > ours:
            flags.append(layers[0].flags[name])
        else:
            uses_plugin |= any(each.buckets_won(each.default) for each in layers)
    return uses_plugin, flags
