"""SGLang's own MoE layer on any of its runners, built as a server of one GPU builds it, for `autotune compare`."""

from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import MoeRunnerBackend, initialize_moe_config
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.w8a8_fp8 import W8A8Fp8Config
from sglang.srt.plugins.hook_registry import HookRegistry

from autotune.engines.baseline import Candidates, LoadedStep
from autotune.engines.baseline_moe import BaselineMoE, load_experts
from autotune.engines.sglang import lone_layer, settled
from autotune.engines.sglang.moe.activations import activation_fields
from autotune.engines.sglang.moe.hook import SAME_LAYOUT
from autotune.errors import AutotuneError, sentence
from autotune.moe.arguments import MoEArguments
from autotune.moe.problem import MoEProblem
from autotune.store.comparisons import OURS
from autotune.target import Site

_ROUTED_SCALE = 2.0  # some models scale the layer's result. That is free for SGLang and not for us, so it is timed.


def _checkpoint(p: MoEProblem) -> Any:
    if not p.format.quantises_rows:
        return None
    if p.scales == "channel":
        return W8A8Fp8Config(True)
    block = list(p.block_shape) if p.block_shape else None
    return Fp8Config(True, "static" if p.static_scales else "dynamic", weight_block_size=block)


def _build(p: MoEProblem, flag: str) -> Any:
    lone_layer.start(moe_runner_backend=flag)
    initialize_moe_config()
    fields = activation_fields(p)
    with lone_layer.building(p.format.input_dtype(p)):
        layer = FusedMoE(
            num_experts=p.experts,
            hidden_size=p.hidden,
            intermediate_size=p.intermediate,
            layer_id=0,
            top_k=p.topk,
            quant_config=_checkpoint(p),
            prefix="model.layers.0.mlp.experts",
            routed_scaling_factor=_ROUTED_SCALE,
            with_bias=p.bias,
            is_gated=not p.ungated,
            gemm1_clamp_limit=fields.pop("gemm1_limit", None),
            **fields,
        )
    layer.moe_runner_config.num_experts = p.routed_experts  # it then expects ids of -1, for experts held elsewhere
    return layer


def _runner_of(layer: Any) -> str | None:
    """An fp8 layer takes any name. Of those for which it has no runner, only CUTLASS has a kernel."""
    named = layer.runner_backend
    return named.value if named is not None and (layer.runner is not None or named.is_cutlass()) else None


def candidates(p: MoEProblem) -> Candidates:
    if (default := settled.moe_runner() or _runner_of(_build(p, "auto"))) is None:
        raise AutotuneError("its default has no runner for this format, so there is nothing to compare with")
    names, refused = [default], {}
    for each in MoeRunnerBackend:
        try:
            # If it builds another runner than the one named, it has no such runner for this format.
            if not each.is_auto() and _runner_of(_build(p, each.value)) == each.value:
                names.append(each.value)
        except Exception as error:
            refused[each.name] = sentence(error)
    torch.cuda.empty_cache()
    flags = {name.upper(): f"--moe-runner-backend {name}" for name in names}
    return Candidates(default.upper(), flags, refused, SAME_LAYOUT, lone_layer.LARGEST_GRAPHED)


@dataclass(frozen=True)
class Layer(BaselineMoE):
    def load(self, args: MoEArguments, site: Site) -> LoadedStep:
        if self not in site.kept:
            HookRegistry.apply_hooks()  # A server does so once all plugins have given theirs.
            site.kept[self] = _build(self.problem, "triton" if self.name == OURS else self.name.lower())
            load_experts(site.kept[self], args, self.problem)
        layer = site.kept[self]
        ids = args.topk_ids if args.expert_map is None else args.expert_map[args.topk_ids]  # as its dispatcher does
        routing = StandardTopKOutput(args.topk_weights / _ROUTED_SCALE, ids, None)
        # In place, as a server runs it, but on a copy: the rows are used again.
        return LoadedStep(
            args, lambda: layer.run_moe_core(StandardDispatchOutput(args.x.clone(), None, routing)).hidden_states
        )
