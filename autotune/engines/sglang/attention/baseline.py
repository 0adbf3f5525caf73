"""FlashAttention-3 as SGLang calls it in a decode step, without us and with us."""

from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch

from autotune.attention.inputs import CAPACITY
from autotune.attention.kernels.launch import AttentionArguments
from autotune.attention.problem import DecodeProblem
from autotune.engines.baseline import BaselineLayer, Candidates, LoadedStep
from autotune.engines.sglang import lone_layer, settled
from autotune.engines.sglang.attention.hook import DEFAULT, AttentionSteps, attend
from autotune.errors import AutotuneError
from autotune.target import Site


def candidates(p: DecodeProblem) -> Candidates:
    return lone_layer.only((settled.decode_attention() or DEFAULT).upper())


def _theirs(ver: int, **call: Any) -> Any:
    return resolve_name("sglang.kernels.ops.attention.flash_attention_v3:flash_attn_with_kvcache")(**call)


def _schedule(p: DecodeProblem, call: dict[str, Any]) -> Any:
    """SGLang plans FlashAttention's work once a step, for all layers without a window."""
    return resolve_name("sgl_fa3:get_scheduler_metadata")(
        batch_size=len(call["q"]),
        max_seqlen_q=1,
        max_seqlen_k=CAPACITY,
        num_heads=p.heads,
        num_heads_k=p.kv_heads,
        headdim=p.head_dim,
        cache_seqlens=call["cache_seqlens"],
        qkv_dtype=call["q"].dtype,
        cu_seqlens_q=call["cu_seqlens_q"],
        page_size=p.page_size,
        causal=True,
    )


@dataclass(frozen=True)
class Layer(BaselineLayer):
    problem: DecodeProblem

    def load(self, args: AttentionArguments, site: Site) -> LoadedStep:
        if not self.is_ours and self.name != DEFAULT:
            raise AutotuneError("ours serves only beside --attention-backend fa3")
        p = self.problem
        call = {
            "q": args.q.flatten(0, -3),
            "k_cache": args.k,
            "v_cache": args.v,
            "page_table": args.block_table,
            "cache_seqlens": args.seq_lens,
            "cu_seqlens_q": torch.arange(len(args.q) + 1, dtype=torch.int32, device=args.q.device),
            "max_seqlen_q": 1,
            "softmax_scale": args.scale,
            "causal": True,
            "window_size": (p.window - 1, 0) if p.window else (-1, -1),
            "softcap": 0.0,
            "ver": 3,
        }
        scales = {"k_descale": args.k_scale, "v_descale": args.v_scale}
        call |= {name: scale.expand(len(args.q), -1) for name, scale in scales.items() if scale is not None}
        args = args._replace(q_scale=None)  # SGLang rounds its queries as they are.
        if self not in site.kept:
            lone_layer.start()
            site.kept[self] = partial(attend, AttentionSteps(self.plugin), _theirs) if self.is_ours else _theirs
        if not (self.is_ours or p.window):
            call["scheduler_metadata"] = _schedule(p, call)
        return LoadedStep(args, lambda: site.kept[self](**call).view(args.q.shape))
