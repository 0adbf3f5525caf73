"""Our MoE kernel inside one of vLLM's classes of experts. Both read the same weights, so a step can go to either."""

import sys
from collections.abc import Mapping, Sequence
from functools import cache
from math import prod
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import _quantize_input

from autotune.engines.fallback import say_once
from autotune.engines.plugin import Plugin
from autotune.engines.steps import Part, Steps
from autotune.engines.vllm.moe import joining, summing
from autotune.moe.kernels.launch import most_scratch_bytes
from autotune.moe.op import LAYOUTS, fused_moe
from autotune.moe.problem import MoEProblem
from autotune.runtime.launching import Lending
from autotune.runtime.warmup import warm_sizes

ExpertStep = tuple[Any, Mapping[str, Any]]  # vLLM's experts, and the named arguments of their `apply`


def shared_layout(problem: MoEProblem, backend: str) -> str | None:
    """Returns the `layout` in which we can read this back end's weights. Most rearrange them or their scales."""
    if backend in ("TRITON", "VLLM_CUTLASS") and not problem.format.is_packed:
        return "plain"
    if backend == "FLASHINFER_CUTEDSL" and problem.format.bits == 16:
        return "plain" if problem.ungated else None if problem.intermediate % LAYOUTS["flashinfer"] else "flashinfer"
    return None


def _flashinfer_is_tuning() -> bool:
    """At a server's start, FlashInfer tunes all its sizes within one large step, which it must therefore be given."""
    tuner = sys.modules.get("flashinfer.autotuner")
    return tuner is not None and tuner.AutoTuner.get().is_tuning_mode


def graph_scratch_bytes(part: Part, moe_config: Any) -> int:
    """Returns what our experts take of vLLM's workspace, so that they allocate nothing while a graph is captured.

    All graphs share one pool, which never shrinks, and a block of ours changes where vLLM's own blocks land in it.
    With DeepSeek-V3, 68 MB of ours made FlashAttention's buffer of 4 GB be reserved twice.
    """
    tokens = (moe_config.max_capture_size or 0) * moe_config.moe_parallel_config.dp_size
    problem = part.choice.problem
    assert isinstance(problem, MoEProblem)
    return most_scratch_bytes(problem, tokens) if part.choice.ever_wins(tokens) else 0


def gathers_rows(moe_config: Any) -> bool:
    """Tells whether the layer's rows travel between GPUs before its experts run."""
    return moe_config.dp_size > 1 or moe_config.pcp_size > 1 or moe_config.is_sequence_parallel


def router_weights(step: Mapping[str, Any]) -> Tensor:
    """If the weights go on the input, vLLM has multiplied the rows by them already."""
    return torch.ones_like(step["topk_weights"]) if step["apply_router_weight_on_input"] else step["topk_weights"]


def _in_16_bits(step: Mapping[str, Any]) -> Tensor:
    """Rows that travelled between GPUs arrive as vLLM quantised them, with a scale for each group, row or step."""
    rows, scales = step["hidden_states"], step["a1q_scale"]
    if scales is None:
        return rows
    scales = scales.reshape(-1, scales.shape[-1] if scales.ndim else 1, 1)
    widened = rows.to(step["output"].dtype)
    widened.unflatten(1, (scales.shape[1], -1)).mul_(scales)
    return widened


