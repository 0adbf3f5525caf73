"""Launches the attention kernels. Nothing here reads from the device, so a call can be captured in a CUDA graph."""

import math
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune.attention.config import HopperConfig, RaggedConfig, SplitConfig
from autotune.attention.kernels import merge, ragged, schedule, split
from autotune.attention.kernels.softmax import Tiling
from autotune.attention.problem import LONGEST, AttentionProblem, Heads, Piece
from autotune.compat.kernel_steps import suits_tma
from autotune.device import Device
from autotune.problem import Config, cdiv, ceil_power_of_two
from autotune.runtime.launching import cacheable, scratch, start
from autotune.runtime.registers import share_out

_MOST_PAGES = (1 << 31) - 1
_BYTES_AHEAD = 6 << 20  # of the cache, that all programs of `split` together call into L2 early
_SATURATING_BYTES = 26 << 10  # With tiles of keys of this size, it takes every SM to keep memory busy.


class AttentionArguments(NamedTuple):
    """Already checked. Index tensors are contiguous, but for the rows of the block table."""

    q: Tensor  # decode: [batch, queries, heads, key_dim]; ragged: [tokens, heads, key_dim]
    k: Tensor  # [pages, page_size, kv_heads, key_dim]; packed: [1, keys, kv_heads, key_dim]
    v: Tensor
    scale: float
    block_table: Tensor | None = None  # for sparse MLA, the indices of each token's keys
    seq_lens: Tensor | None = None
    seq_starts: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]
    k_scale: Tensor | None = None  # [kv_heads], with any stride
    v_scale: Tensor | None = None
    out_scale: float = 1.0
    return_lse: bool = False  # for a back end; `launch` is given the tensor to write
    q_rope: Tensor | None = None  # MLA's rotary queries, if q has only the latent ones
    q_scale: Tensor | None = None  # of fp8 queries, as `k_scale` is


def result_type(q: Tensor) -> torch.dtype:
    """Returns the type of the result, unless the caller gives a tensor for it."""
    return torch.bfloat16 if q.element_size() == 1 else q.dtype


@cache
def _geometry(problem: AttentionProblem) -> Heads:
    return problem.geometry()


@cache
def _hopper_geometry(problem: AttentionProblem) -> Heads:
    return problem.hopper_geometry()


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """Returns all strides but the last, as three.

    That of a dimension of size 1 is never used, and could spoil the alignment.
    """
    strides = [stride * (size > 1) for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False)]
    return (0,) * (3 - len(strides)) + tuple(strides)


def _rope_strides(args: AttentionArguments) -> tuple[int, ...]:
    return () if args.q_rope is None else _strides(args.q_rope)


def _can_prefetch(cache: Tensor, device: Device) -> bool:
    """A tile must be one aligned run of memory."""
    is_dense = cache.shape[2] == 1 and cache.stride(1) == cache.shape[3]
    return is_dense and suits_tma(cache[:, :, 0]) and not device.is_interpreter


def _suits_pairs(cache: Tensor, pieces: tuple[Piece, ...]) -> bool:
    """Half of a piece must still be as wide as a matrix instruction."""
    is_even = not math.gcd(cache.data_ptr(), *_strides(cache), *(piece.width for piece in pieces)) % 2
    return is_even and cache.stride(3) == 1 and all(piece.block >= 32 for piece in pieces)


def _widening(heads: Heads, args: AttentionArguments, through_registers: bool) -> dict[str, bool]:
    """Tells how the portable kernels multiply an fp8 cache."""
    if args.k.element_size() > 1 or heads.is_packed:
        return {}
    # Triton does not pipeline a tile of pairs that serves both products, as MLA's would.
    takes_pairs = through_registers and not heads.values_in_keys
    key_pairs = takes_pairs and args.q.element_size() > 1 and _suits_pairs(args.k, heads.key_pieces)
    value_pairs = takes_pairs and _suits_pairs(args.v, heads.value_pieces)
    is_too_narrow = any(piece.block < 32 for piece in heads.key_pieces)  # for a product in fp8
    widens_queries = args.q.element_size() == 1 and is_too_narrow
    return {"key_pairs": key_pairs, "value_pairs": value_pairs, "widens_queries": widens_queries}


