"""Our decode step of the gated delta rule in vLLM."""

from autotune.delta.operation import DELTA
from autotune.engines.integration import Hook, Integration
from autotune.engines.interfaces import Need
from autotune.engines.vllm.needs import LOADED

_GDN = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn"
_NEEDS = (
    LOADED,
    Need(
        f"{_GDN}:QwenGatedDeltaNetAttention._forward_core_decode_non_spec", "mixed_qkv b a core_attn_out attn_metadata"
    ),
    Need(f"{_GDN}:is_conv_state_dim_first", ""),
)


INTEGRATION = Integration(
    operations=[DELTA],
    hooks=[Hook("its own gated delta rule", f"{__name__}.hook", _NEEDS)],
    baseline=f"{__name__}.baseline",
)
