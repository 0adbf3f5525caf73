"""Makes a shared expert one chain of three launches, each of which starts while the one before it still runs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts

from autotune.activation import op
from autotune.activation.kernel import ActivateCall
from autotune.engines.fallback import falling_back, require_none
from autotune.engines.layers.calls import CallSteps
from autotune.engines.plugin import Plugin
from autotune.engines.vllm.loaded import after_loading
from autotune.engines.vllm.obstacles import require_plain_steps
from autotune.errors import InputError
from autotune.moe.activations import Activation
from autotune.runtime.warmup import warm_sizes

DEFAULT = "VLLM"


def activation_of(layer: Any) -> Activation:
    kind = type(layer).__name__ if type(layer).__module__ == "vllm.model_executor.layers.activation" else None
    if kind in ("SiluAndMul", "ReLUSquaredActivation"):
        return Activation("silu" if kind == "SiluAndMul" else "relu2")
    if kind == "SiluAndMulWithClamp" and (layer.alpha, layer.beta) == (1, 0):
        return Activation("silu", layer.swiglu_limit)
    if kind == "SiluAndMulWithClamp" and layer.beta == 1:
        return Activation("swigluoai", layer.swiglu_limit, (layer.alpha,))
    raise InputError(f"it is a {type(layer).__name__}")


class ActivateSteps(CallSteps):
    title = "A shared expert's activation"
    operation = op

    def __init__(self, plugin: Plugin, activation: Activation, largest: int) -> None:
        super().__init__(plugin, DEFAULT, largest)
        self._activation = activation

    def warm_up(self, key: None, step: ActivateCall, sizes: Sequence[int]) -> None:
        tensors = {"x": step.x, "gate_input": step.gate_input, "gate_weight": step.gate_weight}
        warm_sizes(op.activate, sizes, {**tensors, "activation": self._activation})

    def has_left(self, tokens: int) -> bool:
        """Tells whether it is known already that vLLM is to run a step of this size."""
        return not self.is_on or any(not choice.is_ours(tokens) for choice in self.choices.values())

    def activated(self, x: Tensor, gate_input: Tensor | None = None, gate_weight: Tensor | None = None) -> Any:
        """Returns None if vLLM is to run this step."""
        if torch.compiler.is_compiling() or x.ndim != 2 or len(x) == 0:
            return None
        given = self._activation
        return self.serve(ActivateCall(x, gate_input, gate_weight, given.name, given.limit, given.constants or None))


def _activate(steps: ActivateSteps, theirs: Any, x: Tensor) -> Tensor:
    ours = steps.activated(x)
    return theirs(x) if ours is None else ours[0]


def _with_its_gate(steps: ActivateSteps, expert: Any, theirs: Any, x: Tensor) -> Tensor:
    """The gate weights the rows before the second projection, which has no bias. vLLM weights them after it."""
    if steps.has_left(len(x)):
        return theirs(x)
    rows = steps.activated(expert.gate_up_proj(x)[0], x, expert.expert_gate.weight[0])
    return theirs(x) if rows is None else expert.down_proj(rows[0])[0]


def _enter_expert(plugin: Plugin, config: Any, expert: Any) -> None:
    require_plain_steps(config, plugin, "activate")
    require_none({f"a {type(expert).__name__} has it in its own code": not hasattr(expert, "act_fn")})
    steps = ActivateSteps(plugin, activation_of(expert.act_fn), config.scheduler_config.max_num_batched_tokens)
    gate = getattr(expert, "expert_gate", None)
    if gate is None:
        expert.act_fn.forward = partial(_activate, steps, expert.act_fn.forward)
        return
    require_none(
        {
            f"it is that of a {type(expert).__name__} with a gate": type(expert).__name__ != "Qwen3MoeMLP",
            "its gate is quantised, or has a bias": gate.weight.element_size() == 1 or gate.bias is not None,
            "its rows were calibrated without their gate": getattr(expert.down_proj, "input_scale", None) is not None,
        }
    )
    expert.forward = partial(_with_its_gate, steps, expert, expert.forward)


def _enter(plugin: Plugin, config: Any, model: Any) -> None:
    for holder in model.modules():
        if isinstance(holder, SharedExperts):
            with falling_back(ActivateSteps.title, "vLLM"):
                _enter_expert(plugin, config, holder._layer)


def install(plugin: Plugin) -> None:
    after_loading("Each shared expert", partial(_enter, plugin))
