"""Our kernels for the steps of a gated delta rule in which every request decodes one token."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import (
    QwenGatedDeltaNetAttention,
    is_conv_state_dim_first,
)

from autotune.delta import op
from autotune.delta.kernels import DeltaCall
from autotune.engines.fallback import falling_back, require_none
from autotune.engines.plugin import Plugin
from autotune.engines.steps import Part, Steps
from autotune.engines.vllm.loaded import after_loading
from autotune.engines.vllm.obstacles import require_plain_steps
from autotune.runtime.warmup import warm_sizes

DEFAULT = "FLA"


class _Step(NamedTuple):
    mixed_qkv: Tensor
    b: Tensor
    a: Tensor
    core_attn_out: Tensor
    attn_metadata: Any


class DeltaSteps(Steps[None, _Step]):
    title = "A layer of the gated delta rule"

    def __init__(self, plugin: Plugin, layer: Any, largest: int) -> None:
        super().__init__(plugin)
        self._layer, self._theirs, self._largest = layer, layer._forward_core_decode_non_spec, largest

    def _call(self, step: _Step) -> DeltaCall:
        layer, count = self._layer, step.attn_metadata.num_actual_tokens
        conv_state, state = layer.kv_cache[:2]
        return DeltaCall(
            qkv=step.mixed_qkv[:count],
            a=step.a[:count],
            b=step.b[:count],
            conv_weight=layer.conv1d.weight.flatten(1),
            conv_state=conv_state if is_conv_state_dim_first() else conv_state.mT,
            state=state,
            slots=step.attn_metadata.non_spec_state_indices_tensor[:count],
            a_log=layer.A_log,
            dt_bias=layer.dt_bias,
            conv_bias=layer.conv1d.bias,
            first_slot=1,  # vLLM gives padding the slot 0.
        )

    def parts(self, step: _Step) -> Mapping[None, Part]:
        call = self._call(step)
        return {None: Part(self.plugin.choice(op.problem_of(call.qkv, call.state), DEFAULT), self._largest)}

    def warm_up(self, key: None, step: _Step, sizes: Sequence[int]) -> None:
        warm_sizes(op.gated_delta_step, sizes, self._call(step)._asdict())

    def run(self, step: _Step) -> Any:
        count = step.attn_metadata.num_actual_tokens
        return op.run(self._call(step), None, step.core_attn_out[:count]) if self.choices[None].is_ours(count) else None

    def decode(self, *args: Any, **named: Any) -> None:
        if self.serve(_Step(*args, **named)) is None:
            self._theirs(*args, **named)


def _enter(plugin: Plugin, config: Any, model: Any) -> None:
    for layer in model.modules():
        if type(layer) is QwenGatedDeltaNetAttention:
            with falling_back(DeltaSteps.title, "vLLM"):
                require_plain_steps(config, plugin, "delta")
                require_none(
                    {
                        "the server speculates, and its states then hold drafts": config.speculative_config,
                        "it replays its inputs (ReplaySSM)": layer.use_replayssm,
                        f"its convolution has {layer.activation}": layer.activation not in ("silu", "swish"),
                    }
                )
                steps = DeltaSteps(plugin, layer, config.scheduler_config.max_num_seqs)
                layer._forward_core_decode_non_spec = steps.decode


def install(plugin: Plugin) -> None:
    after_loading("Each gated delta rule", partial(_enter, plugin))
