"""The op that stands in a compiled graph for the heads' norms, RoPE, and vLLM's op that writes the cache."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import attention, mla_attention
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

from autotune.engines.vllm.graphs.running import Kernel, define, steps_of
from autotune.engines.vllm.rotary.caches import Caches, caches_of, is_latent
from autotune.rotary import op
from autotune.rotary.kernel import RopeCall, results_of
from autotune.rotary.target import prepared

_KERNEL = Kernel(op.rope_and_cache, op.run, op.problem_of, results_of, prepared)


def _no_caches(layer: Any, k: Tensor, v: Tensor) -> Caches:
    """vLLM measures its memory by a step that has no cache."""
    dtype = torch.float8_e4m3fn if layer.kv_cache_dtype.startswith("fp8") else k.dtype
    keys, values = (each.new_empty(1, 1, *each.shape[1:], dtype=dtype) for each in (k, v))
    return Caches(keys, values, None, None)


def _write_as_vllm_does(layer: Any, layer_name: Any, k: Tensor, v: Tensor) -> None:
    if is_latent(layer):
        mla_attention.unified_mla_kv_cache_update(v.squeeze(1), k, layer_name, layer.kv_cache_dtype, layer._k_scale)
    else:
        attention.unified_kv_cache_update(k, v, layer_name)


def _rotate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    v_weight: Tensor | None,
    eps: float,
    offset: float,
    interleaved: bool,
    layer_name: LayerNameType,
    first: int,
    last: int,
    form: str,
) -> list[Tensor]:
    """Returns an empty tensor, by which attention depends on the write, and then the results of `rope_and_cache`."""
    _, layer, cache, slots = attention.get_attention_context(_resolve_layer_name(layer_name))
    is_written = slots is not None and cache.numel() > 0
    caches = caches_of(layer, cache) if is_written else _no_caches(layer, k, v)
    slots = slots.flatten() if is_written else positions[:0]
    rotation = RopeCall(q, k, v, positions[: len(q)], cos_sin, slots=slots, interleaved=interleaved, **caches._asdict())
    call = rotation._replace(q_weight=q_weight, k_weight=k_weight, v_weight=v_weight, eps=eps, offset=offset)
    steps = steps_of(_KERNEL, first, last, (form, cache.stride()))
    results = steps.results(call)
    if not steps.is_on:
        _write_as_vllm_does(layer, layer_name, results[1], v if v_weight is None else results[2])
    return [q.new_empty(0), *results]


def _fake(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> list[Tensor]:
    v_weight = others[4]
    return [q.new_empty(0), *(each.new_empty(each.shape) for each in (q, k, v)[: 2 if v_weight is None else 3])]


ROTATE = define("vllm_rope", torch.library.infer_schema(_rotate, mutates_args=()), _rotate, _fake)
