"""The correctness check must catch small faults. Each is planted by giving the right kernel slightly wrong inputs."""

import pytest
import torch

from autotune.measure import correctness
from autotune.moe.config import DirectConfig, TiledConfig
from autotune.moe.problem import MoEProblem
from autotune.moe.reference import Numerics, reference
from autotune.moe.target import MoETarget
from autotune.target import Case, Expected
from tests.support import DEVICE, site

# On a GPU, the main job's widths and top-k: there one block is the smallest part of a row.
PROBLEM = MoEProblem(4, 512, 256, 2, "fp8") if DEVICE.is_interpreter else MoEProblem(32, 2048, 512, 10, "fp8")
TARGET = MoETarget(PROBLEM)
TILED = TiledConfig(up_block_n=128, up_block_k=128, down_block_n=128, down_block_k=128)
DIRECT = DirectConfig(up_block_n=32, up_block_k=256, down_block_n=64 if DEVICE.is_interpreter else 4, down_block_k=256)


def swap_scales(name):
    def fault(args, expert):
        scale = getattr(args, name).clone()
        scale[expert, 0, [0, 1]] = scale[expert, 0, [1, 0]]
        return args._replace(**{name: scale})

    return fault


def drop_k_block(args, expert):
    w1 = args.w1.clone()
    w1.view(torch.uint8)[expert, :, -128:] = 0
    return args._replace(w1=w1)


def skip_expert(args, expert):
    return args._replace(topk_ids=torch.where(args.topk_ids == expert, -1, args.topk_ids))


each_fault = pytest.mark.parametrize(
    "fault",
    [swap_scales("w1_scale"), swap_scales("w2_scale"), drop_k_block, skip_expert],
    ids=["swapped-w1-scales", "swapped-w2-scales", "dropped-k-block", "skipped-expert"],
)


@pytest.mark.parametrize("config", [TILED, DIRECT], ids=["tiled", "direct"])
@each_fault
def test_catches_a_fault_in_one_expert(fault, config):
    args = TARGET.inputs(Case(2 if config is DIRECT and DEVICE.is_interpreter else 32, "uniform"), site())
    expected = TARGET.reference(args, config)
    correctness.check(TARGET.launch(args, config, DEVICE), expected)
    with pytest.raises(correctness.WrongResultError):
        correctness.check(TARGET.launch(fault(args, int(args.topk_ids[0, 0])), config, DEVICE), expected)


@each_fault
def test_the_wider_slack_of_an_engines_kernel_hides_no_fault(fault):
    problem, numerics = MoEProblem(12, 2048, 512, 10, "fp8"), Numerics(128, 128, rounds_between=True)
    args = MoETarget(problem).inputs(Case(32, "uniform"), site())
    expected = reference(problem, args, numerics)
    correctness.check(reference(problem, args, Numerics(128, 128)).value, expected)  # the same, less its roundings
    with pytest.raises(correctness.WrongResultError):
        correctness.check(reference(problem, fault(args, int(args.topk_ids[0, 0])), numerics).value, expected)


def test_a_config_is_held_to_the_numerics_that_it_declares():
    args = TARGET.inputs(Case(8, "uniform"), site())
    with pytest.raises(correctness.WrongResultError):
        correctness.check(TARGET.launch(args, TILED, DEVICE), reference(PROBLEM, args))


def test_the_reference_is_near_plain_dequantised_arithmetic():
    args = TARGET.inputs(Case(2, "uniform"), site())
    expected = torch.zeros_like(args.x, dtype=torch.float32)
    for token, slot in torch.ones_like(args.topk_ids).nonzero():
        expert = args.topk_ids[token, slot]
        ones = torch.ones(128, 128, device=args.x.device)
        w1 = args.w1[int(expert)].float() * torch.kron(args.w1_scale[expert], ones)
        w2 = args.w2[int(expert)].float() * torch.kron(args.w2_scale[expert], ones)
        gate_row, up_row = (w1 @ args.x[token].float()).chunk(2)
        expected[token] += args.topk_weights[token, slot] * (w2 @ (gate_row * gate_row.sigmoid() * up_row))
    for config, most in ((DIRECT, 1e-4), (TILED, 0.08)):
        assert correctness.row_errors(TARGET.reference(args, config).value, Expected(expected, 0)).max() < most


def test_scales_and_rows_spread_over_16x():
    args = TARGET.inputs(Case(64, "uniform"), site())
    for values in (args.w1_scale, args.x.float().norm(dim=1)):
        assert values.max() / values.min() >= 16


@pytest.mark.parametrize("row", [[torch.nan, 1.0], [torch.inf, 1.0], [1.0, 1.1]])
def test_one_bad_row_among_many_fails(row):
    result = torch.ones(1000, 2)
    result[7] = torch.tensor(row)
    with pytest.raises(correctness.WrongResultError, match=r"1 of 1000 rows.*row 7"):
        correctness.check(result, Expected(torch.ones(1000, 2), 0.01))


def test_a_zero_row_must_be_exactly_zero():
    assert correctness.check(torch.zeros(1, 2), Expected(torch.zeros(1, 2), 0.01)) == 0
    with pytest.raises(correctness.WrongResultError):
        correctness.check(torch.full((1, 2), 1e-6), Expected(torch.zeros(1, 2), 0.01))


def test_a_repeat_must_have_the_same_bits():
    first = torch.ones(4, 2)
    correctness.check_same_bits(first.clone(), first)
    with pytest.raises(correctness.WrongResultError, match="changed 8 values"):
        correctness.check_same_bits(first.nextafter(2 * first), first)


def test_poison_fills_outputs_and_scratch():
    with correctness.Poison():
        floats, small = torch.empty(3), torch.zeros(1).new_empty((3,), dtype=torch.float8_e4m3fn)
        whole = torch.empty_like(floats, dtype=torch.int32)
    assert floats.isnan().all() and small.float().isnan().all() and (whole == -1).all()


@pytest.mark.parametrize(
    ("layer", "mistake"),
    [
        ({"swiglu_limit": 10}, {"swiglu_limit": None}),
        ({"swiglu_limit": 10}, {"swiglu_limit": 7}),
        ({"activation": "swigluoai"}, {"activation": "silu"}),
        ({"activation": "swiglustep"}, {"activation": "silu"}),
        ({"activation": "gelu"}, {"activation": "silu"}),
    ],
    ids=str,
)
def test_the_inputs_tell_one_activation_from_another(layer, mistake):
    problem = MoEProblem(4, 256, 128, 2, "bf16", **layer)
    args = MoETarget(problem).inputs(Case(32, "uniform"), site())
    wrong = reference(MoEProblem(4, 256, 128, 2, "bf16", **layer | mistake), args)
    with pytest.raises(correctness.WrongResultError):
        correctness.check(wrong.value, reference(problem, args))


@pytest.mark.parametrize("name", ["w1_bias", "w2_bias"])
def test_catches_a_bias_that_was_left_out(name):
    problem = MoEProblem(4, 256, 128, 2, "bf16", bias=True)
    args = MoETarget(problem).inputs(Case(32, "uniform"), site())
    with pytest.raises(correctness.WrongResultError):
        correctness.check(
            reference(problem, args._replace(**{name: 0 * getattr(args, name)})).value, reference(problem, args)
        )
