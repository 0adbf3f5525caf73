"""Turns two engines' times on one load into a gain, with its uncertainty."""

import math
from collections.abc import Sequence
from typing import Any

from autotune.comparing.loads import Load
from autotune.comparing.servers import Sample, relative_error
from autotune.measure.timer import median_and_spread

# A load is slower if it loses more than this, and more than either the spreads or the gain's uncertainty.
_ALLOWED_LOSS = 0.02


def _side(load: Load, samples: Sequence[Sample]) -> dict[str, Any]:
    rate, rate_spread = median_and_spread([load.tokens / seconds for seconds, _ in samples])
    first_ms, first_spread = median_and_spread([1e3 * first_s for _, first_s in samples])
    return {
        "tokens_a_second": rate,
        "tokens_a_second_spread": rate_spread,
        "first_token_ms": first_ms,
        "first_token_ms_spread": first_spread,
        "seconds": [round(seconds, 5) for seconds, _ in samples],
    }


def gain_on(load: Load, without_us: Sequence[Sample], with_us: Sequence[Sample]) -> dict[str, Any]:
    """Returns one row of `autotune bench --json`."""
    sides = {"without": _side(load, without_us), "with": _side(load, with_us)}
    gain = sides["with"]["tokens_a_second"] / sides["without"]["tokens_a_second"]
    spread = sum(side["tokens_a_second_spread"] / side["tokens_a_second"] for side in sides.values())
    errors = (relative_error([seconds for seconds, _ in samples]) for samples in (without_us, with_us))
    uncertainty = gain * math.hypot(*errors)
    is_slower = gain < 1 - max(_ALLOWED_LOSS, min(spread, uncertainty))
    return {"load": load.name, **sides, "gain": gain, "gain_uncertainty": uncertainty, "is_slower": is_slower}
