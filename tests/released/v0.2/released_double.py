"""A user's kernel under the decorator."""

import torch
import triton
import triton.language as tl

import autotune


@autotune.autotune([triton.Config({"BLOCK": block}) for block in (64, 128)], key=["n"])
@triton.jit
def kernel(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, mask=at < n), mask=at < n)


def double(x):
    out = torch.empty_like(x)
    kernel[lambda config: (triton.cdiv(len(x), config["BLOCK"]),)](x, out, len(x))
    return out
