"""The two GEMMs of FlashInfer's MoE in CuTe DSL, which is vLLM's first choice for bf16 on Hopper, as a peer.

pip install --no-deps flashinfer-python && pip install 'nvidia-cutlass-dsl[cu13]' apache-tvm-ffi

Its sort is built from headers that it downloads. Here the rows are sorted beforehand instead, so its time lacks a step
that ours has. At each size it runs with the fastest of its own tiles.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from itertools import product
from typing import Any

import torch
from torch import Tensor

from autotune import MoEProblem
from autotune.measure.timer import Timer
from autotune.moe.arguments import MoEArguments
from autotune.problem import cdiv

PACKAGE = "flashinfer.fused_moe.cute_dsl"
Tiles = tuple[int, tuple[int, int], tuple[int, int]]  # rows; gate/up's width and swizzle; down's width and cluster


def _import(name: str) -> Any:
    """The packages above it are not run, since they import all of FlashInfer and all that it needs."""
    for package in ("flashinfer", "flashinfer.cute_dsl", "flashinfer.fused_moe", PACKAGE):
        if package not in sys.modules:
            if (spec := find_spec(package)) is None:
                sys.exit("FlashInfer is not installed. benchmarks/flashinfer_gemms.py says how to install it.")
            sys.modules[package] = module_from_spec(spec)
    return import_module(f"{PACKAGE}.{name}")


def sorted_pairs(ids: Tensor, experts: int, rows: int) -> tuple[Tensor | None, ...]:
    """As its `moe_sort` gives them: each tile's expert and end, each padded row's pair, and the count of tiles."""
    most = _import("moe_utils").get_max_num_tiles(*ids.shape, experts, rows)
    owners, ends, pairs = (torch.zeros(size, dtype=torch.int32) for size in (most, most, most * rows))
    chosen, order = ids.flatten().cpu().sort(stable=True)
    loads, tile = chosen.bincount(minlength=experts).tolist(), 0
    for expert, own in enumerate(order.split(loads)):
        first, after = tile * rows, tile + cdiv(len(own), rows)
        pairs[first : first + len(own)], owners[tile:after] = own, expert
        ends[tile:after] = (torch.arange(tile + 1, after + 1) * rows).clamp(max=first + len(own))
        tile = after
    owners, ends, pairs, count = (each.to(ids) for each in (owners, ends, pairs, torch.tensor([tile])))
    return owners, ends, None, pairs, None, count


class FlashInferGemms:
    def __init__(self, problem: MoEProblem, sample: MoEArguments) -> None:
        self._problem, self._layer, self._tuner = problem, _import("sm90_fused_moe"), _import("sm90_tuner")
        self._sorted: dict[tuple[int, int], tuple[Tensor | None, ...]] = {}
        self._layer.moe_sort = lambda token_selected_experts, tile_tokens_dim, **_: self._sorted[
            token_selected_experts.data_ptr(), tile_tokens_dim
        ]
        self._layer.moe_output_memset_inplace = Tensor.zero_
        # It wants 32 rows of up, then 32 of gate, and so on.
        self._w1 = sample.w1.unflatten(1, (2, -1, 32)).flip(1).transpose(1, 2).flatten(1, 3)

    def _run(self, tiles: Tiles, args: MoEArguments) -> Tensor:
        p, (rows, (up_width, swizzle), (down_width, cluster)) = self._problem, tiles
        return self._layer._moe_core_impl(
            args.x,
            args.topk_ids,
            args.topk_weights,
            self._w1,
            args.w2,
            num_experts=p.experts,
            num_local_experts=p.experts,
            top_k=p.topk,
            tile_size=rows,
            gemm1_tile_shape_mn=(rows, up_width),
            gemm1_swizzle_size=swizzle,
            gemm2_tile_shape_mn=(rows, down_width),
            gemm2_cluster_shape_mn=(1, cluster),
        )

    def fastest(self, timer: Timer, draws: Sequence[MoEArguments]) -> Callable[[MoEArguments], Tensor]:
        """For these draws only. The first GEMM's tiles are chosen, and then the second's."""
        tuner, finalists = self._tuner, []
        self._sorted = {
            (args.topk_ids.data_ptr(), rows): sorted_pairs(args.topk_ids, self._problem.experts, rows)
            for args, rows in product(draws, tuner.TILE_SIZES)
        }

        def best(candidates: Sequence[Tiles]) -> Tiles:
            recordings = {}
            for tiles in candidates:
                try:
                    self._run(tiles, draws[0])
                except (ValueError, TypeError):  # it refuses these tiles for this shape
                    continue
                recordings[tiles] = timer.record([partial(self._run, tiles, args) for args in draws[:8]])
            return list(recordings)[timer.head_to_head(list(recordings.values()), 3).mean(0).argmin()]

        for rows in tuner.TILE_SIZES:
            up = best([(rows, each, (128, 1)) for each in product(tuner.GEMM1_TILE_NS, (1, 8))])[1]
            finalists.append(best([(rows, up, each) for each in product(tuner.GEMM2_TILE_NS, (1, 2))]))
        return partial(self._run, best(finalists))
