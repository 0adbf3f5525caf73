"""The MoE layer in plain float32 PyTorch, quantising where a config says that it does."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from autotune.moe.arguments import MoEArguments
from autotune.moe.formats.packed import Packed
from autotune.moe.problem import MoEProblem
from autotune.target import Expected

_CHUNK_ELEMENTS = 1 << 25  # of weights in float32 at one time
_ROWS_SHARE = 8  # rows have one element for so many of those
MOST_CHUNKS = 64  # each is a hundred small launches, so with more a large layer would wait for the host
# fp8 tensor cores add in about 14 bits. A value this near to a rounding boundary may rightly fall on either side,
# and one such step in a row's largest values moves the row by several percent. On an H100, 1.3e-3 has been seen.
_BOUNDARY = 2e-3
_ROUNDED_BOUNDARY = 2**-6  # where gate and up first pass through bf16, and each may land one step off


@dataclass(frozen=True)
class Numerics:
    """How many of a row's values share a computed fp8 scale. 0: the row is not quantised."""

    input_group: int = 0
    inner_group: int = 0
    rounds_between: bool = False  # the first GEMM's result and the activation's pass through x's type
    power_of_two_scales: bool = False
    rounds_weights: bool = False  # to x's type, once they are scaled
    weights_in_fp8: bool = False  # 4-bit weights are rounded to it, once their groups are scaled


def local_experts(args: MoEArguments) -> Tensor:
    """Returns [tokens, topk]: each choice's place in the weights, or -1."""
    ids = args.topk_ids.long()
    if args.expert_map is not None:
        known = (ids >= 0) & (ids < len(args.expert_map))
        ids = torch.where(known, args.expert_map.long()[ids * known], -1)
    return torch.where((ids >= 0) & (ids < len(args.w1)), ids, -1)


def through_fp8(
    values: Tensor, group: int, static: Tensor | None, dtype: torch.dtype, nudge: float = 0.0, coarse: bool = False
) -> Tensor:
    if not group and static is None:
        return values
    largest, width = torch.finfo(dtype).max, values.shape[-1]
    if static is None:
        values = functional.pad(values, (0, -width % group)).unflatten(-1, (-1, group))
        peak = values.abs().amax(-1, keepdim=True).clamp_min(1e-20)
        if coarse:  # scales are powers of two
            peak = (peak / largest).log2().ceil().exp2() * largest
        stretch, scale = torch.full_like(peak, largest) / peak, peak / largest
    else:
        stretch, scale = 1 / static.float(), static.float()
    rounded = (values * stretch).mul_(1 + nudge).clamp_(-largest, largest).to(dtype).float().mul_(scale)
    return rounded.flatten(-2)[..., :width] if static is None else rounded


def _product(rows: Tensor, w: Tensor, bias: Tensor | None, experts: Tensor) -> Tensor:
    result = rows @ w.mT
    return result if bias is None else result.add_(bias[experts, None])


def reference(problem: MoEProblem, args: MoEArguments, numerics: Numerics | None = None) -> Expected:
    """Without `numerics`, nothing is rounded on the way."""
    numerics, weight_format = numerics or Numerics(), problem.format
    w1_block, w2_block = weight_format.blocks(problem)
    (tokens, hidden), topk, fp8 = args.x.shape, args.topk_ids.shape[1], args.w1.dtype
    dequantise = weight_format.dequantise
    if numerics.weights_in_fp8:
        assert isinstance(weight_format, Packed)
        fp8, dequantise = torch.float8_e4m3fn, partial(weight_format.dequantise, through_fp8=True)
    quantise = partial(through_fp8, dtype=fp8, coarse=numerics.power_of_two_scales)
    x = quantise(args.x.float(), numerics.input_group, args.a1_scale)
    requantise = partial(quantise, group=numerics.inner_group, static=args.a2_scale)
    between, boundary = (args.x.dtype, _ROUNDED_BOUNDARY) if numerics.rounds_between else (torch.float32, _BOUNDARY)
    requantises = numerics.inner_group > 0 or args.a2_scale is not None
    pieces = hidden // 128 if hidden % 128 == 0 else 1
    total, doubt = x.new_zeros((tokens, hidden)), x.new_zeros((tokens, pieces))

    chosen = local_experts(args).flatten()
    order = chosen.argsort()
    loads = torch.bincount(chosen + 1, minlength=len(args.w1) + 1)
    first_rows, loads = loads.cumsum(0)[:-1], loads[1:]
    # Experts of like load go through one batched product, padded to the busiest of them.
    by_load = loads.argsort(descending=True)
    sorted_loads, at = loads[by_load].tolist(), 0
    w1_elements = args.w1.shape[1] * hidden
    chunk_elements = max(_CHUNK_ELEMENTS, (len(args.w1) // MOST_CHUNKS) * w1_elements)
    most_rows = max(1, chunk_elements // _ROWS_SHARE // max(hidden, args.w1.shape[1]))
    while at < len(by_load) and (busiest := sorted_loads[at]):
        experts = by_load[at : at + max(1, min(chunk_elements // w1_elements, most_rows // busiest))]
        at += len(experts)
        w1 = dequantise(args.w1, args.w1_scale, experts, w1_block)
        w2 = dequantise(args.w2, args.w2_scale, experts, w2_block)
        if numerics.rounds_weights:
            w1, w2 = w1.to(args.x.dtype).float(), w2.to(args.x.dtype).float()
        for nth in torch.arange(busiest, device=x.device).split(most_rows):
            live = nth < loads[experts, None]
            row = torch.where(live, first_rows[experts, None] + nth, first_rows[experts[:1]])  # padded with a real one
            pair = order[row]
            token, share = pair // topk, (args.topk_weights.flatten()[pair].float() * live)[..., None]
            h = _product(x[token], w1, args.w1_bias, experts).to(between).float()
            h = problem.activation_function.reference(h).to(between).float()
            total.index_add_(
                0, token.flatten(), _product(requantise(h), w2, args.w2_bias, experts).mul_(share).flatten(0, 1)
            )
            if requantises:
                steps = (requantise(h, nudge=boundary) - requantise(h, nudge=-boundary)) * share
                reach = w2.unflatten(1, (pieces, -1)).norm(dim=2).square()
                doubt.index_add_(0, token.flatten(), (steps.square() @ reach.mT).flatten(0, 1))
        del w1, w2  # before the next chunk's are made
    return Expected(total, weight_format.tolerance, doubt.sqrt() if requantises else None, pieces)
