"""Registers our kernels with transformers."""

from autotune.engines.transformers import NAME
from autotune.errors import AutotuneError, summary


def enable_transformers() -> None:
    """Register `experts_implementation="autotune"` and `attn_implementation="autotune"`.

    A layer or call that we cannot run goes to transformers' own code, with one log line that says why.

    >>> autotune.enable_transformers()  # doctest: +SKIP
    >>> AutoModelForCausalLM.from_pretrained(name, experts_implementation="autotune", attn_implementation="autotune")
    """
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
        from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
        from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

        from autotune.engines.transformers import attention, experts, gpt_oss, masks
    except ImportError as error:
        raise AutotuneError(
            f"This needs transformers 5.17 or later ({summary(error)}). Run: pip install 'transformers>=5.17'"
        ) from None
    ALL_EXPERTS_FUNCTIONS.register(NAME, experts.forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, experts.forward)
    AUTO_QUANTIZER_MAPPING["mxfp4"] = gpt_oss.Quantizer
    AttentionInterface.register(NAME, attention.forward)
    AttentionMaskInterface.register(NAME, masks.make_mask)
