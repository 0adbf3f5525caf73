"""vLLM's compiled RoPE and its cache write, beside our one launch."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.ir.ops import rotary_embedding

from autotune.engines.baseline import BaselineLayer, Candidates, LoadedStep
from autotune.engines.vllm import lone_layer
from autotune.engines.vllm.graphs import INDUCTOR
from autotune.rotary import op
from autotune.rotary.kernel import RopeCall
from autotune.rotary.problem import RopeProblem
from autotune.runtime.checks import DTYPES
from autotune.target import Site

_ROTATE = rotary_embedding.impls["native"].impl_fn


def candidates(p: RopeProblem) -> Candidates:
    return lone_layer.only(INDUCTOR, DTYPES[p.dtype])


def _write(call: RopeCall, k: Tensor, one: Tensor) -> None:
    """Keys and values of unlike widths are taken for MLA's, whose cache has the latent and then the key."""
    is_fp8 = call.k_scale is not None
    kind, k_scale, v_scale = ("fp8", call.k_scale, call.v_scale) if is_fp8 else ("auto", one, one)
    k_cache, v_cache = (each.view(torch.uint8) if is_fp8 else each for each in (call.k_cache, call.v_cache))
    if k.shape == call.v.shape:
        ops.reshape_and_cache_flash(k, call.v, k_cache, v_cache, call.slots, kind, k_scale, v_scale)
    else:
        cache = v_cache.as_strided((*v_cache.shape[:2], v_cache.stride(1)), (*v_cache.stride()[:2], 1))
        ops.concat_and_cache_mla(call.v.flatten(1), k.flatten(1), cache, call.slots, kind, v_scale)


def _in_one_cache(call: RopeCall) -> RopeCall:
    """Returns the call with both caches in one tensor, and so under one scale."""
    k_cache, v_cache = call.k_cache, call.v_cache
    both = torch.cat([each.flatten(2).view(torch.uint8) for each in (v_cache, k_cache)], 2).view(k_cache.dtype)
    values, keys = both.split([v_cache[0, 0].numel(), k_cache[0, 0].numel()], 2)
    return call._replace(k_cache=keys.view(k_cache.shape), v_cache=values.view(v_cache.shape), k_scale=call.v_scale)


@dataclass(frozen=True)
class Layer(BaselineLayer):
    problem: RopeProblem

    def load(self, args: RopeCall, site: Site) -> LoadedStep:
        call = _in_one_cache(args) if self.problem.value_dim else args
        cos_sin, width = call.cos_sin, self.problem.head_dim
        if self.is_ours:
            return LoadedStep(call, lambda: (*op.run(call, None, None), call.k_cache, call.v_cache))
        if self not in site.kept:

            def rotate(positions: Tensor, q: Tensor, k: Tensor) -> Any:
                return _ROTATE(positions, q, k, width, cos_sin, True)

            one = cos_sin.new_ones((), dtype=torch.float32)
            site.kept[self] = lone_layer.compiled(rotate, call.positions, call.q, call.k), one
        rotated, one = site.kept[self]

        def theirs() -> Any:
            q, k = rotated(call.positions, call.q, call.k)
            _write(call, k, one)
            return q, k, call.k_cache, call.v_cache

        return LoadedStep(call, theirs)
