"""Our projections in vLLM."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from autotune.engines.integration import Hook, Integration
from autotune.engines.interfaces import Need
from autotune.engines.vllm.needs import GRAPHS
from autotune.models.quantisation import linear_block
from autotune.operation import Layers
from autotune.planning.server import Server
from autotune.problem import Problem
from autotune.projection.operation import LINEAR

_LAYERS = "vllm.model_executor.layers"
_NEEDS = (
    *GRAPHS,
    Need(f"{_LAYERS}.linear:UnquantizedLinearMethod.apply", "layer x bias"),
    Need(f"{_LAYERS}.utils:cuda_unquantized_gemm", "layer x weight bias"),
    Need(f"{_LAYERS}.fused_moe.router.gate_linear:GateLinear.forward", "x"),
    Need(
        f"{_LAYERS}.fused_moe.runner.moe_runner:MoERunner._forward_impl",
        "hidden_states router_logits shared_experts_input input_ids",
    ),
    Need(f"{_LAYERS}.attention.mla_attention:MLAAttention", members="forward_impl"),
)


def _asks_for(operation: Any, layers: Layers, server: Server) -> Sequence[Problem]:
    """From fp8 weights, vLLM makes MLA's two absorbed matrices the other way round."""
    is_turned = linear_block(server.model, "self_attn.kv_b_proj") is not None
    return [
        replace(each, transposed=not each.transposed) if each.heads and is_turned else each
        for each in operation.problems(layers, server.split)
    ]


INTEGRATION = Integration(
    operations=[LINEAR],
    asks_for=_asks_for,
    hooks=[Hook("its own projections", f"{__name__}.hook", _NEEDS)],
    baseline=f"{__name__}.baseline",
)
