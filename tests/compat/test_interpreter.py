"""The mended interpreter rounds as torch does. On a GPU these show that it is the GPU's behaviour too."""

import pytest
import torch
import triton
import triton.language as tl

import autotune.compat.kernel_steps  # noqa: F401 (mends the interpreter)
from tests.support import HERE


@triton.jit
def cast(source, result, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(result + at, tl.load(source + at).to(result.dtype.element_ty))


@triton.jit
def square_often(source, result, times):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    values = tl.load(source + at)
    total = tl.zeros((32, 32), tl.float32)
    for _ in range(times):
        total += tl.dot(values + values, values)
    tl.store(result + at, total)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_narrowing_rounds_to_nearest_even(dtype):
    values = (torch.randn(4096, generator=torch.Generator().manual_seed(0)) * 30).half().float().to(HERE)
    result = torch.empty(4096, dtype=dtype, device=HERE)
    cast[(1,)](values, result, 4096)
    assert torch.equal(result.float(), values.to(dtype).float())


def test_every_fp8_value_widens_exactly_and_nan_stays_nan():
    values = torch.arange(256, dtype=torch.uint8, device=HERE).view(torch.float8_e4m3fn)
    result = torch.empty(256, device=HERE)
    cast[(1,)](values, result, 256)
    torch.testing.assert_close(result, values.float(), rtol=0, atol=0, equal_nan=True)


def test_bf16_arithmetic_in_a_loop_with_a_run_time_bound():
    values = torch.randn(32, 32, generator=torch.Generator().manual_seed(0)).bfloat16().to(HERE)
    result = torch.empty(32, 32, device=HERE)
    square_often[(1,)](values, result, 3)
    torch.testing.assert_close(result, 6 * values.float() @ values.float(), rtol=1e-4, atol=1e-4)
