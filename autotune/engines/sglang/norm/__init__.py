"""Our RMS norm in SGLang."""

from collections.abc import Sequence
from typing import Any

from autotune.engines.integration import Hook, Integration
from autotune.engines.interfaces import Need
from autotune.engines.sglang.needs import LOADED
from autotune.norm.operation import NORM
from autotune.operation import Layers
from autotune.planning.server import Server
from autotune.problem import Problem

_NORMS = "sglang.srt.layers.layernorm"
_NEEDS = (
    *LOADED,
    Need(f"{_NORMS}:RMSNorm.forward_cuda", "x residual post_residual_addition quant_linear"),
    Need(f"{_NORMS}:GemmaRMSNorm.forward_cuda", "x residual post_residual_addition"),
)


def _asks_for(operation: Any, layers: Layers, server: Server) -> Sequence[Problem]:
    return [each for each in operation.problems(layers, server.split) if not each.gated]


INTEGRATION = Integration(
    operations=[NORM],
    asks_for=_asks_for,
    hooks=[Hook("its own norms", f"{__name__}.hook", _NEEDS)],
    baseline=f"{__name__}.baseline",
)
