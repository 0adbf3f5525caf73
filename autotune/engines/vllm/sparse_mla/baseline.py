"""vLLM's sparse MLA on any of its back ends. Each, and ours too, begins from what the indexer wrote."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from autotune.attention.inputs import CAPACITY
from autotune.attention.kernels.launch import AttentionArguments
from autotune.attention.problem import SparseMLAProblem
from autotune.attention.sparse import MOST_DECODES
from autotune.engines.baseline import BaselineLayer, LoadedStep
from autotune.engines.vllm import lone_layer
from autotune.engines.vllm.attention.baseline import build, candidates, start, step_metadata
from autotune.problem import cdiv
from autotune.store.comparisons import OURS
from autotune.target import Site

__all__ = ["Layer", "candidates"]


def _as_requests(args: AttentionArguments, page_size: int) -> tuple[AttentionArguments, Tensor]:
    """Returns the batch with a block table of the pages that each request chose from, and the indices as places in
    that.
    """
    assert args.block_table is not None
    tokens, indices = len(args.q), args.block_table.view(len(args.q) if len(args.q) <= MOST_DECODES else 1, -1)
    table, places = indices.new_zeros((len(indices), cdiv(CAPACITY, page_size))), torch.full_like(indices, -1)
    lengths = indices.new_empty(len(indices))
    for request, own in enumerate(indices):
        pages, column = (own[own >= 0] // page_size).unique(return_inverse=True)
        table[request, : len(pages)] = pages
        places[request, own >= 0] = (column * page_size + own[own >= 0] % page_size).int()
        lengths[request] = max(len(pages) * page_size, tokens // len(indices))
    args = args._replace(block_table=table, seq_lens=lengths)
    if len(indices) < tokens:
        args = args._replace(cu_seqlens_q=table.new_tensor([0, tokens]), cu_seqlens_k=table.new_tensor([0, lengths[0]]))
    return args, places.view(tokens, -1)


@dataclass(frozen=True)
class Layer(BaselineLayer):
    problem: SparseMLAProblem

    def _loaded(self, args: AttentionArguments) -> tuple[Any, Any]:
        """Returns the first batch is the largest."""
        config = start(self.problem, tokens=len(args.q))
        config.cache_config.num_gpu_blocks = len(args.k)
        config.attention_config.backend = None if self.name == OURS else AttentionBackendEnum[self.name]
        shape = config.scheduler_config.max_num_batched_tokens, self.problem.topk
        with lone_layer.building(config):
            chosen = torch.empty(shape, dtype=torch.int32)
            return config, build(self.problem, config, args.scale, use_sparse=True, topk_indices_buffer=chosen)

    def load(self, args: AttentionArguments, site: Site) -> LoadedStep:
        if self not in site.kept:
            site.kept[self] = self._loaded(args)
        config, layer = site.kept[self]
        requests, places = _as_requests(args, self.problem.page_size)
        metadata, q, cache = step_metadata(config, layer, requests), args.q[:, 0], args.k[:, :, 0]
        given = q[..., : self.problem.latent].contiguous(), q[..., self.problem.latent :]

        def run() -> Tensor:
            layer.impl.topk_indices_buffer = places
            return layer.impl.forward_mqa(given, cache, metadata, layer)[0].unsqueeze(1)

        return LoadedStep(args, run)
