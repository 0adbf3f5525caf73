"""Our router in vLLM."""

from autotune.engines.integration import Hook, Integration
from autotune.engines.interfaces import Need
from autotune.engines.vllm.needs import LOADED
from autotune.routing.operation import ROUTE

_MOE = "vllm.model_executor.layers.fused_moe"
_STEP = "hidden_states router_logits indices_type input_ids"
_NEEDS = (
    LOADED,
    Need(f"{_MOE}.runner.moe_runner:MoERunner"),
    Need(f"{_MOE}.router.base_router:get_moe_padding_mask", "num_tokens"),
    Need(f"{_MOE}.router.fused_topk_router:FusedTopKRouter._compute_routing", _STEP),
    Need(f"{_MOE}.router.fused_topk_bias_router:FusedTopKBiasRouter._compute_routing", _STEP),
    Need(f"{_MOE}.router.grouped_topk_router:GroupedTopKRouter._compute_routing", _STEP),
)


INTEGRATION = Integration(
    operations=[ROUTE],
    hooks=[Hook("its own routers", f"{__name__}.hook", _NEEDS)],
    baseline=f"{__name__}.baseline",
    gathers_replicas=True,
)