class ExpertSteps(Steps[None, ExpertStep]):
    title = "An MoE layer"

    def __init__(self, plugin: Plugin, part: Part, layout: str) -> None:
        super().__init__(plugin)
        self.part = part
        self._layout = layout
        self._leaves_some = part.choice.largest_of_theirs(part.largest) > 0

    def parts(self, step: ExpertStep) -> Mapping[None, Part]:
        return {None: self.part}

    def is_meant_for_us(self, experts: Any, tokens: int) -> bool:
        """vLLM sizes its workspace by this answer, so it stays the same after ours has failed."""
        if experts._uses_post_gemm2_hook(tokens):
            say_once(self.title, "vLLM", "it has a step before its sum")
            return False
        return self.part.choice.is_ours(tokens)

    def _arguments(self, step: ExpertStep) -> dict[str, Any]:
        experts, given = step
        return {
            "x": _in_16_bits(given),
            "topk_weights": router_weights(given),
            **{name: given[name] for name in ("w1", "w2", "topk_ids", "a2_scale", "expert_map")},
            **{name: getattr(experts, name) for name in ("w1_scale", "w2_scale", "a1_scale", "w1_bias", "w2_bias")},
            "block_shape": experts.block_shape,
            "layout": self._layout,
            "activation": self.part.choice.problem.activation_function,  # type: ignore[attr-defined]
        }

    def warm_up(self, key: None, step: ExpertStep, sizes: Sequence[int]) -> None:
        warm_sizes(fused_moe, sizes, self._arguments(step))
        if terms := summing.terms(step[1]["output"]):
            warm_sizes(fused_moe, sizes, {**self._arguments(step), **terms})

    def run(self, step: ExpertStep) -> Any:
        experts, given = step
        if not self.is_meant_for_us(experts, len(given["hidden_states"])):
            return None
        if self._leaves_some and "FlashInfer" in type(experts).__name__ and _flashinfer_is_tuning():
            return None
        arguments, out = self._arguments(step), given["output"]
        if joining.has_run(arguments, out):
            return out
        with Lending(given["workspace2"]), summing.finishing(out) as terms:
            return fused_moe(**arguments, **terms, out=out)


class _TakingTurns:
    """A mixin for one of vLLM's classes of experts, which keeps the steps that are not ours."""

    autotune_steps: ClassVar[ExpertSteps]
    scratch_bytes: ClassVar[int]

    @property
    def expects_unquantized_inputs(self: Any) -> bool:
        """Ours quantises the rows in the launch that sorts. But rows that travel do so as they would without us."""
        theirs: Any = super()
        return theirs.expects_unquantized_inputs if gathers_rows(self.moe_config) else True

    def workspace_shapes(self: Any, M: int, N: int, K: int, *others: Any, **named: Any) -> tuple[tuple[int, ...], ...]:
        """vLLM sizes its workspace by the largest step, and then locks it. So that step speaks for the smaller ones."""
        theirs: Any = super()
        if not self.autotune_steps.is_meant_for_us(self, M):
            first, second, result = theirs.workspace_shapes(M, N, K, *others, **named)
        else:
            tokens = self.autotune_steps.part.choice.largest_of_theirs(M)
            first, second = theirs.workspace_shapes(tokens, N, K, *others, **named)[:2] if tokens else [(0,), (0,)]
            result = M, K
        our_scratch = (self.scratch_bytes // 2,)  # The workspace holds 16-bit values.
        return first, max(second, our_scratch, key=prod), result

    def apply(self: Any, **step: Any) -> Any:
        if self.autotune_steps.serve((self, step)) is not None:
            return None
        theirs: Any = super()
        x = step["hidden_states"]
        if self.autotune_steps.is_meant_for_us(self, len(x)):  # It was not given a workspace for this step.
            experts, rows, hidden = step["w1"].shape
            sizes = len(x), rows, hidden, step["topk_ids"].shape[1], step["global_num_experts"], experts
            shapes = theirs.workspace_shapes(*sizes, step["expert_tokens_meta"], step["activation"])
            step["workspace13"], step["workspace2"] = map(step["output"].new_empty, shapes[:2])
        if step["a1q_scale"] is None and not isinstance(self, TritonExperts):  # That class quantises the rows itself.
            step["hidden_states"], step["a1q_scale"] = _quantize_input(x, self.quant_config, False)
        return theirs.apply(**step)


@cache
def taking_turns(theirs: type, plugin: Plugin, part: Part, scratch_bytes: int, layout: str) -> type:
    """Returns the subclass of vLLM's experts that all layers with this choice share."""
    members = {"autotune_steps": ExpertSteps(plugin, part, layout), "scratch_bytes": scratch_bytes}
    return type(f"Autotuned{theirs.__name__}", (_TakingTurns, theirs), members)
