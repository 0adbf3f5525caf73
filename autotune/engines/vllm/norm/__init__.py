"""Our RMS norm in vLLM."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from autotune.engines.integration import Hook, Integration
from autotune.engines.interfaces import Need
from autotune.engines.vllm.graphs import QWEN3_5, compiles
from autotune.engines.vllm.needs import GRAPHS, LOADED
from autotune.models.quantisation import linear_block
from autotune.norm.operation import NORM
from autotune.norm.problem import FP8_GROUP
from autotune.operation import Layers
from autotune.planning.server import Server
from autotune.problem import Problem

_NEEDS = (*GRAPHS, Need("vllm.model_executor.layers.layernorm:RMSNormGated.forward_native", "x z"))
GATED_NORM = Need(
    "vllm.models.qwen3_5.common.fused_gdn_gated_norm:fused_gdn_gated_rms_norm",
    "x z weight out eps num_v_heads head_v_dim norm_before_gate activation scale",
)


def _asks_for(operation: Any, layers: Layers, server: Server) -> Sequence[Problem]:
    """Only in a compiled model do we quantise the rows for a projection in block fp8."""
    model, problems = server.model, operation.problems(layers, server.split)
    if not compiles(model):
        return [each for each in problems if not each.gated or model.is_of(*QWEN3_5)]
    is_block_fp8 = linear_block(model, "self_attn.o_proj") == (FP8_GROUP, FP8_GROUP)
    can_quantise = is_block_fp8 and server.device.arch.name == "sm_90" and server.split.tp == 1
    rows = (each for each in problems if not each.heads and each.dtype == "bf16" and each.width % FP8_GROUP == 0)
    return [*problems, *(replace(each, fp8=True) for each in rows if can_quantise)]


INTEGRATION = Integration(
    operations=[NORM],
    asks_for=_asks_for,
    hooks=[
        Hook("its own norms in compiled models", f"{__name__}.hook", _NEEDS),
        Hook("its own norms in other models", f"{__name__}.uncompiled", [LOADED]),
        Hook("its own gated norm in Qwen3.5", f"{__name__}.gated", [LOADED]),
        Hook("its own quantisation after a norm", f"{__name__}.quantising", GRAPHS),
    ],
    baseline=f"{__name__}.baseline",
)
