"""The gated delta rule's step as a target. Both states are a part of its result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from autotune.backend import CallTarget, OwnKernels
from autotune.delta.kernels import DeltaCall, launch, results_of
from autotune.delta.problem import DeltaProblem
from autotune.device import Device
from autotune.problem import Config, ceil_power_of_two
from autotune.runtime.checks import DTYPES
from autotune.target import ROUNDING, Case, Cost, Expected, Site

_TAPS = 4


def reference(problem: DeltaProblem, call: DeltaCall) -> list[Tensor]:
    """Returns the result and both states after the step, in float32."""
    p, is_live = problem, call.slots >= call.first_slot
    slots, earlier = call.slots[is_live].long(), call.conv_weight.shape[1] - 1
    conv_state, state = call.conv_state.float().clone(), call.state.float().clone()
    window = torch.cat([conv_state[slots, :, :earlier], call.qkv[is_live, :, None]], 2)
    conv_state[slots, :, :earlier] = window[:, :, 1:]
    mixed = silu((window * call.conv_weight).sum(2) + (0 if call.conv_bias is None else call.conv_bias))
    keys = p.key_heads * p.key_dim
    q, k = mixed[:, : 2 * keys].unflatten(1, (2, p.key_heads, 1, p.key_dim)).unbind(1)
    q, k = (
        (each / (each.square().sum(3, keepdim=True) + 1e-6).sqrt()).repeat_interleave(p.value_heads // p.key_heads, 1)
        for each in (q, k)
    )
    v = mixed[:, 2 * keys :].unflatten(1, (p.value_heads, p.value_dim, 1))
    decay = (-call.a_log.float().exp() * softplus(call.a[is_live].float() + call.dt_bias)).exp()
    held = state[slots] * decay[:, :, None, None]
    held += (v - (held * k).sum(3, keepdim=True)) * call.b[is_live].float().sigmoid()[:, :, None, None] * k
    state[slots] = held
    result = state.new_zeros(len(is_live), p.value_heads, p.value_dim)
    result[is_live] = (held * q).sum(3) * p.key_dim**-0.5
    return [result, conv_state, state]


class _Kernels(OwnKernels):
    problem: DeltaProblem
    results_of = results_of
    start = launch

    def launch(self, loaded: DeltaCall, config: Config, device: Device) -> Sequence[Tensor]:
        return *super().launch(loaded, config, device), loaded.conv_state, loaded.state

    def feasible(self, config: Any, bucket: int, device: Device) -> bool:
        elements = config.block_v * ceil_power_of_two(self.problem.key_dim) / (32 * config.warps)  # of a thread
        return 8 <= elements <= 128 and config.block_v < 2 * self.problem.value_dim


@dataclass(frozen=True)
class DeltaTarget(CallTarget):
    problem: DeltaProblem
    own_kernels = _Kernels
    is_steady: ClassVar[bool] = True

    @property
    def hard_kinds(self) -> Sequence[str]:
        return ("padded",)

    def usual_trials(self, buckets: int) -> int:
        return 12

    def memory_bytes(self, size: int) -> int:
        p = self.problem
        return (2 << 30) + 40 * size * p.value_heads * p.value_dim * p.key_dim

    def miniature(self) -> "DeltaTarget":
        return replace(self, problem=replace(self.problem, key_heads=1, value_heads=2))

    def call(self, case: Case, site: Site) -> DeltaCall:
        """As in vLLM, slot 0 is padding, and the convolution's state has its channels side by side."""
        p, requests, dtype = self.problem, case.size, DTYPES[self.problem.dtype]

        def values(name: str, *shape: int, dtype: torch.dtype = dtype) -> Tensor:
            return site.randn(*shape, label=(case, name), dtype=dtype)

        slots = 1 + values("slots", requests, dtype=torch.float32).argsort().int()
        state_shape = requests + 1, p.value_heads, p.value_dim, p.key_dim
        return DeltaCall(
            qkv=values("qkv", requests, p.channels),
            a=values("a", requests, p.value_heads),
            b=values("b", requests, p.value_heads),
            conv_weight=values("taps", p.channels, _TAPS) / 2,
            conv_state=values("earlier", requests + 1, _TAPS - 1, p.channels).mT,
            state=values("state", *state_shape, dtype=DTYPES[p.state_dtype]).div_(8),
            slots=torch.where(slots % 3 == 2, 0, slots) if case.kind == "padded" else slots,
            a_log=values("a_log", p.value_heads, dtype=torch.float32) - 1,
            dt_bias=values("dt_bias", p.value_heads),
            first_slot=1,
        )

    def updated(self, inputs: Any) -> Sequence[Tensor]:
        call = self.backend.plain(inputs)
        return call.conv_state, call.state

    def expected(self, call: DeltaCall) -> Sequence[Expected]:
        result, conv_state, state = reference(self.problem, call)
        return [
            Expected(result, ROUNDING[call.qkv.dtype]),
            Expected(conv_state, 0),
            Expected(state, ROUNDING.get(call.state.dtype, 1e-3)),
        ]

    def cost(self, inputs: Any) -> Cost:
        call = self.backend.plain(inputs)
        return Cost(2 * len(call.qkv) * call.state[0].nbytes, 0)
