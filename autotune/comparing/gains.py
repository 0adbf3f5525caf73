"""Turns two engines' times on one load into a gain, with its uncertainty."""

import math
from collections.abc import Sequence
from statistics import mean
from typing import Any

import numpy as np

from autotune.comparing.loads import Load
from autotune.comparing.servers import Sample, relative_error
from autotune.measure.timer import median_and_spread

# A load is slower if it loses more than this, and more than either the spreads or the gain's uncertainty.
_ALLOWED_LOSS = 0.02


def _percentiles(seconds: Sequence[float]) -> dict[str, float] | None:
    """These are over all requests of all rounds."""
    if not seconds:
        return None
    return {name: round(1e3 * float(np.percentile(seconds, at)), 3) for name, at in (("median", 50), ("p99", 99))}


def _side(load: Load, samples: Sequence[Sample]) -> dict[str, Any]:
    rate, rate_spread = median_and_spread([load.tokens / each.seconds for each in samples])
    first_ms, first_spread = median_and_spread([1e3 * mean(each.firsts) for each in samples])
    requests = [request for each in samples for request in zip(each.firsts, each.lasts, strict=True)]
    between = [(last - first) / (load.new_tokens - 1) for first, last in requests if load.new_tokens > 1]
    return {
        "tokens_a_second": rate,
        "tokens_a_second_spread": rate_spread,
        "first_token_ms": first_ms,
        "first_token_ms_spread": first_spread,
        "latency_ms": {
            "first_token": _percentiles([first for first, _ in requests]),
            "next_token": _percentiles(between),
            "request": _percentiles([last for _, last in requests]),
        },
        "seconds": [round(each.seconds, 5) for each in samples],
    }


def gain_on(load: Load, without_us: Sequence[Sample], with_us: Sequence[Sample]) -> dict[str, Any]:
    """Returns one row of `autotune bench --json`."""
    sides = {"without": _side(load, without_us), "with": _side(load, with_us)}
    gain = sides["with"]["tokens_a_second"] / sides["without"]["tokens_a_second"]
    spread = sum(side["tokens_a_second_spread"] / side["tokens_a_second"] for side in sides.values())
    errors = (relative_error([each.seconds for each in samples]) for samples in (without_us, with_us))
    uncertainty = gain * math.hypot(*errors)
    is_slower = gain < 1 - max(_ALLOWED_LOSS, min(spread, uncertainty))
    return {"load": load.name, **sides, "gain": gain, "gain_uncertainty": uncertainty, "is_slower": is_slower}
