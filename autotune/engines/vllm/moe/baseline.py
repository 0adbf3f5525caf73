"""vLLM's MoE layer with its router, on any of its back ends. Some route by themselves, so all are timed so."""

import os
from dataclasses import dataclass, replace
from typing import Any, get_args
from unittest.mock import patch

import torch
from torch import Tensor
from vllm.config.kernel import InTreeMoEBackend
from vllm.model_executor.layers.fused_moe import layer as factory
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat
from vllm.model_executor.layers.quantization import get_quantization_config

from autotune.engines.baseline import Candidates, LoadedStep
from autotune.engines.baseline_moe import BaselineMoE, load_experts
from autotune.engines.vllm import lone_layer
from autotune.engines.vllm.checkpoints import compressed, fp8_checkpoint
from autotune.engines.vllm.moe.experts import shared_layout
from autotune.engines.vllm.moe.problem import activation_fields, backend_of
from autotune.engines.vllm.moe.rounding import ACTIVATION_VARIABLE
from autotune.errors import AutotuneError, sentence
from autotune.moe.activations import Activation
from autotune.moe.arguments import MoEArguments
from autotune.moe.problem import MoEProblem
from autotune.problem import cdiv
from autotune.target import Site

_NEVER_CHOSEN = -1e4  # a router's score
_REASONS = {  # how vLLM's begin, and ours for them
    "kernel does not support current device cuda": "it is for another GPU, or its library is missing",
    "kernel does not support parallel config": "it is for another split over GPUs",
}


def is_gpt_oss(p: MoEProblem) -> bool:
    return p.dtype == "mxfp4" and p.bias and p.activation_function == Activation("swigluoai")


def _packed_checkpoint(p: MoEProblem) -> Any:
    if p.dtype == "mxfp4":
        return get_quantization_config("gpt_oss_mxfp4" if is_gpt_oss(p) else "mxfp4")()
    if p.dtype == "nvfp4":
        return get_quantization_config("modelopt_fp4")("NVFP4", True)
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": p.group_size}
    return compressed("pack-quantized", {"weights": {**weights, "symmetric": not p.zero_points}})


def _checkpoint(p: MoEProblem, flag: str) -> Any:
    """How a checkpoint would describe these weights. vLLM offers its CUTLASS kernel only to compressed-tensors."""
    if not p.format.quantises_rows:
        return _packed_checkpoint(p) if p.format.is_packed else None
    return fp8_checkpoint(p.block_shape, p.scales, p.static_scales, p.static_scales and flag == "cutlass")


def _parallel(p: MoEProblem) -> Any:
    """Returns the parallel config of a GPU which holds as many experts as the problem does.

    The first GPUs hold any that are left over.
    """
    gpus = cdiv(p.routed_experts, p.experts)
    gpus -= cdiv(p.routed_experts, gpus) != p.experts
    rank = 0 if gpus * p.experts >= p.routed_experts else gpus - 1
    return replace(FusedMoEParallelConfig.make_no_parallel(), ep_size=gpus, ep_rank=rank, use_ep=gpus > 1)


def build(p: MoEProblem, config: Any, flag: str) -> Any:
    config.kernel_config.moe_backend, fields = flag, activation_fields(p)
    with (
        lone_layer.building(config),
        patch.object(factory, "make_parallel_config", lambda **sizes: _parallel(p)),
        patch.dict(os.environ, {ACTIVATION_VARIABLE: p.activation_dtype or ""}),
    ):
        return factory.FusedMoEFactory(
            num_experts=p.routed_experts,
            top_k=p.topk,
            hidden_size=p.hidden,
            intermediate_size=p.intermediate,
            quant_config=_checkpoint(p, flag),
            prefix="model.layers.0.mlp.experts",
            has_bias=p.bias,
            router_logits_dtype=torch.float32,
            ckpt_names=("gate_proj", "down_proj", None if p.ungated else "up_proj"),
            **{**fields, "activation": "swigluoai" if is_gpt_oss(p) else fields["activation"].value},
        )


