"""The roofline, from rates measured on the spot: data sheets promise more than a GPU gives."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from autotune.device import Device
from autotune.measure.timer import Timer
from autotune.target import Cost

_READ_BLOCK = 8192
_MATRIX = 8192


@dataclass(frozen=True)
class PeakRates:
    bytes_per_us: float
    half_operations_per_us: float
    fp8_operations_per_us: float

    def time_us(self, cost: Cost) -> float:
        rate = self.fp8_operations_per_us if cost.is_fp8 else self.half_operations_per_us
        return max(cost.bytes / self.bytes_per_us, cost.operations / rate)


@triton.jit
def _read(data: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr) -> None:
    values = tl.load(data + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    tl.store(sums + tl.program_id(0), tl.sum(values))


def _best_us(call: Callable[[], object]) -> float:
    timer = Timer(torch.device("cuda"))
    call()
    return float(timer.head_to_head([timer.record([call] * 2)], 4).min())


def _read_rate(free_bytes: int) -> float:
    """A kernel that only reads. A copy reaches a quarter less."""
    blocks = min(1 << 30, free_bytes // 2) // (4 * _READ_BLOCK)
    data, sums = torch.rand(blocks * _READ_BLOCK, device="cuda"), torch.empty(blocks, device="cuda")
    return data.nbytes / _best_us(lambda: _read[(blocks,)](data, sums, _READ_BLOCK, num_warps=8))


def _matrix_rates(device: Device) -> tuple[float, float]:
    operations = 2 * _MATRIX**3
    a = torch.randn(_MATRIX, _MATRIX, device="cuda", dtype=torch.bfloat16)
    half = operations / _best_us(lambda: a @ a.T)
    if device.arch.fp8_dtype is None:
        return half, half
    b, one = a.to(getattr(torch, device.arch.fp8_dtype)), torch.ones((), device="cuda")
    try:
        return half, operations / _best_us(
            lambda: torch._scaled_mm(b, b.T, one, one, out_dtype=a.dtype, use_fast_accum=True)
        )
    except RuntimeError:  # this torch has no fp8 product for this GPU; fp8 units have twice the rate
        return half, 2 * half


def measure_peak_rates(device: Device) -> PeakRates:
    """On the current GPU. Takes up to 1 GB for a moment."""
    read = _read_rate(torch.cuda.mem_get_info()[0])
    torch.cuda.empty_cache()
    rates = PeakRates(read, *_matrix_rates(device))
    torch.cuda.empty_cache()
    return rates
