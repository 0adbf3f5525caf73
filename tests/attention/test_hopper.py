"""The Gluon kernel: on a Hopper GPU, or else in `gluon_on_cpu.py`, with smaller batches."""

from dataclasses import replace

import pytest
import torch

from autotune import DecodeProblem, MLAProblem, SparseMLAProblem, VarlenProblem, lookup
from autotune.attention import sparse
from autotune.attention.config import HopperConfig, RaggedConfig
from autotune.attention.inputs import Batch, hostile_inputs, with_options
from autotune.attention.kernels.launch import launch, result_type
from autotune.attention.reference import reference
from autotune.measure import correctness
from autotune.target import Expected
from tests.compat.gluon_on_cpu import hopper_or_its_model
from tests.support import H100, site, store

FP8 = {"dtype": "fp8", "kv_dtype": "fp8"}
HOPPER = {
    "128": (VarlenProblem(8, 2, 128, causal=True, page_size=64), HopperConfig(128, 128, rescale_late=True)),
    "64-window": (
        VarlenProblem(8, 1, 64, causal=True, window=200, page_size=16),
        HopperConfig(192, 128, rescale_late=True),
    ),
    "256": (VarlenProblem(3, 1, 256, causal=True, page_size=576), HopperConfig(128, 64)),
    "192-128": (VarlenProblem(1, 1, 192, 128, causal=True), HopperConfig(128, 128)),
    "72": (VarlenProblem(2, 2, 72), HopperConfig(128, 128, 3, head_group=4)),
    "pages-of-7": (VarlenProblem(2, 1, 128, page_size=7, dtype="fp16"), HopperConfig(128, 64, 3)),
    "fp8": (
        VarlenProblem(4, 1, 128, causal=True, page_size=64, kv_dtype="fp8"),
        HopperConfig(128, 128, rescale_late=True),
    ),
    "fp8-queries": (
        VarlenProblem(4, 2, 128, causal=True, page_size=16, **FP8),
        HopperConfig(128, 128, 4),
    ),
    "fp8-256": (VarlenProblem(3, 1, 256, causal=True, page_size=576, **FP8), HopperConfig(128, 64, 3)),
    "fp8-packed": (VarlenProblem(2, 1, 192, 128, **FP8), HopperConfig(128, 64)),
    "fp8-decode": (DecodeProblem(8, 2, 64, queries=2, window=300, **FP8), HopperConfig(192, 64, 4)),
    "few-rows": (DecodeProblem(6, 2, 64, queries=3, dtype="fp16"), HopperConfig(16, 128, 3)),
    "few-rows-fp8": (DecodeProblem(10, 2, 192, 128, window=500, kv_dtype="fp8"), HopperConfig(16, 64, 4)),
    "few-rows-fp8-queries": (DecodeProblem(8, 1, 256, queries=5, page_size=7, **FP8), HopperConfig(32, 64, 3)),
    "few-rows-mla-fp8": (MLAProblem(16, kv_dtype="fp8"), HopperConfig(16, 64)),
    "few-rows-mla-fp8-queries": (MLAProblem(10, queries=2, **FP8), HopperConfig(32, 64)),
    "mla": (MLAProblem(128), HopperConfig(64, 64)),
    "mla-256": (MLAProblem(20, 256, queries=3, page_size=16), HopperConfig(64, 64, 3)),
    "mla-fp8": (MLAProblem(64, kv_dtype="fp8"), HopperConfig(64, 32, 3)),
    "mla-fp8-queries": (MLAProblem(20, queries=2, **FP8), HopperConfig(64, 64, 3)),
}


@pytest.fixture
def device(monkeypatch):
    return hopper_or_its_model(monkeypatch)


def assert_right(problem, args, config, device, expected):
    result = args.q.new_empty(expected[0].shape, dtype=result_type(args.q)).fill_(torch.nan)
    lse = torch.full_like(expected[1], torch.nan)
    with correctness.Poison():
        launch(problem, args, replace(config, least_tiles=1), device, result, lse)
    correctness.check(result, Expected(expected[0], 0.002 if problem.dtype == "fp16" else 0.01))
    torch.testing.assert_close(lse, expected[1], rtol=0, atol=1e-2 if problem.dtype == "fp8" else 2e-3)


@pytest.mark.parametrize(("problem", "config"), HOPPER.values(), ids=HOPPER)
def test_a_mixed_batch_with_all_options(problem, config, device):
    requests = [(1, 900), (0, 0), (9, 5), (2, 0), (70, 270)]
    if not device.is_interpreter:
        requests += [(1, 9000), *[(3, 700)] * 150, (1400, 1500)]
    queries, keys = zip(*requests, strict=True)
    batch = Batch(keys, queries, spare_tokens=4) if problem.op == "varlen" else Batch(keys)
    inputs = [with_options(problem, hostile_inputs(problem, batch, "head_major", site()))]
    if not device.is_interpreter:
        inputs += [hostile_inputs(problem, batch, layout, site()) for layout in ("apart", "interleaved")]
    for args in inputs:
        assert_right(problem, args, config, device, reference(problem.geometry(), args))


@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_bf16_queries_keep_their_range_over_an_fp8_cache(size, device):
    problem = DecodeProblem(4, 1, 128, kv_dtype="fp8")
    args = hostile_inputs(problem, Batch([100]), "apart", site())
    args = args._replace(q=args.q * size, scale=args.scale / size)
    assert_right(problem, args, HopperConfig(16, 64), device, reference(problem.geometry(), args))


@pytest.mark.parametrize(("kv_dtype", "block_m"), [(None, 64), ("fp8", 64), (None, 16)])
def test_sparse_rows(kv_dtype, block_m, device):
    problem = SparseMLAProblem(24, topk=200 if device.is_interpreter else 2048, kv_dtype=kv_dtype)
    for tokens in (1, 4) if device.is_interpreter else (1, 7, 300):
        args = sparse.hostile_inputs(problem, tokens, tokens == 1, site())
        assert_right(problem, args, HopperConfig(block_m, 64), device, sparse.reference(problem, args))


def test_tensors_that_it_cannot_copy_go_to_the_portable_kernel(device):
    problem = VarlenProblem(1, 1, 64)
    args = hostile_inputs(problem, Batch([20], [20]), "apart", site())
    args = args._replace(q=torch.cat([args.q[..., :1], args.q], -1)[..., 1:])
    assert_right(problem, args, HopperConfig(), device, reference(problem.geometry(), args))


@pytest.mark.parametrize(
    ("problem", "words"),
    [
        (VarlenProblem(head_dim=512), "up to 256 wide"),
        (VarlenProblem(head_dim=100), "multiples of 8"),
        (MLAProblem(), "block_m of 64"),
    ],
)
def test_what_it_cannot_hold_is_refused(problem, words, use_triton):
    use_triton("3.8")
    assert words in problem.obstacle(HopperConfig(), H100)


def test_an_older_triton_is_served_the_portable_kernel(home, use_triton):
    use_triton("3.6")
    store(home, VarlenProblem(), {64: HopperConfig()}, H100)
    assert isinstance(lookup(VarlenProblem(), 64, H100), RaggedConfig)
