"""Enters each linear layer of a loaded model whose weights our kernels can read as they lie."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from autotune.engines.fallback import falling_back
from autotune.engines.layers.projection import MOST, winning_projections
from autotune.engines.plugin import Plugin
from autotune.engines.vllm.graphs import rewriting
from autotune.engines.vllm.loaded import after_loading
from autotune.engines.vllm.obstacles import require_plain_steps
from autotune.engines.vllm.projection.absorbed import Absorbed
from autotune.engines.vllm.projection.layers import Offering, projection_of
from autotune.engines.vllm.projection.rewrite import rewrite


class _Router:
    """vLLM computes the logits inside its MoE op. Offered in the graph, they can be fused with the norm before them."""

    def __init__(self, runner: Any, gate: Offering) -> None:
        self._runner, self._gate = runner, gate
        self._their_entry, self._their_impl = runner._forward_entry, runner._forward_impl
        self._experts, self._hidden = runner.gate.weight.shape

    def forward_entry(self, hidden_states: Tensor, router_logits: Tensor, *others: Any) -> Any:
        """Without us, `router_logits` only stands in for them, and is the rows themselves."""
        if torch.compiler.is_compiling() and hidden_states.shape[1] == router_logits.shape[1] == self._hidden:
            router_logits = self._gate.traced(router_logits, hidden_states, self._runner.gate.bias)
        return self._their_entry(hidden_states, router_logits, *others)

    def forward_impl(self, hidden_states: Tensor, router_logits: Tensor, *others: Any, **named: Any) -> Any:
        modules = self._runner._modules
        gate = modules["gate"]
        modules["gate"] = None if router_logits.shape[1] == self._experts else gate
        try:
            return self._their_impl(hidden_states, router_logits, *others, **named)
        finally:
            modules["gate"] = gate


def _offer_logits(runner: Any, gate: Offering) -> None:
    experts, hidden = runner.gate.weight.shape
    dtype = getattr(runner.gate, "out_dtype", None) or runner.gate.weight.dtype
    is_plain = dtype == (torch.float32 if gate.call(None, None).float32_out else runner.gate.weight.dtype)
    if is_plain and experts != hidden and not runner._fse_fuse_gate and not runner.gate.skip_bias_add:
        gate.make_offers()
        router = _Router(runner, gate)
        runner._forward_entry, runner._forward_impl = router.forward_entry, router.forward_impl


def _compile_with(plugin: Plugin, config: Any, runners: list[Any], found: dict[Any, Any]) -> None:
    """The range of few tokens ends where the first of the traced projections stops winning."""
    inside_ops = {module for runner in runners for module in runner.modules()}
    traced = [each for layer, each in found.items() if layer not in inside_ops]
    last = min((reach for each in traced if (reach := each.steps.choice.reach(MOST)) > 1), default=0)
    if not last:
        return
    rewriting.add_rewrite(plugin, config, "linear", rewrite)
    rewriting.add_range(config, last)
    for projection in traced:
        projection.make_offers()
        projection.steps.choice.announce(last, projection.steps.choice.takes(1, last))
    for runner in runners:
        if type(runner) is MoERunner and runner.gate in found:
            _offer_logits(runner, gate := found[runner.gate])
            # The graph may take all of its sizes, and then no plain call announces it.
            gate.steps.choice.announce(min(MOST, config.scheduler_config.max_num_batched_tokens))


def _on_one_stream(
    layer: Any, both: list[Any], theirs: Callable[..., Any], rows: Tensor, *others: Any, **named: Any
) -> Any:
    """Qwen3.5 makes its small projection on a second stream. Two of ours overlap on one, and keep the chain whole."""
    stream = layer._ba_stream
    if all(each.steps.takes(len(rows)) for each in both):
        layer._ba_stream = None
    try:
        return theirs(rows, *others, **named)
    finally:
        layer._ba_stream = stream


def _enter(plugin: Plugin, config: Any, model: Any) -> None:
    require_plain_steps(config, plugin, "linear")
    found = winning_projections(plugin, model, config.model_config.dtype, projection_of)
    if rewriting.is_compiled(config, model):
        _compile_with(plugin, config, [each for each in model.modules() if isinstance(each, MoERunner)], found)
    for projection in found.values():
        projection.enter()
    for layer in model.modules():
        if getattr(layer, "_ba_stream", None) is not None and {layer.in_proj_qkvz, layer.in_proj_ba} <= found.keys():
            both = [found[layer.in_proj_qkvz], found[layer.in_proj_ba]]
            layer.forward_cuda = partial(_on_one_stream, layer, both, layer.forward_cuda)
        if type(layer) is MLAAttention:
            with falling_back("MLA's absorbed products", "vLLM"):
                absorbed = Absorbed(plugin, layer)
                for steps in absorbed.steps.values():
                    steps.choice.announce(MOST)
                if any(steps.choice.ever_wins(MOST) for steps in absorbed.steps.values()):
                    layer.forward_impl = absorbed.forward_impl


def install(plugin: Plugin) -> None:
    after_loading("Each projection", partial(_enter, plugin))
