"""4-bit weights that multiply fp8 rows: the portable kernels, and those in Gluon."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton.language as tl

import autotune
from autotune import Case, MoEProblem, MoETarget, device
from autotune.measure import correctness
from autotune.moe import limits
from autotune.moe.config import DirectConfig, HopperFp8Config, TiledConfig
from autotune.moe.experts import experts_of
from autotune.moe.inputs import make_inputs
from autotune.moe.kernels import unpack
from autotune.moe.reference import reference
from autotune.target import Expected
from tests.compat.gluon_on_cpu import hopper_or_its_model
from tests.support import DEVICE, H100, site

FP8 = {"activation_dtype": "fp8"}
LAYERS = {
    "mxfp4": MoEProblem(6, 192, 160, 1, "mxfp4", activation="swigluoai", bias=True, **FP8),
    "nvfp4": MoEProblem(6, 352, 64, 1, "nvfp4", input_dtype="fp16", **FP8),
    "int4": MoEProblem(6, 256, 128, 1, "int4", **FP8),
    "int4-zeros": MoEProblem(6, 160, 96, 1, "int4", group_size=32, zero_points=True, ungated=True, **FP8),
}
each_layer = pytest.mark.parametrize("problem", LAYERS.values(), ids=LAYERS)


def assert_right(problem, args, config, on=DEVICE):
    with correctness.Poison():
        result = MoETarget(problem).launch(args, config, on)
    correctness.check(result, MoETarget(problem).reference(args, config))


def looked_up(codes, scales, zeros, matrix):
    """What `lookup.to_fp8` does in PTX, which only a GPU can run."""
    words = tl.sum(codes.reshape(64, 16, 4).to(tl.uint32) << (8 * tl.arange(0, 4)).to(tl.uint32)[None, None, :], 2)
    words = tl.broadcast_to(words[:, :, None], (64, 16, 4)).reshape(64, 64)
    zeros, nibble = 8.0 if zeros is None else zeros.to(tl.float32), (tl.arange(0, 64) % 4 * 4).to(tl.uint32)[None, :]
    halves = unpack.nibbles(words >> nibble, zeros, 0, matrix)
    return [(half * unpack.multiplier(scales, matrix) * 16).to(tl.float16).to(tl.float8e4nv) for half in halves]


@pytest.fixture
def hopper(monkeypatch):
    if DEVICE.is_interpreter:
        monkeypatch.setitem(sys.modules, "autotune.moe.kernels.lookup", SimpleNamespace(to_fp8=looked_up))
    return replace(hopper_or_its_model(monkeypatch), processors=2)


@each_layer
@pytest.mark.parametrize("way", ["plain", "ptx"])
def test_the_portable_kernels(problem, way):
    config = TiledConfig(overlap=DEVICE.arch.has_dependent_launch, unpack=way, rounds=True)
    if obstacle := limits.obstacle(problem := replace(problem, topk=2), config, DEVICE):
        pytest.skip(obstacle)
    assert_right(problem, MoETarget(problem).inputs(Case(20, "padded"), site()), config)


@each_layer
def test_a_bucket_may_keep_16_bits(problem):
    assert_right(
        problem, MoETarget(problem).inputs(Case(2, "uniform"), site()), DirectConfig(False, 32, down_block_n=64)
    )


@each_layer
def test_in_gluon_with_each_width_of_a_tile(problem, hopper):
    loads = torch.tensor([1, 33, 0, 97, 160, 161, 3])  # The last is no expert.
    args = MoETarget(problem).inputs(Case(int(loads.sum()), "uniform"), site())
    args.plain.topk_ids[:, 0] = torch.repeat_interleave(loads)[torch.randperm(len(args.plain.x))]
    assert_right(problem, args, HopperFp8Config(sort_programs=2, down_group=2), hopper)


def test_in_gluon_with_several_choices_of_which_some_are_held_elsewhere(hopper):
    problem = replace(LAYERS["mxfp4"], topk=3, global_experts=9)
    assert_right(problem, MoETarget(problem).inputs(Case(11, "padded"), site()), HopperFp8Config(), hopper)


@each_layer
@pytest.mark.parametrize("repack", [True, False])
def test_experts_round_only_when_asked_and_then_by_a_few_percent(problem, repack):
    args = make_inputs(problem, Case(24 if DEVICE.is_interpreter else 600, "uniform"), site())
    exact, step = Expected(reference(problem, args).value, 0.01), (args.x, args.topk_weights, args.topk_ids)
    rounded = experts_of(problem, args, repack=repack)(*step)
    assert 0.01 < correctness.row_errors(rounded, exact).mean() < 0.09
    correctness.check(experts_of(replace(problem, activation_dtype=None), args, repack=repack)(*step), exact)


def test_what_cannot_work_is_refused_by_the_arguments_name(use_triton):
    use_triton("3.8")
    w1, w2 = torch.zeros(2, 64, 32, dtype=torch.bfloat16), torch.zeros(2, 32, 32, dtype=torch.bfloat16)
    with pytest.raises(autotune.InputError, match="activation_dtype is for 4-bit weights"):
        autotune.Experts(w1, w2, activation_dtype="fp8")
    with pytest.raises(autotune.InputError, match=r"activation_dtype.*fp8"):
        autotune.Experts(w1, w2, activation_dtype="int8")
    assert "needs fp8 tensor cores" in LAYERS["int4"].refusal(device.named("sm_80"))
    assert "activation_dtype fp8" in MoEProblem(dtype="int4").obstacle(HopperFp8Config(), H100)