def _tiling(heads: Heads, args: AttentionArguments, config: SplitConfig | RaggedConfig, device: Device) -> Tiling:
    swap = isinstance(config, SplitConfig) and config.swap
    is_right_operand = device.arch.has_wide_mma and config.block_m >= 64 and not swap  # which lies in shared memory
    tiling = Tiling(
        block_m=config.block_m,
        block_n=config.block_n,
        swap_ab=swap,
        capped=args.softcap is not None,
        q_unit=math.gcd(16 // args.q.element_size(), *_strides(args.q), *_rope_strides(args)),
        kv_unit=math.gcd(16, *_strides(args.k), *_strides(args.v)),
        k_stride_d=args.k.stride(3),
        v_stride_d=args.v.stride(3),
        **_widening(heads, args, not (is_right_operand or device.arch.is_amd)),
    )
    if config.in_page:
        return replace(tiling, in_page=True, k_stride_token=_strides(args.k)[1], v_stride_token=_strides(args.v)[1])
    return tiling


def _suits_hopper(args: AttentionArguments) -> bool:
    """It copies 16 bytes at a time, and holds the distance between pages in 32 bits."""
    return all(
        each.stride(-1) == 1
        and (each is args.q or _strides(each)[0] * each.element_size() < 1 << 31)
        and not math.gcd(each.data_ptr(), *(each.element_size() * by for by in _strides(each))) % 16
        for each in (args.q, args.k, args.v)
    )


def _shared(heads: Heads, args: AttentionArguments, out: Tensor, lse: Tensor | None) -> dict[str, Any]:
    """Returns the arguments that all attending kernels take."""
    return {
        "q": args.q,
        "k": args.k,
        "v": args.v,
        "table": args.block_table,
        "lengths": args.seq_lens,
        "sinks": args.sinks,
        "q_scale": args.q_scale,
        "k_scale": args.k_scale,
        "v_scale": args.v_scale,
        "out": out,
        "lse": lse,
        "q_strides": _strides(args.q),
        "k_strides": _strides(args.k),
        "v_strides": _strides(args.v),
        "q_scale_stride": None if args.q_scale is None else args.q_scale.stride(0),
        "k_scale_stride": 0 if args.k_scale is None else args.k_scale.stride(0),
        "v_scale_stride": 0 if args.v_scale is None else args.v_scale.stride(0),
        "scale": args.scale,
        "out_scale": args.out_scale,
        "cap": args.softcap or 1.0,
        "table_stride": 0 if args.block_table is None else args.block_table.stride(0),
        "pages": min(args.k.shape[0] * (heads.page_size if heads.sparse else 1), _MOST_PAGES),
    }


def _capacity(heads: Heads, args: AttentionArguments) -> int:
    entries = 1 if args.block_table is None else args.block_table.shape[1]
    return min(entries * (1 if heads.sparse else args.k.shape[1]), LONGEST)


def _parts(heads: Heads, args: AttentionArguments, out: Tensor, slots: int, rows: int) -> dict[str, Tensor]:
    """Beside the rounding of fp8 queries, that of partial results to 16 bits does not count."""
    dtype = out.dtype if args.q.element_size() == 1 else torch.float32
    return {
        "part_out": scratch(out, (slots, rows, heads.value_dim), dtype),
        "part_lse": scratch(out, (slots, rows), torch.float32),
    }


def _start_merge(kernel: Any, heads: Heads, slots: int, least: int, rows: int, overlap: bool, **named: Any) -> None:
    """It gets the programs that suit so many slots, but no fewer than `least`."""
    tile = ceil_power_of_two(rows * heads.value_dim / merge.DEPTH.value, 512, 2048)
    mergers = 2 * cdiv(rows * heads.value_dim, tile * merge.DEPTH.value)
    span = ceil_power_of_two(heads.value_dim, 16)
    programs = max(slots * mergers, least)
    start(kernel, programs, **named, mergers=mergers, TILE=tile, SPAN=span, warps=4, overlap=overlap)


def launch(
    problem: AttentionProblem, args: AttentionArguments, config: Config, device: Device, out: Tensor, lse: Tensor | None
) -> None:
    """`out` and `lse` are contiguous."""
    if args.q_rope is not None and not isinstance(config, SplitConfig):  # Only `split` reads the two parts apart.
        args = args._replace(q=torch.cat([args.q, args.q_rope], -1), q_rope=None)
    if isinstance(config, HopperConfig) and not _suits_hopper(args):
        config = problem.portable_config(len(args.q), device)
    if isinstance(config, SplitConfig):
        _launch_split(_geometry(problem), args, config, device, out, lse)
    else:
        assert isinstance(config, RaggedConfig | HopperConfig)
        _launch_scheduled(problem, args, config, device, out, lse)


@cacheable
def _launch_split(
    heads: Heads, args: AttentionArguments, config: SplitConfig, device: Device, out: Tensor, lse: Tensor | None
) -> None:
    batch, rows = args.q.shape[0], heads.queries * heads.kv_heads * heads.group
    at_once = 1 + config.twins
    programs_a_slot = heads.kv_heads // at_once * cdiv(heads.queries * heads.group, config.block_m)
    aim = max(1, config.programs * device.processors // programs_a_slot)
    slots = max(aim, batch) if heads.sparse else aim + batch
    may_split = not heads.sparse or aim >= 2 * batch
    tiling = _tiling(heads, args, config, device)
    if config.prefetch and _can_prefetch(args.k, device):
        tiling = replace(tiling, prefetch=True)
    if config.twins:
        tiling = replace(tiling, twins=True, k_stride_head=args.k.stride(2), v_stride_head=args.v.stride(2))
    if config.overlap and not heads.sparse and args.k.stride(3) == args.v.stride(3) == 1 and args.k.numel():
        share = _BYTES_AHEAD / (aim * programs_a_slot * at_once * heads.loaded_width * args.k.element_size())
        tiling = replace(tiling, keys_ahead=ceil_power_of_two(share, 16, 512))

    plan: dict[str, Any] = {
        "starts": args.seq_starts,
        "batch": batch,
        "capacity": _capacity(heads, args),
        "aim": aim,
        "least_tiles": config.least_tiles,
        **_parts(heads, args, out, slots if may_split else 1, rows),
        "HEADS": heads,
        "PDL": config.overlap,
    }
    start(
        split.attend_parts,
        slots * programs_a_slot,
        **_shared(heads, args, out, lse),
        **plan,
        q_rope=args.q_rope,
        q_rope_strides=_rope_strides(args) or None,
        TILING=tiling,
        warps=config.warps,
        stages=config.stages,
        overlap=config.overlap,
    )
    if may_split:
        results = {"lengths": args.seq_lens, "out": out, "lse": lse}
        _start_merge(
            merge.merge_parts, heads, slots, 0, rows, config.overlap, **plan, **results, BLOCK_N=config.block_n
        )


def _is_narrow(heads: Heads) -> bool:
    return max(heads.key_dim, heads.value_dim) <= 64


def _registers(heads: Heads, groups: int, widens: bool) -> tuple[int, ...]:
    """Shares a processor's registers out: to the further groups that multiply, the loader, and the widener."""
    if groups == 1:
        return (56,)
    if widens:
        others: tuple[int, ...] = (32, 32) if groups == 3 else (40 if _is_narrow(heads) else 56, 40)
    else:
        others = (32 if groups == 3 else 120 if heads.is_packed else 72 if heads.value_dim <= 128 else 56,)
    return share_out(groups, others).further


def _on_hopper(heads: Heads, args: AttentionArguments, config: HopperConfig, wide_stages: int) -> tuple[Any, Any]:
    """Returns the kernel, and its constants. Importing Gluon takes a while, so only those do it who need it."""
    from autotune.attention.kernels.hopper.items import Pipeline
    from autotune.attention.kernels.hopper.kernel import attend_on_hopper

    groups = 1 if config.is_swapped else max(2, config.block_m // 64)
    run = math.gcd(heads.page_size, config.block_n)
    run = 0 if heads.sparse or run < 16 else run
    return attend_on_hopper, Pipeline(
        block_m=config.block_m,
        block_n=config.block_n,
        stages=config.stages,
        groups=groups,
        rescale_late=config.rescale_late,
        holds_queries=groups == 2 and heads.loaded_width <= 160 and not heads.values_in_keys,
        capped=args.softcap is not None,
        align=run if run and heads.page_size else 1,
        run=run,
        k_stride_token=_strides(args.k)[1],
        v_stride_token=_strides(args.v)[1],
        lanes=4 if _is_narrow(heads) and wide_stages else 8,
        wide_stages=wide_stages,
        values_apart=not heads.values_in_keys or args.q.element_size() == 1,
        registers=_registers(heads, groups, wide_stages > 0),
    )


@cacheable
def _launch_scheduled(
    problem: AttentionProblem,
    args: AttentionArguments,
    config: RaggedConfig | HopperConfig,
    device: Device,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    heads = _hopper_geometry(problem) if isinstance(config, HopperConfig) else _geometry(problem)
    tokens = args.q.shape[:-2].numel()
    if args.cu_seqlens_q is None:
        sequences = requests = len(args.q)
        tiles = sequences * cdiv(heads.queries * heads.group, config.block_m)
    else:
        sequences, requests = len(args.cu_seqlens_q) - 1, len(args.cu_seqlens_q)
        tiles = tokens * heads.group // config.block_m + requests
    aim = config.programs * device.processors / heads.kv_heads
    usual_split = int(aim) + 1  # one more, for rounding
    may_halve = args.cu_seqlens_q is not None and config.programs == 1 and tiles < 2 * aim + requests
    most_split = int((2 + (tiles > aim)) * aim) + 1 if may_halve else usual_split  # See `schedule._needs_halving`.
    tile_bytes = config.block_n * heads.loaded_width * problem.cache_bytes
    takes_prompts = isinstance(config, HopperConfig) and args.cu_seqlens_q is not None
    most_slots, rows = tiles + most_split, config.block_m * heads.kv_heads
    if isinstance(config, HopperConfig):
        kernel, tiling = _on_hopper(heads, args, config, problem.wide_stages(config))
        is_shared = config.is_swapped and 2 * problem.shared_bytes(config, device) <= device.arch.shared_bytes
        programs, options = (1 + is_shared) * device.processors, {"warps": 4, "registers": 128 if is_shared else 0}
    else:
        kernel, tiling, programs = (
            ragged.attend_ragged,
            _tiling(heads, args, config, device),
            most_slots * heads.kv_heads,
        )
        options = {"warps": config.warps, "stages": config.stages}
    named: dict[str, Any] = {
        **_shared(heads, args, out, lse),
        **_parts(heads, args, out, most_split, rows),
        "schedule": scratch(out, (1 + most_slots + most_split, schedule.RECORD.value), torch.int32),
        "sequences": sequences,
        "most_slots": most_slots,
        "HEADS": heads,
        "PDL": config.overlap,
    }
    start(
        schedule.make_schedule,
        requests,
        **named,
        q_offsets=args.cu_seqlens_q,
        k_offsets=args.cu_seqlens_k,
        starts=args.seq_starts,
        tokens=tokens,
        capacity=_capacity(heads, args),
        aim=aim,
        saturating=aim * _SATURATING_BYTES / tile_bytes if takes_prompts else math.inf,
        least_tiles=config.least_tiles,
        most_split=most_split,
        TILING=schedule.Tile(config.block_m, config.block_n),
        warps=1,
        overlap=config.overlap,
    )
    head_group = math.gcd(config.head_group, heads.kv_heads)
    start(kernel, programs, **named, head_group=head_group, TILING=tiling, **options, overlap=config.overlap)
    if config.programs:
        _start_merge(
            merge.merge_scheduled, heads, usual_split, most_split, rows, config.overlap, **named, BLOCK_M=config.block_m
        )
