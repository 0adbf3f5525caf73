"""A plan that is made before the launch before it has ended must not outlive the lengths that it saw."""

import pytest
import torch
import triton
import triton.language as tl

from autotune import DecodeProblem, VarlenProblem
from autotune.attention.config import RaggedConfig, SplitConfig
from autotune.attention.inputs import Batch, hostile_inputs
from autotune.compat.kernel_steps import pdl_launch_dependents
from autotune.runtime.launching import start
from tests.attention.test_kernels import assert_matches, call
from tests.support import DEVICE, site

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not DEVICE.arch.has_dependent_launch, reason="needs PDL")]


@triton.jit
def copy_late(source, target, count):
    pdl_launch_dependents(True)
    for _ in range(200):
        tl.inline_asm_elementwise("nanosleep.u32 1000; // $0", "=r", [], tl.int32, is_pure=False, pack=1)
    at = tl.arange(0, 256)
    tl.store(target + at, tl.load(source + at, mask=at < count), mask=at < count)


@pytest.mark.parametrize("requests", [3, 130])
@pytest.mark.parametrize("is_ragged", [False, True])
def test_lengths_that_the_launch_before_writes_last_are_followed(requests, is_ragged):
    keys = [2000, 1, *[70] * (requests - 2)]
    if is_ragged:
        problem, config = VarlenProblem(4, 2, 64, causal=True, page_size=16), RaggedConfig(overlap=True)
    else:
        problem, config = DecodeProblem(4, 2, 64), SplitConfig(overlap=True)
    args = hostile_inputs(problem, Batch(keys, [1] * requests if is_ragged else None), "apart", site())
    lengths = args.cu_seqlens_k if args.seq_lens is None else args.seq_lens
    true = lengths.clone()

    def step():
        lengths.copy_(true // 2)
        start(copy_late, 1, source=true, target=lengths, count=len(true), warps=4)
        return call(problem, args, config)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result, lse = step()
    graph.replay()
    assert_matches(problem, args, result, lse)
