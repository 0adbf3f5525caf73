"""The two kernels of vLLM's decode step of the gated delta rule, beside ours."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as theirs

from autotune.delta import op
from autotune.delta.kernels import DeltaCall, results_of
from autotune.delta.problem import DeltaProblem
from autotune.engines.baseline import BaselineLayer, Candidates, LoadedStep
from autotune.engines.vllm import lone_layer
from autotune.engines.vllm.delta.hook import DEFAULT
from autotune.runtime.checks import DTYPES
from autotune.target import ROUNDING, Expected, Site


def candidates(p: DeltaProblem) -> Candidates:
    return lone_layer.only(DEFAULT, DTYPES[p.dtype])


def _their_step(call: DeltaCall) -> Tensor:
    ((shape, _),) = results_of(call)
    mixed, out = torch.empty_like(call.qkv), call.qkv.new_empty(shape)
    convolution = call.qkv, call.conv_state, call.conv_weight, call.conv_bias, "silu"
    theirs.causal_conv1d_update(*convolution, conv_state_indices=call.slots, out=mixed)
    theirs.fused_recurrent_gated_delta_rule_packed_decode(
        mixed_qkv=mixed,
        a=call.a,
        b=call.b,
        A_log=call.a_log,
        dt_bias=call.dt_bias,
        scale=call.state.shape[-1] ** -0.5,
        initial_state=call.state,
        out=out.unsqueeze(1),
        ssm_state_indices=call.slots,
        use_qk_l2norm_in_kernel=True,
    )
    return out


@dataclass(frozen=True)
class Layer(BaselineLayer):
    problem: DeltaProblem

    def load(self, args: DeltaCall, site: Site) -> LoadedStep:
        def step() -> Any:
            return op.run(args, None, None)[0] if self.is_ours else _their_step(args), args.conv_state, args.state

        return LoadedStep(args, step)

    def allowed(self, expected: Expected) -> Expected:
        """vLLM rounds the convolution's results to 16 bits, and that goes into the state too.

        A row is tiny where its query is nearly orthogonal to its key, but its rounding is as large as a usual row's.
        """
        if self.is_ours or not expected.tolerance:
            return expected
        rounding = ROUNDING[DTYPES[self.problem.dtype]]
        return Expected(expected.value, 5 * rounding, rounding * expected.value.norm(dim=-1).mean())
