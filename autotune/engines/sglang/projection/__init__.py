"""Our projections in SGLang."""

from collections.abc import Sequence
from typing import Any

from autotune.engines.integration import Hook, Integration
from autotune.engines.interfaces import Need
from autotune.engines.sglang.moe import has_fused_shared_expert
from autotune.engines.sglang.needs import LOADED
from autotune.models.split import distinct
from autotune.operation import Layers
from autotune.planning.server import Server
from autotune.problem import Problem
from autotune.projection.model import decode_projections
from autotune.projection.operation import LINEAR

_QUANTISATION = "sglang.srt.layers.quantization"
_NEEDS = (
    *LOADED,
    Need(f"{_QUANTISATION}.unquant:UnquantizedLinearMethod.apply", "layer x bias"),
    Need(f"{_QUANTISATION}.fp8:Fp8LinearMethod.apply", "layer x bias"),
)


def _asks_for(operation: Any, layers: Layers, server: Server) -> Sequence[Problem]:
    """SGLang multiplies MLA's absorbed matrices and float32 logits outside its linear layers."""
    every = decode_projections(server.model, server.split, not has_fused_shared_expert(server))
    return distinct(each for each in every if not (each.heads or each.float32_out or each.scales))


INTEGRATION = Integration(
    operations=[LINEAR],
    asks_for=_asks_for,
    hooks=[Hook("its own projections", f"{__name__}.hook", _NEEDS)],
    baseline=f"{__name__}.baseline",
)
