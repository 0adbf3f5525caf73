"""`autotune.rope_and_cache`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from autotune.errors import InputError
from autotune.rotary.kernel import RopeCall, launch, results_of
from autotune.rotary.problem import RopeProblem
from autotune.runtime import serving
from autotune.runtime.calling import Checked, checked, wrap
from autotune.runtime.checks import (
    FLOATS,
    FP8,
    HALVES,
    INDICES,
    as_arguments,
    require,
    require_dense_rows,
    require_fp8,
    require_number,
    require_together,
    with_dense_rows,
)
from autotune.runtime.warmup import resized, warmable


def _without_writes(sample: Mapping[str, Any], size: int) -> list[dict[str, Tensor]]:
    rows = {name: resized(sample[name], size) for name in ("q", "k", "v", "positions")}
    return [{**rows, "slots": sample["slots"].new_full((size,), -1)}]


@warmable(RopeProblem, samples=_without_writes)
def rope_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    v_weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    interleaved: bool = False,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    config: serving.GivenConfig = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Norms each head, rotates the queries and keys, and writes the keys and values to their caches.

    For MLA, k is the rotated part, v is the latent, and the caches are the two slices of one. There q may be wider than
    k, if it has no norm: its first columns are then only copied.

    Args:
        q, k, v: [tokens, heads, width], bf16 or fp16.
        positions: [tokens]. A token whose position is not in the table is not rotated.
        cos_sin: [positions, rotated width], the cosines and then the sines. The rest of a head is not rotated.
        k_cache, v_cache: [pages, page size, kv heads, width], of q's dtype or fp8.
        slots: [tokens], or fewer. Each is a page times the page size, plus a place. One out of range is not written.
        q_weight, k_weight, v_weight: [width], of an RMS norm over each head. `eps` and `offset` are as in `rms_norm`.
        interleaved: Neighbours are rotated with each other, as in GPT-J. Else the two halves are, as in NeoX.
        k_scale, v_scale: One float32 value each, by which an fp8 cache's entries are divided.
        config: What `autotune.lookup` returns, or a dict of the same. By default the loader serves one.
        out: Where to write the queries.

    Returns:
        The queries, keys and values, as attention takes them.
    """
    norms = q_weight, k_weight, v_weight, eps, offset
    call = RopeCall(q, k, v, positions, cos_sin, k_cache, v_cache, slots, *norms, interleaved, k_scale, v_scale)
    results = run(call, config, out)
    return results[0], results[1], v if v_weight is None else results[2]


def _require_caches(call: RopeCall) -> None:
    require("k_cache", call.k_cache, ("pages", "page size", *call.k.shape[1:]), (call.q.dtype, *FP8))
    require("v_cache", call.v_cache, (*call.k_cache.shape[:3], call.v.shape[2]), (call.k_cache.dtype,))
    require_dense_rows(k_cache=call.k_cache, v_cache=call.v_cache)
    if call.k_cache.shape[1] == 0:
        raise InputError("k_cache has pages of 0 tokens. Give a cache whose pages hold some.")
    if is_fp8 := call.k_cache.dtype in FP8:
        require_fp8("k_cache", call.k_cache, serving.device_of("q", call.q))
    for name, scale in (("k_scale", call.k_scale), ("v_scale", call.v_scale)):
        if scale is not None:
            require(name, scale, None, (torch.float32,))
            if scale.numel() != 1 or not is_fp8:
                raise InputError(f"{name} must be one value, and goes only with an fp8 cache.")


def problem_of(call: RopeCall) -> RopeProblem:
    q, k, v = call[:3]
    cache = "fp8" if call.k_cache.dtype in FP8 else None
    with as_arguments(heads="q's heads", kv_heads="k's heads", head_dim="k's width", value_dim="v's width"):
        return RopeProblem(q.shape[1], k.shape[1], k.shape[2], v.shape[2], HALVES[q.dtype], cache)


def _check(call: RopeCall) -> Checked:
    q, k, v = call[:3]
    require("q", q, ("tokens", "heads", "width"), HALVES)
    require("k", k, (len(q), "kv heads", "width"), (q.dtype,))
    if k.shape[2] > q.shape[2] or call.q_weight is not None:
        require("k", k, (len(q), "kv heads", q.shape[2]), (q.dtype,))
    require("v", v, (*k.shape[:2], "width"), (q.dtype,))
    require("positions", call.positions, (len(q),), INDICES)
    require("slots", call.slots, ("tokens",), INDICES)
    require("cos_sin", call.cos_sin, ("positions", "rotated width"), FLOATS)
    if (rotated := call.cos_sin.shape[1]) % 2 or rotated > k.shape[2]:
        raise InputError(f"cos_sin has rows of {rotated}. They must be even, and at most a key's {k.shape[2]}.")
    _require_caches(call)
    for name, rows in zip(("q_weight", "k_weight", "v_weight"), (q, k, v), strict=True):
        if (weight := getattr(call, name)) is not None:
            require(name, weight, rows.shape[2:], FLOATS)
    require_number("eps", call.eps)
    require_number("offset", call.offset)
    tensors = {name: each for name, each in call._asdict().items() if isinstance(each, Tensor)}
    require_together(**tensors)
    dense = {name: with_dense_rows(each) for name, each in tensors.items() if each.ndim}
    return checked(problem_of(call), call._replace(**{**dense, "cos_sin": call.cos_sin.contiguous()}), launch)  # type: ignore[arg-type]


run = wrap("rope_and_cache", RopeCall, _check, results_of, writes=("k_cache", "v_cache"))
