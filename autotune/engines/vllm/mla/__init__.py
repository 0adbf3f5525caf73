"""Our MLA decode in vLLM. Its prefill stays vLLM's."""

from autotune.attention.operation import MLA
from autotune.engines.integration import Hook, Integration
from autotune.engines.interfaces import Need
from autotune.engines.vllm.attention import decode_problems
from autotune.engines.vllm.needs import REGISTRIES

_MLA = "vllm.model_executor.layers.attention.mla_attention"
DECODE_STEP = Need(f"{_MLA}:MLACommonImpl.forward_mqa", "q kv_c_and_k_pe_cache attn_metadata layer")
_NEEDS = (
    *REGISTRIES,
    DECODE_STEP,
    Need(f"{_MLA}:MLACommonMetadata", members="decode causal num_decodes"),
    Need(f"{_MLA}:MLACommonDecodeMetadata", members="block_table seq_lens"),
)

INTEGRATION = Integration(
    operations=[MLA],
    asks_for=decode_problems,
    hooks=[Hook("its own MLA", f"{__name__}.hook", _NEEDS)],
    baseline="autotune.engines.vllm.attention.baseline",  # vLLM builds both kinds of layer alike.
)
