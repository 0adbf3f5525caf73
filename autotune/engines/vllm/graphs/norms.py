"""Finds vLLM's RMS norms in a graph, with the steps before them that our kernel can take too."""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from autotune.engines.vllm.graphs.nodes import aten, consumers, is_call, is_in_memory, item_of, unshaped, value_of
from autotune.norm.kernel import NormCall
from autotune.runtime.checks import HALVES

NORMS = (torch.ops.vllm_ir.rms_norm, torch.ops.vllm_ir.fused_add_rms_norm)


class FoundNorm(NamedTuple):
    """A norm in a graph: the arguments that our kernel would get, and the nodes that it would replace."""

    x: Any
    weight: Any
    residual: Any
    addend: Any
    eps: float
    offset: float
    scale: float
    normed: Any
    summed: Any

    @property
    def call(self) -> NormCall:
        return NormCall(self.x, self.weight, self.residual, self.addend, None, self.eps, self.offset, self.scale)

    @property
    def results(self) -> tuple[Any, Any]:
        return self.normed, self.summed


def _weight_and_offset(weight: Any) -> tuple[Any, float]:
    """Gemma's norm widens its weight, and adds 1 to it."""
    weight, offset = unshaped(weight), 0.0
    if is_call(weight, aten.add) and isinstance(weight.args[1], int | float) and not weight.kwargs:
        weight, offset = weight.args[0], float(weight.args[1])
    if is_call(weight, torch.ops.prims.convert_element_type) and weight.args[1] == torch.float32:
        weight = weight.args[0]
    return unshaped(weight), offset


def _terms(x: Any) -> tuple[Any, Any, float]:
    """An MoE layer's result may be that of its shared expert, plus a multiple of that of the routed ones."""
    total = unshaped(x)
    if not (is_call(total, aten.add) and not total.kwargs and len(list(consumers(total))) == 1):
        return x, None, 1.0
    addend, routed = total.args
    scale = 1.0
    if is_call(routed, aten.mul) and isinstance(routed.args[1], int | float):
        routed, scale = routed.args[0], float(routed.args[1])
    like = value_of(x)
    for term in value_of((addend, routed)):
        if not isinstance(term, torch.Tensor) or term.dtype != like.dtype or str(term.shape) != str(like.shape):
            return x, None, 1.0
    return routed, addend, scale


def norm_at(node: fx.Node) -> FoundNorm | None:
    """Returns None if this is no norm, or one that our kernel lacks, or one that Inductor fuses with its input."""
    if not is_call(node, *NORMS) or node.kwargs:
        return None
    has_residual = is_call(node, NORMS[1])
    x, residual, weight, eps, *variance_size = node.args if has_residual else (node.args[0], None, *node.args[1:])
    if weight is None or any(variance_size) or value_of(x).dtype not in HALVES:
        return None
    if residual is not None and value_of(residual).dtype != value_of(x).dtype:
        return None
    weight, offset = _weight_and_offset(weight)
    x, addend, scale = _terms(x)
    if not all(is_in_memory(each) for each in (x, addend, weight) if each is not None):
        return None
    results = (item_of(node, 0), item_of(node, 1)) if has_residual else (node, None)
    return FoundNorm(x, weight, residual, addend, eps, offset, scale, *results)  # type: ignore[arg-type]


def norm_before(x: Any) -> FoundNorm | None:
    """Returns the norm whose result these rows are."""
    source = unshaped(x)
    found = norm_at(source) or (norm_at(source.args[0]) if is_call(source, operator.getitem) else None)
    is_its_result = found is not None and found.normed is source and value_of(source).ndim == 2
    return found if is_its_result and value_of(source).shape[1] == value_of(x).shape[1] else None
