"""What the hooks for dense and for sparse MLA share: their place in a back end, and the form of a step."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config_or_none

from autotune.engines.fallback import require_none
from autotune.engines.plugin import Plugin

Queries = Tensor | tuple[Tensor, Tensor]  # whole, or the latent and the rotary part


class LatentStep(NamedTuple):
    q: Queries
    cache: Tensor
    metadata: Any
    layer: Any

    @property
    def tokens(self) -> int:
        return len(self.q[0] if isinstance(self.q, tuple) else self.q)

    def query_parts(self) -> tuple[Tensor, ...]:
        """Some models have no rotary part."""
        return tuple(each for each in self.q if each.shape[-1]) if isinstance(self.q, tuple) else (self.q,)

    def whole_queries(self) -> Tensor:
        return torch.cat(self.q, dim=-1) if isinstance(self.q, tuple) else self.q


def require_full_attention(layer: Any) -> None:
    require_none({"it has a window or sinks": layer.sliding_window or getattr(layer.impl, "sinks", None) is not None})


class LatentImpl:
    """A mixin for the implementation of one of vLLM's MLA back ends. A subclass names its `Steps`."""

    autotune_plugin: ClassVar[Plugin]
    steps_class: ClassVar[type]

    def __init__(self, *args: Any, **named: Any) -> None:
        super().__init__(*args, **named)
        self.autotune_steps = self.steps_class(self.autotune_plugin, get_current_vllm_config_or_none())

    def forward_mqa(self, q: Queries, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any) -> Any:
        step = LatentStep(q, kv_c_and_k_pe_cache, attn_metadata, layer)
        theirs: Any = super()
        return (step.tokens and self.autotune_steps.serve(step)) or theirs.forward_mqa(*step)
