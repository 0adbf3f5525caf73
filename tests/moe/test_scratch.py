"""An engine lends the layer a block of `most_scratch_bytes`. In a smaller one, a call would allocate its own."""

import pytest
import torch

from autotune.moe.config import DirectConfig, TiledConfig
from autotune.moe.inputs import make_inputs
from autotune.moe.kernels import launch
from autotune.moe.problem import MoEProblem
from autotune.runtime.launching import LOG, Log
from autotune.target import Case, Site
from tests.support import DEVICE

LAYERS = [
    MoEProblem(256, 7168, 2048, 8, "fp8"),
    MoEProblem(512, 2048, 128, 10, "fp8", block_shape=(32, 32)),
    MoEProblem(8, 4096, 14336, 2),
    MoEProblem(128, 2880, 2880, 4, "mxfp4", activation="swigluoai", bias=True),
    MoEProblem(8, 4096, 14336, 2, "int4"),
]
CONFIGS = [DirectConfig(), TiledConfig(block_m=16, sort_programs=64, up_block_n=32)]


@pytest.mark.parametrize("tokens", [1, 512])
@pytest.mark.parametrize("problem", LAYERS, ids=str)
def test_the_bound_holds_for_each_structure_and_is_not_far_above(problem, tokens, monkeypatch):
    monkeypatch.setattr("autotune.compat.launcher.launch", lambda *given: None)
    args, taken = make_inputs(problem, Case(tokens, "uniform"), Site(DEVICE, torch.device("meta"))), []
    for config in CONFIGS:
        token = LOG.set(log := Log())
        try:
            launch.launch(problem, args, config, args.x, DEVICE)
        finally:
            LOG.reset(token)
        taken.append(sum(tensor.nbytes + 512 for tensor in log.scratch))
    assert max(taken) <= launch.most_scratch_bytes(problem, tokens) < 2 * max(taken) + (1 << 20)
