"""Kernels with faults that a config switches on. FAULT 0 is right."""

import torch
import triton
import triton.language as tl

from tests.support import HERE

HALF, OFF_BY_ONE, OVERRUN, NOTHING, HANG, WILD, SKIP_LAST = range(1, 8)


@triton.jit
def doubled(values):
    return values * 2


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values, mask = doubled(tl.load(x + at, mask=at < n)), at < n
    if FAULT == 1:
        mask = at < n // 2
    if FAULT == 2:
        values += 1
    if FAULT == 3:
        mask = at >= 0
    if FAULT == 4:
        mask = at < 0
    if FAULT == 5:
        while tl.load(x, volatile=True) < 1e30:
            values += 1
    if FAULT == 6:
        at = at.to(tl.int64) + (1 << 45)
    if FAULT == 7:
        mask = at < n - 1
    tl.store(out + at, values, mask=mask)


@triton.jit
def accumulate(x, total, n, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + at, mask=at < n, other=0.0)) * (1 + FAULT))


@triton.jit
def with_scratch(x, out, scratch, n, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    double(x, out, n, BLOCK, FAULT)
    tl.store(scratch, BLOCK)


def configs(*faults, blocks=(32, 64, 128)):
    """The faulty ones come first, so that they win wherever the first config is taken on trust."""
    faulty = [triton.Config({"BLOCK": 256, "FAULT": fault}) for fault in faults]
    return faulty + [triton.Config({"BLOCK": block, "FAULT": 0}) for block in blocks]


def grid(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def numbers(n=200, dtype=torch.float32):
    return torch.randn(n, generator=torch.Generator().manual_seed(n)).to(HERE, dtype)


def launch(kernel, n=200, dtype=torch.float32):
    """Whether the result is right."""
    x = numbers(n, dtype)
    kernel[grid](x, out := torch.full_like(x, 7), n)
    return torch.equal(out, 2 * x)
