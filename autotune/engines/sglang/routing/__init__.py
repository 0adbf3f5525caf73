"""Our router in SGLang."""

from collections.abc import Sequence
from typing import Any

from autotune.engines.integration import Hook, Integration
from autotune.engines.interfaces import Need
from autotune.engines.sglang.moe import has_fused_shared_expert
from autotune.engines.sglang.needs import HOOKS
from autotune.errors import UnsupportedError
from autotune.operation import Layers
from autotune.planning.server import Server
from autotune.problem import Problem
from autotune.routing.operation import ROUTE

GATE = "sglang.kernels.ops.moe.moe_fused_gate:moe_fused_gate"
GROUPED = "sglang.srt.layers.moe.topk:biased_grouped_topk"
_SCALED = "routed_scaling_factor apply_routed_scaling_factor_on_output"
_NEEDS = (
    *HOOKS,
    Need(
        GATE,
        f"scores bias topk scoring_func num_fused_shared_experts renormalize {_SCALED} moe_softcapping "
        "num_expert_group topk_group bias_alt input_ids bias_alt_token_id num_token_non_padded dp_real_rows "
        "renormalize_epsilon packed_out sqrtsoftplus_log1p",
    ),
    Need(
        f"{GROUPED}_gpu",
        "hidden_states gating_output correction_bias topk renormalize num_expert_group topk_group "
        f"num_fused_shared_experts {_SCALED} dp_pad_rows",
    ),
)


def _asks_for(operation: Any, layers: Layers, server: Server) -> Sequence[Problem]:
    if has_fused_shared_expert(server):
        raise UnsupportedError(operation.layer_name, "SGLang's own adds the shared expert to each token's choice.")
    return operation.problems(layers, server.split)


INTEGRATION = Integration(
    operations=[ROUTE],
    asks_for=_asks_for,
    hooks=[Hook("its own routers", f"{__name__}.hook", _NEEDS)],
    baseline=f"{__name__}.baseline",
)
