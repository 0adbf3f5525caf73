"""In a step of one token, lets our experts' two launches run the shared expert too.

On vLLM's second stream it waits for the room that they leave, ends after them, and breaks the chain of launches.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor

from autotune.engines.fallback import falling_back
from autotune.engines.layers.projection import Projection, is_same
from autotune.engines.plugin import Plugin
from autotune.engines.vllm.loaded import after_loading
from autotune.engines.vllm.moe import summing
from autotune.engines.vllm.obstacles import require_plain_steps
from autotune.errors import InputError
from autotune.moe.shared_expert import SharedExpert, has_room, moe_with_shared_expert

# These are two projections around an activation, with at most a gate.
_PLAIN_EXPERTS = ("DeepseekV2MLP", "Glm4MoeMLP", "Qwen3MoeMLP")
_running: ContextVar["_Joining | None"] = ContextVar("running", default=None)


class _Joining:
    def __init__(self, runner: Any, projections: list[Projection]) -> None:
        self._runner, self._their_impl = runner, runner._forward_impl
        self._expert, self._projections = runner._shared_experts._layer, projections
        self._steps, self._is_on = runner._quant_method.experts_cls.autotune_steps, True
        self._rows: Any = None  # the shared expert's input and its result, within a step
        self._result: Tensor | None = None

    def _weights(self) -> SharedExpert:
        up, down = (each.call(None, None) for each in self._projections)
        gate = getattr(self._expert, "expert_gate", None)
        tensors = up.weight, down.weight, up.weight_scale, down.weight_scale
        return SharedExpert(*tensors, up.block_shape, None if gate is None else gate.weight[0])

    def run(self, arguments: Mapping[str, Any], out: Tensor) -> bool:
        """Returns whether it has run the routed experts, and the shared one with them."""
        self._is_on = False
        with falling_back("A shared expert within the routed ones' launches", "vLLM"):
            if is_same(arguments["x"], self._rows):
                with summing.finishing_whole() as scale:
                    self._result = moe_with_shared_expert(self._weights(), out, **arguments, scale=scale)
                self._is_on = True
        return self._is_on

    def forward_impl(self, rows: Tensor, logits: Tensor, shared_rows: Tensor, *others: Any, **named: Any) -> Any:
        if len(rows) != 1 or not (self._is_on and self._steps.is_on):
            return self._their_impl(rows, logits, shared_rows, *others, **named)
        modules, self._rows = self._runner._modules, shared_rows
        holder, modules["_shared_experts"] = modules["_shared_experts"], None
        token = _running.set(self)
        try:
            routed = self._their_impl(rows, logits, shared_rows, *others, **named)
        finally:
            _running.reset(token)
            modules["_shared_experts"] = holder
            result, self._rows, self._result = self._result, None, None
        return self._expert(shared_rows) if result is None else result, routed


def has_run(arguments: Mapping[str, Any], out: Tensor) -> bool:
    """Runs `fused_moe` with the shared expert, if the running layer has left that to us. Returns whether it did."""
    return (layer := _running.get()) is not None and layer.run(arguments, out)


def _projections(plugin: Plugin, runner: Any) -> list[Projection] | None:
    """Returns the shared expert's two, if it is like the routed ones, and ours was measured to win for all three."""
    # Our experts import this module, and must not go off with an interface that only these two need.
    from autotune.engines.vllm.activation.hook import activation_of
    from autotune.engines.vllm.projection.layers import projection_of

    expert, experts = runner._shared_experts._layer, getattr(runner._quant_method, "experts_cls", None)
    if type(expert).__name__ not in _PLAIN_EXPERTS or not hasattr(experts, "autotune_steps"):
        return None
    choice, layers = experts.autotune_steps.part.choice, (expert.gate_up_proj, expert.down_proj)  # type: ignore[union-attr]
    problem, gate = choice.problem, getattr(expert, "expert_gate", None)
    try:
        found, activation = list(map(projection_of, layers)), activation_of(expert.act_fn)
    except InputError:  # The hooks of those layers say why.
        return None
    for projection in found:
        projection.describe(plugin, runner.moe_config.in_dtype)
    down = found[1].steps.choice.problem
    is_like = (down.n, down.k, down.dtype) == (problem.hidden, problem.intermediate, problem.dtype)
    is_like &= (down.block_shape, activation) == (problem.block_shape, problem.activation_function)
    is_plain = all(layer.bias is None for layer in layers) and not expert.down_proj.reduce_results
    is_plain &= gate is None or (gate.bias is None and gate.weight.element_size() > 1)
    wins = choice.is_ours(1) and all(each.steps.takes(1) for each in found)
    return found if is_like and is_plain and wins and has_room(problem) else None


def _enter(plugin: Plugin, config: Any, model: Any) -> None:
    """This comes before the projections' hook, which would hide what kind of layer each is."""
    try:
        require_plain_steps(config, plugin, "linear")
    except InputError:  # That hook says why.
        return
    for runner in filter(summing.sums_plainly, model.modules()):
        if summing.is_local(runner) and (projections := _projections(plugin, runner)):
            runner._forward_impl = _Joining(runner, projections).forward_impl


def install(plugin: Plugin) -> None:
    if plugin.switch.covers("linear"):
        after_loading("Each shared expert of one token", partial(_enter, plugin))
