"""Has vLLM compile its cache writes with the launches before them, so that our pass can fuse the two."""

import json
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.rotary_embedding import DeepseekScalingRotaryEmbedding
from vllm.utils.torch_utils import LayerNameType

from autotune.engines.fallback import require_none
from autotune.engines.plugin import Plugin
from autotune.engines.vllm.graphs import INDUCTOR, rewriting
from autotune.engines.vllm.graphs.offers import offer
from autotune.engines.vllm.loaded import after_loading
from autotune.engines.vllm.obstacles import require_plain_steps
from autotune.engines.vllm.rotary.caches import problem_of
from autotune.engines.vllm.rotary.rewrite import WRITES, rewrite


class _Scaled:
    """DeepSeek's RoPE is no op of its own in the graph, so its layer offers ours."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._theirs = layer, layer._forward_method
        self._settings = json.dumps({"is_neox": layer.is_neox_style})

    def forward(
        self, positions: Tensor, query: Tensor, key: Tensor | None = None, offsets: Tensor | None = None
    ) -> Any:
        results = self._theirs(positions, query, key, offsets)
        if key is None or offsets is not None or not torch.compiler.is_compiling():
            return results
        return tuple(offer(list(results), "rope", [positions, query, key, self._layer.cos_sin_cache], self._settings))


def _enter(plugin: Plugin, config: Any, model: Any) -> None:
    if not rewriting.is_compiled(config, model):
        return
    require_plain_steps(config, plugin, "rope")
    compilation = config.compilation_config
    layers = [
        each for each in compilation.static_forward_context.values() if isinstance(each, Attention | MLAAttention)
    ]
    rewriting.withdraw("rope")  # Layers share their compiled pieces, so all of them must suit us, a draft model's too.
    problems = {problem_of(layer, config) for layer in layers}
    kv_dtypes = {problem.kv_dtype for problem in problems}
    has_own = any(getattr(each, "use_fused_qk_norm_rope_gate", False) for each in model.modules())
    require_none(
        {
            "it has a fused kernel of its own for these gated heads": has_own,
            "its layers' caches differ in their types": len(kv_dtypes) > 1,
            "vLLM would compile each layer apart (VLLM_USE_LAYERNAME)": LayerNameType is str,
        }
    )
    largest = config.scheduler_config.max_num_batched_tokens
    choices = [plugin.choice(problem, INDUCTOR) for problem in problems]
    if not any(choice.ever_wins(largest) for choice in choices):
        for choice in choices:
            choice.announce(largest)
        return
    rewriting.add_rewrite(plugin, config, "rope", partial(rewrite, problems, kv_dtypes.pop()))
    compilation.splitting_ops = [
        each for each in compilation.splitting_ops if each.removeprefix("vllm::") not in WRITES
    ]
    for layer in model.modules():
        if type(layer) is DeepseekScalingRotaryEmbedding and not layer.enabled():
            layer._forward_method = _Scaled(layer).forward


def install(plugin: Plugin) -> None:
    after_loading("RoPE with the cache write", partial(_enter, plugin))
