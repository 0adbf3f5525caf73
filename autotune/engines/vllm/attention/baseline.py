"""vLLM's attention and MLA decode on any of its back ends, with the metadata that each builds for a step."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.platforms import current_platform
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts
from vllm.v1.attention.selector import AttentionSelectorConfig

from autotune.attention.inputs import CAPACITY
from autotune.attention.kernels.launch import AttentionArguments
from autotune.attention.problem import AttentionProblem, MLAProblem, SplitProblem
from autotune.engines.baseline import BaselineLayer, Candidates, LoadedStep
from autotune.engines.vllm import lone_layer
from autotune.engines.vllm.attention import SAME_LAYOUT
from autotune.runtime.checks import DTYPES
from autotune.store.comparisons import OURS
from autotune.target import Site

_NAME = "model.layers.0.self_attn.attn"
_PROMPT_WIDTH = 128  # of MLA's expanded heads, which no decode step sees
_SCALES = {"q": 0.5, "k": 0.8, "v": 1.25}  # beside an fp8 cache


def start(p: Any, **limits: int) -> Any:
    heads = p.geometry()
    fields = {"num_attention_heads": p.heads, "hidden_size": p.heads * heads.key_dim}
    if heads.values_in_keys:
        fields |= {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"}
        fields |= {"kv_lora_rank": p.latent, "qk_rope_head_dim": p.rope, "num_key_value_heads": p.heads}
        if heads.sparse:
            fields |= {"index_topk": p.topk, "qk_nope_head_dim": _PROMPT_WIDTH, "v_head_dim": _PROMPT_WIDTH}
    else:
        fields |= {"num_key_value_heads": p.kv_heads, "head_dim": p.head_dim}
    drafts = {"method": "ngram", "num_speculative_tokens": heads.queries - 1} if heads.queries > 1 else None
    config = lone_layer.start(
        DTYPES.get(p.dtype, torch.bfloat16),
        fields,
        kv_cache_dtype=p.kv_dtype or "auto",
        speculative_config=drafts,
        **limits,
    )
    config.cache_config.block_size = p.page_size
    return config


def candidates(p: Any) -> Candidates:
    config, heads = start(p), p.geometry()
    asked = AttentionSelectorConfig(
        head_size=heads.key_dim,
        dtype=config.model_config.dtype,
        kv_cache_dtype=config.cache_config.cache_dtype,
        block_size=None,
        use_mla=heads.values_in_keys,
        use_sparse=heads.sparse,
        has_sliding_window=heads.window > 0,
    )
    valid, invalid = current_platform.get_valid_backends(current_platform.get_device_capability(), asked, p.heads)
    flags = {each.backend.name: f"--attention-backend {each.backend.name}" for each in valid}
    refused = {
        each.name: ", ".join(why) for each, (_, why) in invalid.items() if ("SPARSE" in each.name) == heads.sparse
    }
    same_layout = [name for name in flags if heads.values_in_keys or name in SAME_LAYOUT]
    # Only decode steps are captured whole. In the others, attention runs between the graph's pieces.
    graphed = lone_layer.largest_graphed(config) // heads.queries if isinstance(p, SplitProblem) else 0
    return Candidates(next(iter(flags)), flags, refused, same_layout, graphed)


def build(p: Any, config: Any, scale: float, **more: Any) -> Any:
    shared = {"num_heads": p.heads, "scale": scale, "cache_config": config.cache_config, "prefix": _NAME}
    if not p.geometry().values_in_keys:
        return Attention(head_size=p.head_dim, num_kv_heads=p.kv_heads, per_layer_sliding_window=p.window, **shared)
    return MLAAttention(
        qk_nope_head_dim=_PROMPT_WIDTH,
        qk_rope_head_dim=p.rope,
        v_head_dim=_PROMPT_WIDTH,
        q_lora_rank=None,
        kv_lora_rank=p.latent,
        kv_b_proj=ColumnParallelLinear(p.latent, 2 * p.heads * _PROMPT_WIDTH, bias=False),
        **shared,
        **more,
    )


def _common(args: AttentionArguments) -> Any:
    """In a graph, the longest request is taken to be as long as the model allows."""
    if args.cu_seqlens_q is None:
        offsets = torch.arange(len(args.q) + 1, dtype=torch.int32, device=args.q.device) * args.q.shape[1]
        lengths: Any = args.seq_lens
    else:
        offsets, lengths = args.cu_seqlens_q, args.cu_seqlens_k.diff()  # type: ignore[union-attr]
    on_host = offsets.cpu()
    return CommonAttentionMetadata(
        query_start_loc=offsets,
        query_start_loc_cpu=on_host,
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths.cpu(),
        num_reqs=len(lengths),
        num_actual_tokens=int(on_host[-1]),
        max_query_len=int(on_host.diff().max()),
        max_seq_len=CAPACITY if args.cu_seqlens_q is None else int(lengths.max()),
        block_table_tensor=args.block_table,
        slot_mapping=offsets.new_zeros(int(on_host[-1]), dtype=torch.int64),
    )


def step_metadata(config: Any, layer: Any, args: AttentionArguments) -> Any:
    builder_class, spec = layer.attn_backend.get_builder_cls(), layer.get_kv_cache_config(config).spec
    width = {"block_table_width": args.block_table.shape[1]} if builder_class.requires_block_table_width else {}  # type: ignore[union-attr]
    # A builder of its own, since a step's metadata lies in its builder's buffers.
    return builder_class(spec, [_NAME], config, args.q.device, **width).build(0, _common(args))


@dataclass(frozen=True)
class Layer(BaselineLayer):
    problem: AttentionProblem

    def _loaded(self, args: AttentionArguments) -> tuple[Any, Any, Tensor]:
        """Returns the settings, the layer, and our keys and values in the layout that its back end prefers."""
        # The layer is built once. A ragged batch of a later bucket may have some more tokens, or a request for each.
        room = 1 if args.cu_seqlens_q is None else 2
        config = start(self.problem, tokens=room * args.q.shape[:-2].numel(), requests=room * len(args.q))
        config.cache_config.num_gpu_blocks = len(args.k)
        config.attention_config.backend = None if self.name == OURS else AttentionBackendEnum[self.name]
        with lone_layer.building(config):
            layer = build(self.problem, config, args.scale)
        layout = get_supported_kv_cache_layouts([layer.attn_backend])[0]
        config.cache_config.kv_cache_layout = layout.name
        raw = torch.uint8 if self.problem.cache_bytes == 1 else args.k.dtype
        for name, scale in _SCALES.items() if raw == torch.uint8 else ():
            getattr(layer, f"_{name}_scale").fill_(scale)
            setattr(layer, f"_{name}_scale_float", scale)
        if isinstance(self.problem, MLAProblem):
            return config, layer, args.k[:, :, 0]
        order = layout.layer_view_order
        halves = [each.view(raw).transpose(1, 2).permute(order) for each in (args.k, args.v)]
        return config, layer, torch.cat(halves, -1).contiguous().permute([order.index(axis) for axis in range(4)])

    def _with_their_scales(
        self, args: AttentionArguments, layer: Any, dtype: torch.dtype
    ) -> tuple[AttentionArguments, Tensor]:
        """Returns the arguments that the reference is to follow, and the same queries as this back end takes them."""
        k_scale = layer._k_scale.expand(args.k.shape[2])
        v_scale = k_scale if isinstance(self.problem, MLAProblem) else layer._v_scale.expand(args.k.shape[2])
        rounded = (args.q.float() / _SCALES["q"]).to(args.k.dtype)
        exact = rounded.to(dtype) * _SCALES["q"]
        takes_rounded = self.problem.query_bytes == 1 if self.is_ours else layer.impl.supports_quant_query_input
        return args._replace(
            q=exact, q_scale=None, k_scale=k_scale, v_scale=v_scale
        ), rounded if takes_rounded else exact

    def load(self, args: AttentionArguments, site: Site) -> LoadedStep:
        if self not in site.kept:
            site.kept[self] = self._loaded(args)
        config, layer, cache = site.kept[self]
        is_mla, dtype = isinstance(self.problem, MLAProblem), config.model_config.dtype
        q = args.q
        if self.problem.cache_bytes == 1:
            args, q = self._with_their_scales(args, layer, dtype)
        q = q.flatten(0, -3)
        metadata, shape = step_metadata(config, layer, args), (*args.q.shape[:-1], -1)
        if is_mla:
            latent = layer.kv_lora_rank
            given = q if q.element_size() == 1 else (q[..., :latent].contiguous(), q[..., latent:])
            return LoadedStep(args, lambda: layer.impl.forward_mqa(given, cache, metadata, layer)[0].reshape(shape))
        newest = args.q.new_zeros((1, *args.k.shape[2:])).expand(len(q), -1, -1)  # the cache holds them already

        def run() -> Tensor:
            out = args.q.new_empty(q.shape)
            layer.impl.forward(layer, q, newest, newest, cache, metadata, output=out)
            return out.view(shape)

        return LoadedStep(args, run)
