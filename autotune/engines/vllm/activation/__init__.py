"""Our activation in vLLM's shared experts."""

from autotune.activation.operation import ACTIVATE
from autotune.engines.integration import Hook, Integration
from autotune.engines.interfaces import Need
from autotune.engines.vllm.needs import LOADED

_NEEDS = (
    LOADED,
    Need(
        "vllm.model_executor.layers.fused_moe.runner.shared_experts:SharedExperts.__init__",
        "layer moe_config enable_dbo mk_can_overlap_shared_experts",
    ),
    Need("vllm.model_executor.layers.activation:SiluAndMul.forward_native", "x"),
)

INTEGRATION = Integration(
    operations=[ACTIVATE],
    hooks=[Hook("its own activations in shared experts", f"{__name__}.hook", _NEEDS)],
    baseline=f"{__name__}.baseline",
)
