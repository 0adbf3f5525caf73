"""Finds RoPE before each cache write of a graph, and puts our one launch in the place of both."""

import math
import operator
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch

from autotune.engines.vllm.graphs import INDUCTOR, nodes
from autotune.engines.vllm.graphs.norms import FoundNorm, norm_at
from autotune.engines.vllm.graphs.offers import Offer
from autotune.engines.vllm.graphs.rewriting import Piece
from autotune.engines.vllm.graphs.running import form_of
from autotune.engines.vllm.rotary.op import ROTATE
from autotune.rotary.problem import RopeProblem
from autotune.runtime.checks import HALVES

WRITES = ("unified_kv_cache_update", "unified_mla_kv_cache_update")


class _Rotation(NamedTuple):
    node: Any  # whose results are the queries and the keys
    positions: Any
    q: Any
    k: Any
    cos_sin: Any
    is_neox: bool


def _rotation_of(keys: Any) -> _Rotation | None:
    item = nodes.unshaped(keys)
    if not (nodes.is_call(item, operator.getitem) and item.args[1] == 1):
        return None
    node = item.args[0]
    if nodes.is_call(node, torch.ops.vllm_ir.rotary_embedding) and not node.kwargs:
        positions, q, k, head_size, cos_sin, is_neox = node.args
        is_by_head = head_size == nodes.value_of(keys).shape[-1]
        return _Rotation(node, positions, q, k, cos_sin, is_neox) if is_by_head else None
    if nodes.is_call(node, torch.ops.autotune.offer) and node.args[1] == "rope":
        return _Rotation(node, *Offer(node).tensors, Offer(node).settings["is_neox"])  # type: ignore[call-arg]
    return None


def _norm_over_heads(rows: Any, width: int) -> FoundNorm | None:
    found = norm_at(nodes.unshaped(rows))
    is_plain = found is not None and found.residual is None and found.addend is None
    return found if is_plain and nodes.value_of(nodes.unshaped(rows)).shape[-1] == width else None


def _whole_queries(rotation: _Rotation) -> tuple[Any, Any] | None:
    """MLA rotates the end of each head, and copies that back. Returns the nodes of the heads before and after this."""
    part, rotated = nodes.unshaped(rotation.q), nodes.item_of(rotation.node, 0)
    if rotated is None or not nodes.is_call(part, nodes.aten.slice) or len(part.args) != 4:
        return None
    readers = list(nodes.consumers(rotated))
    if len(readers) != 1 or not nodes.is_call(readers[0], nodes.aten.copy) or len(readers[0].users) != 1:
        return None
    before, (after,) = part.args[0], readers[0].users
    if not nodes.is_call(after, nodes.aten.slice_scatter) or after.args[2:] != part.args[1:]:
        return None
    shape = nodes.value_of(before).shape
    is_same = nodes.unshaped(after.args[0]) is nodes.unshaped(before) and nodes.value_of(after).shape[1:] == shape[1:]
    return (before, after) if is_same and len(shape) == 3 and part.args[1] == 2 and part.args[3] >= shape[2] else None


def _problem(rows: Sequence[Any], kv_dtype: str | None) -> RopeProblem:
    q, k, v = nodes.value_of(rows)
    heads = math.prod(q.shape[1:]) // k.shape[-1]
    return RopeProblem(heads, k.shape[1], k.shape[-1], v.shape[-1], HALVES[k.dtype], kv_dtype)


def _fuse(
    piece: Piece, write: Any, keys: Any, values: Any, problems: Container[RopeProblem], kv_dtype: str | None
) -> None:
    rotation = _rotation_of(keys)
    if rotation is None or nodes.value_of(rotation.positions).ndim != 1:
        return
    p = _problem((rotation.q, keys, values), kv_dtype)
    shapes = (p.heads, p.head_dim), (p.kv_heads, p.head_dim), (p.kv_heads, p.value_dim or p.head_dim)
    given: Sequence[Any] = rotation.q, rotation.k, values
    norms = [_norm_over_heads(rows, width) for rows, (_, width) in zip(given, shapes, strict=True)]
    sources = [norm.x if norm else rows for norm, rows in zip(norms, given, strict=True)]
    settings = {(norm.eps, norm.offset) for norm in norms if norm} or {(0.0, 0.0)}
    if len(settings) > 1 or not all(map(nodes.is_in_memory, sources)) or p not in problems:
        return
    if not piece.is_ours(p, INDUCTOR):
        return
    cos_sin = rotation.cos_sin
    if nodes.is_call(cos_sin, torch.ops.prims.convert_element_type):  # vLLM would round the whole table at each step.
        cos_sin = cos_sin.args[0]
    rows = [nodes.as_rows(write, each, *shape) for each, shape in zip(sources, shapes, strict=True)]
    queries = nodes.item_of(rotation.node, 0)
    if not norms[0] and (whole := _whole_queries(rotation)):
        rows[0], queries = whole
    weights = [norm and norm.weight for norm in norms]
    arguments = *rows, rotation.positions, cos_sin, *weights, *settings.pop(), not rotation.is_neox
    tail = write.args[2], piece.first, piece.last, form_of(nodes.value_of(arguments))
    written, *results = nodes.add_results(write, ROTATE, *arguments, *tail)
    replaced = queries, nodes.item_of(rotation.node, 1), norms[2] and norms[2].normed
    for old, new in zip(replaced, results, strict=False):
        nodes.replace(old, new)
    write.replace_all_uses_with(written)
    piece.graph.erase_node(write)


def rewrite(problems: Container[RopeProblem], kv_dtype: str | None, piece: Piece) -> None:
    """`problems` are those of the model's layers, whose caches we may write."""
    for node in list(piece.graph.nodes):
        if nodes.is_call(node, torch.ops.vllm.unified_kv_cache_update):
            _fuse(piece, node, node.args[0], node.args[1], problems, kv_dtype)
        elif nodes.is_call(node, torch.ops.vllm.unified_mla_kv_cache_update):
            _fuse(piece, node, node.args[1], node.args[0], problems, kv_dtype)
