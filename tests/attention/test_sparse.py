"""Sparse MLA against the float32 reference, and that against PyTorch's attention."""

from itertools import product

import pytest
import torch

import autotune
from autotune import SparseMLAProblem
from autotune import device as devices
from autotune.attention import sparse
from autotune.attention.config import SplitConfig
from autotune.measure import correctness
from autotune.target import Expected
from tests.attention.test_op import sdpa
from tests.support import HERE, site

FINE = SplitConfig(block_n=16, programs=32)


def assert_right(problem, tokens, config=None, is_interleaved=False):
    args = sparse.hostile_inputs(problem, tokens, is_interleaved, site())
    named = {"latent": problem.latent, "scale": args.scale, "config": config, "return_lse": True}
    with correctness.Poison():
        result, lse = autotune.sparse_mla(args.q[:, 0], args.k[:, :, 0], args.block_table, **named)
    expected, expected_lse = sparse.reference(problem, args)
    correctness.check(result, Expected(expected[:, 0], 0.002 if problem.dtype == "fp16" else 0.01))
    torch.testing.assert_close(lse, expected_lse[:, 0], rtol=0, atol=2e-3)
    return args, result


@pytest.mark.parametrize("config", [None, FINE], ids=["default", "fine"])
@pytest.mark.parametrize(
    "problem",
    [
        SparseMLAProblem(16, topk=100),
        SparseMLAProblem(8, topk=100, kv_dtype="fp8"),
        SparseMLAProblem(20, 96, 0, 70, page_size=1, dtype="fp16"),
    ],
    ids=["bf16", "packed", "odd"],
)
def test_holes_anywhere_and_a_row_of_none_gives_zeros(problem, config):
    args, result = assert_right(problem, 5, config)
    assert (args.block_table[1] == -1).all() and not result[1].any() and result[2].all()


@pytest.mark.parametrize("kv_dtype", [None, "fp8"])
def test_a_cache_that_interleaves_its_layers(kv_dtype):
    args, _ = assert_right(SparseMLAProblem(4, 128, 64, 64, kv_dtype=kv_dtype), 1, is_interleaved=True)
    assert args.block_table.max().item() // 64 * args.k.stride(0) > 2**32


def test_vllms_656_bytes_agree_with_torch():
    generator = torch.Generator().manual_seed(0)
    codes = (100 * torch.randn(32, 4, 128, generator=generator)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = torch.tensor([0.002, 0.005, 0.01, 0.02]).repeat(32, 1)
    ropes, q = (torch.randn(shape, generator=generator).bfloat16() for shape in ((32, 64), (1, 4, 576)))
    cache = torch.cat([each.flatten(1).view(torch.uint8) for each in (codes, scales, ropes)], 1).view(2, 16, 656)
    keys = torch.cat([(codes.float() * scales[..., None]).flatten(1), ropes], 1)[[31, 2, 17], None]
    given = (each.to(HERE) for each in (q, cache, torch.tensor([[31, -1, 2, 17]])))
    result = autotune.sparse_mla(*given, latent=512, scale=0.05)
    correctness.check(result.cpu(), Expected(sdpa(q, keys, keys[..., :512], scale=0.05), 0.01))


def test_its_problem_names_the_target_that_takes_it():
    with pytest.raises(autotune.InputError, match="SparseMLATarget"):
        autotune.AttentionTarget(SparseMLAProblem())


@pytest.mark.gpu
@pytest.mark.parametrize("kv_dtype", [None, "fp8"])
def test_whole_rows(kv_dtype):
    for tokens in (1, 7, 300):
        assert_right(SparseMLAProblem(64, kv_dtype=kv_dtype), tokens, is_interleaved=tokens == 7)


@pytest.mark.parametrize("arch", ["sm_89", "sm_90", "sm_100"])
def test_each_default_is_one_that_a_user_could_give(arch):
    device = devices.named(arch)
    for heads, latent, kv_dtype, size in product((4, 16, 64), (128, 512), (None, "fp8"), (1, 256)):
        problem = SparseMLAProblem(heads, latent, 64, 64, kv_dtype=kv_dtype)
        for config in (problem.default_config(size, device), problem.portable_config(size, device)):
            assert problem.obstacle(config, device) is None, problem
