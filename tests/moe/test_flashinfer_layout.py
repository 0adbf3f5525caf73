"""`fused_moe` on a w1 in FlashInfer's order."""

import pytest
import torch

import autotune
from autotune import Case, MoEProblem, MoETarget
from autotune.measure import correctness
from autotune.moe.config import DirectConfig, HopperConfig, TiledConfig
from autotune.moe.kernels.launch import launch
from tests.compat.gluon_on_cpu import hopper_or_its_model
from tests.support import DEVICE, site

CONFIGS = {
    "default": None,
    "direct": DirectConfig(up_block_n=64, down_block_n=64),
    "tiled": TiledConfig(up_block_n=64),
    "narrow": TiledConfig(up_block_n=16, up_paired=True, up_tma=True),
    "tma": TiledConfig(up_block_n=64, up_tma=True, up_swap=True),
    "paired": TiledConfig(up_block_n=64, up_paired=True),
    "paired-tma": TiledConfig(64, up_block_n=64, up_paired=True, up_tma=True),
}


def in_turns(w1):
    gate, up = w1.unflatten(1, (2, -1, 32)).unbind(1)
    return torch.stack([up, gate], 2).view_as(w1)


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_each_way_to_read_the_weights(config):
    target = MoETarget(MoEProblem(3, 128, 96, 2, activation="gelu_tanh"))
    if config and (obstacle := target.problem.obstacle(config, DEVICE)):
        pytest.skip(obstacle)
    args = target.inputs(Case(5, "uniform"), site())
    step = args.x, in_turns(args.w1), args.w2, args.topk_weights, args.topk_ids
    result = autotune.fused_moe(*step, activation="gelu_tanh", layout="flashinfer", config=config)
    correctness.check(result, target.reference(args, config))


def test_in_gluon(monkeypatch):
    device, target = hopper_or_its_model(monkeypatch), MoETarget(MoEProblem(3, 256, 256, 2))
    args = target.inputs(Case(9, "uniform"), site())
    result = torch.empty_like(args.x)
    launch(target.problem, args._replace(w1=in_turns(args.w1)), HopperConfig(), result, device, turn=32)
    correctness.check(result, target.reference(args, HopperConfig()))


@pytest.mark.parametrize(("width", "layout", "words"), [(48, "flashinfer", "32 divides"), (64, "marlin", "plain or")])
def test_what_has_no_such_layout_is_refused(width, layout, words):
    args = MoETarget(MoEProblem(3, 64, width, 2)).inputs(Case(1, "uniform"), site())
    with pytest.raises(autotune.InputError, match=f"layout.*{words}"):
        autotune.fused_moe(*args[:5], layout=layout)
