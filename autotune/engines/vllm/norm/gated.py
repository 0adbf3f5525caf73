"""Enters the norm after Qwen3.5's gated delta rule. Behind ours, the next projection can fetch its weights early."""

from functools import partial
from typing import Any

from autotune.engines.fallback import require_none
from autotune.engines.interfaces import first_changed
from autotune.engines.layers.calls import CallSteps
from autotune.engines.plugin import Plugin
from autotune.engines.vllm.loaded import after_loading
from autotune.engines.vllm.norm import GATED_NORM
from autotune.engines.vllm.obstacles import require_plain_steps
from autotune.norm import op
from autotune.norm.kernel import NormCall

TRITON = "TRITON"


class GatedSteps(CallSteps):
    title = "A gated norm"
    operation = op
    function = op.rms_norm

    def norm(self, theirs: Any, **call: Any) -> Any:
        """vLLM's own also quantises the rows, for a projection that has a scale for them."""
        if call["norm_before_gate"] and getattr(call["out_proj"], "input_scale", None) is None and len(call["x"]):
            x, gate = (call[name].unflatten(1, (call["num_v_heads"], -1)) for name in ("x", "z"))
            activation = "sigmoid" if call["activation"] == "sigmoid" else "silu"
            if ours := self.serve(NormCall(x, call["weight"], gate=gate, eps=call["eps"], gate_activation=activation)):
                return ours[0].flatten(1)
        return theirs(**call)


def _enter(plugin: Plugin, config: Any, model: Any) -> None:
    for layer in model.modules():
        theirs = getattr(layer, "_fused_gdn_gated_rms_norm", None)
        if getattr(theirs, "__module__", None) == "vllm.models.qwen3_5.nvidia.model":
            require_plain_steps(config, plugin, "norm")
            changed = first_changed([GATED_NORM])  # Checked at the start, it would import Qwen3.5 into every server.
            require_none({str(changed): changed})
            steps = GatedSteps(plugin, TRITON, config.scheduler_config.max_num_batched_tokens)
            layer._fused_gdn_gated_rms_norm = partial(steps.norm, theirs)


def install(plugin: Plugin) -> None:
    after_loading("Each gated norm", partial(_enter, plugin))
