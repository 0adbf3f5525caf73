"""A new operation is one package and a line in the registry. Its hook is one folder and a line in an engine."""

import json
import sys
from dataclasses import dataclass
from typing import Annotated

import pytest
import torch
import typer

import autotune
from autotune.cli import operations
from autotune.engines import plugin
from autotune.engines.integration import Hook, Integration
from autotune.engines.interfaces import Need
from autotune.engines.steps import Part, Steps
from autotune.models.split import share
from autotune.operation import Operation
from autotune.registry import ENGINES, HOSTS, OPERATIONS
from tests.support import store_choice

MODEL = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 512}


@dataclass(frozen=True)
class ToyConfig(autotune.Config):
    block: int = autotune.one_of(16, 32, default=16)


@dataclass(frozen=True)
class ToyProblem(autotune.Problem):
    op, structures, buckets = "toy", (ToyConfig,), (1, 8)
    width: int


@dataclass(frozen=True)
class ToyTarget(autotune.Target):
    problem: ToyProblem

    def inputs(self, case, site):
        return site.randn(case.size, self.problem.width, label=case)

    def launch(self, inputs, config, device):
        return 2 * inputs

    def reference(self, inputs, config):
        return autotune.Expected(2 * inputs, 1e-6)


@dataclass(frozen=True)
class ToyFlags:
    """Tune the toy."""

    width: Annotated[int | None, typer.Option()] = None


class Toy(Operation):
    name, layer_name, function, flags, problem = "toy", "the toy layer", "toy", ToyFlags, ToyProblem

    def samples(self):
        return {ToyProblem(8): [1]}

    def layers(self, model, flags):
        return [ToyProblem(flags.width or model.text["vocab_size"])]

    def problems(self, layer, split):
        return [ToyProblem(share("the toy's width", layer.width, split.tp))]

    def target(self, problem, flags=None):
        return ToyTarget(problem)


class ToySteps(Steps):
    title = "The toy layer"

    def parts(self, step):
        return {None: Part(self.plugin.choice(ToyProblem(step.shape[1]), "THEIRS"), 8)}

    def warm_up(self, key, step, sizes):
        self.warmed = sizes

    def run(self, step):
        return 2 * step if self.choices[None].is_ours(len(step)) else None


def install(started):
    """This makes the test's module the toy's hook."""
    sys.modules[__name__].steps = ToySteps(started)


TOY = Toy()
INTEGRATION = Integration(
    [TOY],
    lambda operation, layer, server: operation.problems(layer, server.split),
    [Hook("its own toy", __name__, [Need("json:loads")])],
)


@pytest.fixture
def plan(monkeypatch, tmp_path, run):
    monkeypatch.setitem(OPERATIONS, TOY.name, TOY)
    (tmp_path / "config.json").write_text(json.dumps(MODEL))

    def plan(host):
        code, printed, said = run(f"model {tmp_path} --engine {host} --dry-run --json --device-name 'NVIDIA H200'")
        assert code == 0, said
        return json.loads(printed)

    return plan


def toys(planned):
    return [each["width"] for each in planned["problems"] if each["op"] == "toy"]


def test_it_is_planned_for_model_code(plan):
    assert toys(plan("native")) == [512]


def test_it_has_a_command(monkeypatch, capsys):
    monkeypatch.setitem(OPERATIONS, TOY.name, TOY)
    app = typer.Typer()
    app.command()(operations.command_of("toy"))
    app(["--width", "96", "--tp", "2", "--dry-run", "--json"], standalone_mode=False)
    assert toys(json.loads(capsys.readouterr().out)) == [48]


@pytest.mark.parametrize("host", HOSTS)
def test_a_host_without_an_integration_leaves_it_out_and_plans_the_rest(host, plan, monkeypatch):
    planned = plan(host)
    (left_out,) = (each for each in planned["left_out"] if each["what"] == TOY.layer_name)
    assert HOSTS[host].title in left_out["why"] and not toys(planned)
    monkeypatch.delitem(OPERATIONS, TOY.name)
    assert plan(host)["problems"] == planned["problems"]


@pytest.mark.parametrize("host", HOSTS)
def test_one_line_in_a_host_has_it_planned(host, plan, monkeypatch):
    monkeypatch.setattr(type(HOSTS[host]), "integrations", (*HOSTS[host].integrations, INTEGRATION))
    assert toys(plan(host)) == [512]


@pytest.mark.parametrize("engine", ENGINES.values(), ids=list(ENGINES))
def test_its_hook_is_installed_and_serves_the_sizes_that_it_won(engine, home, monkeypatch, caplog):
    monkeypatch.setattr(type(engine), "integrations", [INTEGRATION])
    monkeypatch.setattr(type(engine), "common_hooks", ())
    monkeypatch.setattr(type(engine), "version", lambda self: "9.0")
    monkeypatch.setattr(type(engine), "plugin_obstacle", lambda self: None)
    monkeypatch.setattr(plugin, "_installed", set())
    monkeypatch.setenv(engine.switch, "1")
    store_choice(home, ToyProblem(4), "THEIRS", {1: 5, 8: 20}, engine.name)
    plugin.start_plugin(engine)
    steps = sys.modules[__name__].steps
    assert steps.serve(torch.ones(1, 4)).tolist() == [[2] * 4] and steps.serve(torch.ones(8, 4)) is None
    assert steps.warmed == [1]
    assert caplog.messages == [
        f"autotune: toy (width 4) runs on our kernel at 1 to 4 tokens, and on {engine.title}'s THEIRS elsewhere."
    ]
