"""The GEMMs in Gluon: on a Hopper GPU, or else in `gluon_on_cpu.py`."""

from dataclasses import replace

import pytest
import torch

from autotune import Case, MoEProblem, MoETarget
from autotune.measure import correctness
from autotune.moe.config import HopperConfig
from tests.compat.gluon_on_cpu import hopper_or_its_model
from tests.support import H100, site

LAYERS = {
    "bf16": (MoEProblem(5, 256, 128, 1, activation="swigluoai", bias=True), HopperConfig(up_group=4)),
    "fp8": (MoEProblem(5, 512, 256, 1, "fp8"), HopperConfig(sort_programs=2, down_group=2)),
    "fp8-tensor": (MoEProblem(5, 256, 128, 1, "fp8", scales="tensor", bias=True), HopperConfig(False, 1)),
}


def assert_right(problem, args, config, device):
    with correctness.Poison():
        result = MoETarget(problem).launch(args, config, device)
    correctness.check(result, MoETarget(problem).reference(args, config))


@pytest.mark.parametrize(("problem", "config"), LAYERS.values(), ids=LAYERS)
def test_loads_on_both_sides_of_a_warp_groups_rows_and_of_a_tile(problem, config, monkeypatch):
    device, loads = hopper_or_its_model(monkeypatch), torch.tensor([1, 64, 0, 65, 129, 3])  # the last is no expert
    args = MoETarget(problem).inputs(Case(int(loads.sum()), "uniform"), site())
    args.topk_ids[:, 0] = torch.repeat_interleave(loads)[torch.randperm(len(args.x))]
    assert_right(problem, args, config, replace(device, processors=2))


def test_several_choices_and_tensors_that_it_cannot_copy(monkeypatch):
    device, problem = hopper_or_its_model(monkeypatch), MoEProblem(2, 256, 128, 2, "fp16", global_experts=3)
    args = MoETarget(problem).inputs(Case(9, "padded"), site())
    assert_right(problem, args, HopperConfig(), device)
    assert_right(problem, args._replace(w2=args.w2.mT.contiguous().mT), HopperConfig(), device)


@pytest.mark.parametrize(
    "changes", [{"hidden": 384}, {"ungated": True}, {"dtype": "mxfp4"}, {"dtype": "fp8", "block_shape": (64, 64)}]
)
def test_what_it_cannot_run_is_refused(changes, use_triton):
    use_triton("3.8")
    assert MoEProblem().obstacle(HopperConfig(), H100) is None
    assert "the structure hopper needs" in MoEProblem(**changes).obstacle(HopperConfig(), H100)