def _reason(error: Exception) -> str:
    why = sentence(error).rpartition(" since ")[2]
    return next((ours for theirs, ours in _REASONS.items() if why.startswith(theirs)), why)


def _flags(p: MoEProblem, config: Any) -> tuple[dict[str, str], dict[str, str]]:
    """Each back end that takes the layer with its value of --moe-backend, the default first; and why others do not."""
    taking, refused = dict[str, str](), {}
    for flag in get_args(InTreeMoEBackend):
        try:
            layer = build(p, config, flag).routed_experts
        except Exception as error:
            if flag == "auto" or isinstance(error, torch.OutOfMemoryError):
                raise
            if "Expected one of" not in str(error):  # else it is a back end for other formats
                refused[flag.upper()] = _reason(error)
        else:
            for weight in layer.parameters():  # a layer refers to itself, so they would stay beside those of the next
                weight.data = weight.new_empty(0)
            name, experts = backend_of(layer.quant_method), getattr(layer.quant_method, "experts_cls", None)
            if experts is not None and experts.activation_format() == FusedMoEActivationFormat.BatchedExperts:
                refused[name] = "it takes its tokens only from an all-to-all between GPUs"
            elif taking.get(name, "auto") == "auto" or flag.upper() == name:
                taking[name] = flag
    config.compilation_config.static_forward_context.clear()
    torch.cuda.empty_cache()
    return taking, refused


def candidates(p: MoEProblem) -> Candidates:
    config = lone_layer.start(p.format.input_dtype(p))
    taking, refused = _flags(p, config)
    flags = {name: f"--moe-backend {flag}" for name, flag in taking.items()}
    same_layout = [name for name in flags if shared_layout(p, name)]
    return Candidates(next(iter(flags)), flags, refused, same_layout, lone_layer.largest_graphed(config))


def with_one_global_scale(args: MoEArguments) -> MoEArguments:
    """vLLM takes gate's for up's too."""
    if (overall := getattr(args.w1_scale, "overall", None)) is None:
        return args
    return args._replace(w1_scale=args.w1_scale._replace(overall=overall[:, :1].expand_as(overall)))


@dataclass(frozen=True)
class Layer(BaselineMoE):
    def _built(self, args: MoEArguments) -> tuple[Any, Tensor]:
        """Returns the layer with our weights in it, and its id for each of our experts."""
        p, config = self.problem, lone_layer.start(args.x.dtype, tokens=len(args.x))
        runner = build(p, config, value := self.flag.rpartition(" ")[2] or "auto")
        layer = runner.routed_experts
        # The candidates were listed in another process. One back end's time must not be stored under another's name.
        if not self.is_ours and (built := backend_of(layer.quant_method)) != self.name:
            raise AutotuneError(f"--moe-backend {value} now gives {built}")
        load_experts(layer, args, p, is_gpt_oss(p))
        layer._ensure_moe_quant_config_init()
        ids = torch.arange(p.routed_experts, device=args.x.device)
        if args.expert_map is not None:
            ids[args.expert_map.argsort(stable=True)] = layer._expert_map.argsort(stable=True)
        return runner, ids

    def load(self, args: MoEArguments, site: Site) -> LoadedStep:
        args = with_one_global_scale(args)
        if is_first := self not in site.kept:
            site.kept[self] = self._built(args)
        runner, ids = site.kept[self]
        # Scores from which the router chooses our experts, with our weights.
        scores = args.topk_weights.new_full((len(args.x), len(ids)), _NEVER_CHOSEN)
        scores.scatter_(1, ids[args.topk_ids.long()], args.topk_weights.log())
        hidden = self.problem.hidden
        x = torch.nn.functional.pad(args.x, (0, extra)) if (extra := runner.moe_config.hidden_dim - hidden) else args.x
        step = LoadedStep(args, lambda: runner._apply_quant_method(x, scores, None)[1][:, :hidden])
        if is_first and self.name.startswith("FLASHINFER"):  # The first step is the largest.
            lone_layer.autotune_flashinfer(step.run, len(x))
        return step
