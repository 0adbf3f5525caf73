import pytest
import torch

from autotune import MoEProblem, MoETarget
from autotune.measure.bench import Bench
from autotune.moe.config import TiledConfig
from autotune.target import Case, Expected
from tests.support import DEVICE

DEEPSEEK = MoEProblem(256, 7168, 256, 8, "fp8")


@pytest.mark.interpreter
@pytest.mark.parametrize(("up_block_ns", "rounds_made"), [((128,), 1), ((32, 64, 128), 2)])
def test_a_wide_layers_references_are_kept_between_trials_while_they_fit(up_block_ns, rounds_made, monkeypatch):
    bench, made = Bench(MoETarget(DEEPSEEK), DEVICE, 0, 8192), []

    def reference(tokens, config):
        made.append(tokens)
        return [Expected(torch.empty(tokens, DEEPSEEK.hidden, device="meta"), 0.01)]

    monkeypatch.setattr(bench, "_reference", reference)
    trials = [TiledConfig(up_block_n=block_n) for block_n in up_block_ns]
    for config in trials * 2:
        for tokens in DEEPSEEK.buckets:
            bench._expected(Case(tokens, "uniform"), tokens, config)
    assert len(made) == rounds_made * len(trials) * len(DEEPSEEK.buckets)
