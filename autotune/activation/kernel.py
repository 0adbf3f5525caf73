"""The kernel of a shared expert's activation. It lets the projection after it start to fetch its weights at once."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from autotune.activation.problem import ActivateConfig, ActivateProblem
from autotune.compat.kernel_steps import pdl_launch_dependents, pdl_wait
from autotune.device import Device
from autotune.moe.activations import Activation
from autotune.moe.kernels.layout import describe_activation
from autotune.moe.kernels.steps import activate, gate_share
from autotune.problem import cdiv
from autotune.runtime.calling import Result
from autotune.runtime.launching import cacheable, start


class ActivateCall(NamedTuple):
    x: Tensor
    gate_input: Tensor | None = None
    gate_weight: Tensor | None = None
    name: str = "silu"  # This and the next two are the fields of an `Activation`.
    limit: float | None = None
    constants: Sequence[float] | None = None

    @property
    def activation(self) -> Activation:
        return Activation(self.name, self.limit, tuple(self.constants) if self.constants else None)


def results_of(call: ActivateCall) -> list[Result]:
    return [((len(call.x), call.x.shape[1] // (1 if call.name == "relu2" else 2)), call.x.dtype)]


@triton.jit
def activate_rows(
    x: tl.tensor,
    gate_input: tl.tensor,
    gate_weight: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    gate_stride: tl.tensor,
    ACT: tl.constexpr,
    WIDTH: tl.constexpr,
    GATE_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    column = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    x += token * x_stride + column
    pdl_wait(PDL)
    gates = tl.load(x, mask=column < WIDTH).to(tl.float32)
    ups = tl.load(x + WIDTH, mask=column < WIDTH).to(tl.float32) if ACT.is_gated else gates
    share = 1.0
    if gate_weight is not None:
        share = gate_share(gate_input + token * gate_stride, gate_weight, GATE_WIDTH)
    tl.store(out + token * WIDTH + column, activate(gates, ups, ACT) * share, mask=column < WIDTH)


@cacheable
def launch(problem: ActivateProblem, call: ActivateCall, config: ActivateConfig, device: Device, out: Tensor) -> None:
    overlap = device.arch.has_dependent_launch
    start(
        activate_rows,
        len(call.x) * cdiv(problem.width, config.block),
        x=call.x,
        gate_input=call.gate_input,
        gate_weight=call.gate_weight,
        out=out,
        x_stride=call.x.stride(0),
        gate_stride=0 if call.gate_input is None else call.gate_input.stride(0),
        ACT=describe_activation(call.activation),
        WIDTH=problem.width,
        GATE_WIDTH=problem.gate_width or 0,
        BLOCK=config.block,
        PDL=overlap,
        warps=config.warps,
        overlap=overlap,
    )
