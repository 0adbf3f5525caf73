"""What would serve each layer of a plan, from the stored choices alone. It needs no GPU."""

from contextlib import suppress
from typing import Any

from autotune.comparing.advice import plugin_gain
from autotune.engines.choosing import Choice, wins_whole
from autotune.engines.engine import Engine
from autotune.planning.plan import ModelPlan
from autotune.planning.server import Server
from autotune.problem import Problem
from autotune.store import choices
from autotune.store.comparisons import backend_named


def choice_of(engine: Engine, problem: Problem, server: Server) -> Choice:
    """Without a GPU, the engine's default is taken to be what it was in the comparison."""
    default = ""
    if flag := server.backends.get(problem.op):
        default = backend_named({}, flag)
        with suppress(choices.NoChoiceError):
            default = choices.find(problem, server.device.name, engine.software(problem), None).baseline(flag)
    return Choice(engine, problem, server.device, default, is_forced=False)


def _row(choice: Choice, largest: int, command: str) -> dict[str, Any]:
    comparison, problem, takes_whole = choice.comparison, choice.problem, None
    if comparison and choice.default not in comparison.alternating:
        takes_whole = wins_whole([(choice, largest)])
    state, account = choice.status(largest, takes_whole, command)
    ours = [[low, high] for low, high, verdict in choice.spans(largest) if verdict == "wins"]
    return {
        "op": problem.op,
        **problem.described(),
        "state": state,
        "default": choice.default or None,
        "ours_at": ours if takes_whole is None else [[1, largest]] * takes_whole,
        "gain": comparison and plugin_gain(comparison, choice.default),
        "account": account,
    }


def layers_of(engine: Engine, plan: ModelPlan, command: str) -> list[dict[str, Any]]:
    """Returns a row for each problem. `command` is what fills a gap."""
    return [
        _row(choice_of(engine, target.problem, plan.server), max(buckets), command)
        for target, buckets in plan.compared.items()
    ]
