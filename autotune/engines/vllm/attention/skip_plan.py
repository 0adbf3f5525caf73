"""Before each step, FlashAttention plans its work in launches of its own. A step of ours is spared them."""

from typing import Any

from autotune.engines.fallback import falling_back
from autotune.engines.plugin import Plugin
from autotune.engines.vllm import registries


class _Builder:
    """A mixin for FlashAttention's metadata builder."""

    def _is_ours(self: Any, batch: Any) -> bool:
        with falling_back("FlashAttention's plan", "vLLM"):
            # The first plan also fixes the window that all later ones are for. Where windows differ, there are none.
            if self.aot_sliding_window is None or not self.aot_schedule:
                return False
            layer = self.compilation_config.static_forward_context[self.layer_names[0]]
            steps = getattr(getattr(layer, "impl", None), "autotune_steps", None)
            return steps is not None and steps.key_if_ours(batch) is not None
        return False

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        theirs: Any = super()
        return theirs.build(common_prefix_len, common_attn_metadata, fast_build or self._is_ours(common_attn_metadata))


def install(plugin: Plugin) -> None:
    registries.extend_backends(["FLASH_ATTN"], "builder", _Builder, plugin)
