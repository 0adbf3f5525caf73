"""4-bit weights in both structures, against the float32 reference, with scratch poisoned."""

from dataclasses import replace

import pytest
import torch

import autotune
from autotune.measure import correctness
from autotune.moe.config import DirectConfig, TiledConfig
from autotune.moe.problem import MoEProblem
from autotune.moe.reference import reference
from autotune.moe.target import MoETarget
from autotune.target import Case
from tests.support import DEVICE, python, site

OVERLAP, TAIL = DEVICE.arch.has_dependent_launch, 16 * DEVICE.arch.has_tails
FAST = "plain" if DEVICE.is_interpreter or DEVICE.arch.is_amd else "ptx"
CONFIGS = {
    "direct": DirectConfig(OVERLAP, up_block_n=32, up_block_k=256, down_block_n=32, down_block_k=128),
    "together": DirectConfig(OVERLAP, up_block_n=32, up_block_k=256, down_block_n=32, down_block_k=128, together=True),
    "plain": TiledConfig(),
    "deep": TiledConfig(32, OVERLAP, 2, up_block_n=32, up_block_k=256, down_block_k=256, down_walk=2, unpack=FAST),
    "large": TiledConfig(64, up_block_n=128, up_warps=8, down_walk=2, up_tail=TAIL, down_tail=TAIL, unpack=FAST),
}
LAYERS = {
    "gpt-oss": MoEProblem(3, 288, 160, 2, "mxfp4", activation="swigluoai", bias=True),
    "mxfp4-fp16": MoEProblem(3, 128, 128, 2, "mxfp4", swiglu_limit=10, input_dtype="fp16", global_experts=5),
    "nvfp4": MoEProblem(3, 256, 96, 2, "nvfp4"),
    "nvfp4-ungated": MoEProblem(3, 160, 224, 2, "nvfp4", ungated=True, input_dtype="fp16"),
    "int4-96": MoEProblem(3, 192, 96, 2, "int4", group_size=96, activation="situ"),
    "int4-zeros": MoEProblem(3, 256, 128, 2, "int4", zero_points=True, input_dtype="fp16", bias=True),
}


def assert_right(problem, tokens, kind, config):
    target = MoETarget(problem)
    args = target.inputs(Case(tokens, kind), site())
    with correctness.Poison():
        result = target.launch(args, config, DEVICE)
    expected = target.reference(args, config)
    assert correctness.check(result, expected) <= expected.tolerance


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("layer", LAYERS)
def test_each_number_format(layer, config):
    assert_right(LAYERS[layer], 3 if config == "direct" else 41, "padded", CONFIGS[config])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 100, 3000])
@pytest.mark.parametrize(
    "problem",
    [
        MoEProblem(32, 2880, 736, 4, "mxfp4", activation="swigluoai", bias=True),
        MoEProblem(32, 2688, 1856, 6, "nvfp4", ungated=True),
        MoEProblem(32, 2816, 704, 8, "int4", group_size=32, zero_points=True),
    ],
    ids=lambda problem: problem.dtype,
)
def test_the_odd_sizes_of_real_models(problem, tokens):
    assert_right(problem, tokens, "skewed", problem.default_config(tokens, DEVICE))


def swap_nibbles(args):
    return args._replace(w2=args.w2 << 4 | args.w2 >> 4)


def shift_scales(args):
    groups = args.w1_scale.groups
    return args._replace(
        w1_scale=args.w1_scale._replace(groups=groups.view(torch.uint8).roll(groups.itemsize, 2).view(groups.dtype))
    )


def swap_global_scales(args):
    return args._replace(w1_scale=args.w1_scale._replace(overall=args.w1_scale.overall.flip(1)))


def drop_zero_points(args):
    return args._replace(w2_scale=args.w2_scale._replace(zeros=torch.full_like(args.w2_scale.zeros, 8)))


@pytest.mark.parametrize(
    ("layer", "fault"),
    [
        *((layer, fault) for layer in ("gpt-oss", "nvfp4", "int4-zeros") for fault in (swap_nibbles, shift_scales)),
        ("nvfp4", swap_global_scales),
        ("int4-zeros", drop_zero_points),
        ("gpt-oss", lambda args: args._replace(w1_bias=None)),
        ("gpt-oss", lambda args: args._replace(w2_bias=None)),
    ],
)
def test_the_check_catches_a_fault_in_the_kernels_inputs(layer, fault):
    target, place, config = MoETarget(LAYERS[layer]), site(), CONFIGS["plain"]
    loaded = target.inputs(Case(8, "uniform"), place)
    wrong = target.launch(target.backend.load(fault(loaded.plain), place), config, DEVICE)
    with pytest.raises(correctness.WrongResultError):
        correctness.check(wrong, target.reference(loaded, config))


def test_the_check_catches_a_missing_clamp():
    problem, config = LAYERS["mxfp4-fp16"], CONFIGS["plain"]
    loaded = MoETarget(problem).inputs(Case(32, "uniform"), site())
    wrong = MoETarget(replace(problem, swiglu_limit=None)).launch(loaded, config, DEVICE)
    with pytest.raises(correctness.WrongResultError):
        correctness.check(wrong, reference(problem, loaded.plain))


@pytest.mark.parametrize(
    ("layer", "way", "arch"),
    [("nvfp4", "scaled", "sm_120"), ("gpt-oss", "scaled", "sm_90"), ("gpt-oss", "ptx", "gfx942")],
)
def test_a_way_to_unpack_that_the_gpu_lacks_is_refused(layer, way, arch):
    assert f"unpack = {way} needs" in LAYERS[layer].obstacle(TiledConfig(unpack=way), autotune.device.named(arch))


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_100", "sm_120"])
def test_the_scaled_product_compiles_and_is_never_a_default(arch):
    problem, device = LAYERS["gpt-oss"], autotune.device.named(arch)
    assert {getattr(problem.default_config(size, device), "unpack", "ptx") for size in problem.buckets} == {"ptx"}
    program = f"""
from autotune import MoEProblem, MoETarget, device
from autotune.moe.config import TiledConfig
from autotune.workers.compiler import Compiler
print(Compiler(MoETarget({problem}), device.named("{arch}")).compile(TiledConfig(unpack="scaled"), [64]).failure)
"""
    assert python("-c", program).stdout.split() == ["None"]
