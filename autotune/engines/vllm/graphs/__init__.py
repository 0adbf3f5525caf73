"""Puts our kernels into the graphs that vLLM compiles.

vLLM traces a model once, and compiles it for each of a few ranges of token counts. Our pass decides for each range.
Where ours does not take a range, its graph stays vLLM's own, with all that Inductor fuses in it.
"""

from autotune.errors import UnsupportedError
from autotune.models.files import Model

INDUCTOR = "INDUCTOR"  # the name of vLLM's way in a comparison, where that is its compiler's code
QWEN3_5 = "qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text"
_UNCOMPILED = (
    *(*QWEN3_5, "deepseek_v32", "deepseek_v4", "glm_moe_dsa"),
    *("glm5_next_text", "kimi_linear", "kimi_k3", "minimax_m3", "hy_v4"),
)


def compiles(model: Model | None) -> bool:
    return model is None or not model.is_of(*_UNCOMPILED)


def require_compiled(model: Model | None, what: str) -> None:
    if not compiles(model):
        raise UnsupportedError(what, "vLLM does not compile this model, and has fused kernels of its own there.")
