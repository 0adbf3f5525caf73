"""Puts our norm in the place of each of vLLM's that would be a launch of its own."""

import json
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.layernorm import RMSNormGated

from autotune.engines.plugin import Plugin
from autotune.engines.vllm.graphs import INDUCTOR, nodes, rewriting
from autotune.engines.vllm.graphs.norms import norm_at
from autotune.engines.vllm.graphs.offers import offer, offers_in
from autotune.engines.vllm.graphs.running import Kernel, define_kernel, form_of
from autotune.engines.vllm.loaded import after_loading
from autotune.engines.vllm.obstacles import require_plain_steps
from autotune.norm import op
from autotune.norm.kernel import NormCall, results_of
from autotune.norm.target import reference

KERNEL = Kernel(op.rms_norm, op.run, op.problem_of, results_of, reference)
NORM = define_kernel("vllm_norm", NormCall, KERNEL)


def _add(piece: rewriting.Piece, near: Any, call: NormCall, normed: Any) -> list[Any]:
    """Returns the nodes of our results, or none if vLLM keeps this norm."""
    if normed is None or not all(map(nodes.is_opaque, nodes.consumers(normed))):  # Inductor fuses it with its reader.
        return []
    values = NormCall(*nodes.value_of(tuple(call)))
    if not piece.is_ours(op.problem_of(values), INDUCTOR):
        return []
    return nodes.add_results(near, NORM, *call, piece.first, piece.last, form_of(values))


def _rewrite(piece: rewriting.Piece) -> None:
    for each in offers_in(piece.graph, "norm"):
        x, weight, gate = each.tensors
        call = NormCall(x, weight, gate=gate, **each.settings)
        is_alone = nodes.is_in_memory(x) and nodes.is_in_memory(gate)
        each.settle(_add(piece, each.node, call, nodes.item_of(each.node, 0) if is_alone else None) or each.theirs)
    for node in list(piece.graph.nodes):
        if (found := norm_at(node)) and nodes.value_of(found.x).ndim == 2:
            for old, new in zip(found.results, _add(piece, node, found.call, found.normed), strict=False):
                nodes.replace(old, new)


class _Gated:
    """A gated norm is no op of its own in the graph, so its layer offers ours."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._theirs = layer, layer._forward_method
        activation = "sigmoid" if layer.activation == "sigmoid" else "silu"
        self._settings = json.dumps({"eps": layer.eps, "gate_activation": activation})

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        result = self._theirs(x, z)
        if z is None or x.ndim != 3 or not torch.compiler.is_compiling():
            return result
        return offer([result], "norm", [x, self._layer.weight, z], self._settings)[0]


def _enter(plugin: Plugin, config: Any, model: Any) -> None:
    if not rewriting.is_compiled(config, model):
        return
    require_plain_steps(config, plugin, "norm")
    rewriting.add_rewrite(plugin, config, "norm", _rewrite)
    for layer in model.modules():
        if type(layer) is RMSNormGated and layer.group_size is None and layer.norm_before_gate and not layer.enabled():
            layer._forward_method = _Gated(layer).forward


def install(plugin: Plugin) -> None:
    after_loading("Each norm", partial(_enter, plugin))
