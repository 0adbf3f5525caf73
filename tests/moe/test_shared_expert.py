"""A shared expert that runs in the routed experts' launches."""

from dataclasses import replace

import pytest
import torch

import autotune
from autotune import Case, MoEProblem, MoETarget
from autotune.measure import correctness
from autotune.moe.config import DirectConfig, TiledConfig
from autotune.moe.shared_expert import SharedExpert, has_room, moe_with_shared_expert
from tests.moe.test_flashinfer_layout import in_turns
from tests.support import site, store

HALF, FP8 = MoEProblem(4, 200, 96, 3), MoEProblem(4, 256, 128, 3, "fp8", (128, 128))
STEPS = DirectConfig(True, 16, 128, down_block_n=32, down_block_k=64)  # Each launch takes two steps of inputs.
AT_ONCE = DirectConfig(False, 32, 256, down_block_n=64, down_block_k=128, together=True)
NAMES = "x", "w1", "w2", "topk_weights", "topk_ids", "w1_scale", "w2_scale"


def layer(problem, home, config=STEPS):
    """Returns the arguments of a token, a shared expert, and what the routed and the shared experts give."""
    store(home, problem, {1: config})
    routed, alone = MoETarget(problem), MoETarget(replace(problem, experts=1, topk=1))
    args = routed.inputs(Case(1, "uniform"), site())
    own = alone.inputs(Case(1, "uniform"), site(1))._replace(x=args.x)
    own.topk_weights.fill_(1)
    tensors = (None if each is None else each[0] for each in (own.w1, own.w2, own.w1_scale, own.w2_scale))
    named = {name: getattr(args, name) for name in NAMES} | {"block_shape": problem.block_shape}
    expert = SharedExpert(*tensors, problem.block_shape)
    return named, expert, routed.reference(args, config), alone.reference(own, config)


@pytest.mark.parametrize("config", [STEPS, AT_ONCE], ids=["steps", "at once"])
@pytest.mark.parametrize("problem", [HALF, FP8], ids=["bf16", "fp8"])
def test_its_row_comes_apart_from_theirs(problem, config, home):
    named, expert, routed, shared = layer(problem, home, config)
    row = moe_with_shared_expert(expert, out := torch.empty_like(named["x"]), **named)
    correctness.check(out, routed)
    correctness.check(row, shared)


def test_with_a_scale_its_gated_row_is_added_to_theirs_and_may_replace_the_token(home):
    named, expert, *_ = layer(HALF, home)
    x, out = named["x"], torch.empty_like(named["x"])
    gate = (-x[0] / x.float().square().sum()).to(x.dtype)  # Its product with the token is -1.
    row = moe_with_shared_expert(expert, out, **named)
    expected = 2.5 * out.float() + row.float() * torch.tensor(-1.0).sigmoid()
    flashinfers = {**named, "w1": in_turns(named["w1"]), "layout": "flashinfer"}
    assert moe_with_shared_expert(expert._replace(gate=gate), x, **flashinfers, scale=2.5) is x
    assert (x - expected).norm() < 0.01 * expected.norm() < 0.1 * row.norm()


def test_it_runs_for_a_token_that_has_no_routed_expert(home):
    named, expert, _, shared = layer(HALF, home)
    named["topk_ids"].fill_(-1)
    correctness.check(moe_with_shared_expert(expert, torch.empty_like(named["x"]), **named, scale=1.0), shared)


def test_an_expert_of_another_shape_is_refused(home):
    named, expert, *_ = layer(HALF, home)
    narrow = expert._replace(w1=expert.w1[:64], w2=expert.w2[:, :32])
    with pytest.raises(autotune.InputError, match="cannot take this shared expert"):
        moe_with_shared_expert(narrow, torch.empty_like(named["x"]), **named)


def test_only_the_direct_kernels_for_plain_weights_have_room(home):
    others = replace(FP8, bias=True), MoEProblem(4, 256, 128, 3, "mxfp4")
    for problem in (FP8, *others):
        store(home, problem, {1: DirectConfig()})
    store(home, HALF, {1: TiledConfig()})
    assert has_room(FP8) and not any(map(has_room, (HALF, *others)))
