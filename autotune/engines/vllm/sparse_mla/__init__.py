"""Our sparse MLA in vLLM."""

from collections.abc import Sequence
from dataclasses import replace

from autotune.attention.layers import SparseLayer
from autotune.attention.operation import SPARSE_MLA, Attention
from autotune.engines.integration import Hook, Integration
from autotune.engines.interfaces import Need
from autotune.engines.vllm.attention.pages import paged
from autotune.engines.vllm.mla import DECODE_STEP
from autotune.engines.vllm.needs import REGISTRIES
from autotune.models.files import size
from autotune.planning.server import Server
from autotune.problem import Problem, cdiv

_TOPK_UNIT = 128
_SPARSE = "vllm.model_executor.layers.attention.sparse_mla_attention"
_NEEDS = (
    *REGISTRIES,
    DECODE_STEP,
    Need(
        f"{_SPARSE}:SparseMLACommonImpl._convert_logical_to_physical_topk",
        "logical_topk_indices attn_metadata block_stride_rows return_valid_counts",
    ),
    Need(f"{_SPARSE}:SparseMLACommonMetadata", members="block_table req_id_per_token block_size num_decode_tokens"),
    Need("vllm.v1.attention.backends.mla.sparse_utils:triton_convert_req_index_to_global_index"),
)


def _asks_for(operation: Attention, layer: SparseLayer, server: Server) -> Sequence[Problem]:
    if layer.topk and (pool := size(server.model.text, ["index_kpool"])):  # The indexer adds the last pool's keys.
        layer = replace(layer, topk=_TOPK_UNIT * cdiv(layer.topk + pool - 1, _TOPK_UNIT))
    return operation.problems(paged(layer, server), server.split)


INTEGRATION = Integration(
    operations=[SPARSE_MLA],
    asks_for=_asks_for,
    hooks=[Hook("its own sparse MLA", f"{__name__}.hook", _NEEDS)],
    baseline=f"{__name__}.baseline",
)
