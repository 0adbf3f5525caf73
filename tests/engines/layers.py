"""What the checks of the engines' layers share."""

from functools import partial

from autotune.engines import declining
from autotune.engines.choosing import Choice, choice_for
from autotune.measure.bench import Bench
from autotune.registry import OPERATIONS
from autotune.store.loader import Loader
from tests.support import DEVICE


def forget_choices(monkeypatch):
    choice_for.cache_clear()
    declining.forget_reasons()
    monkeypatch.setattr(Choice, "compiles_ahead", False)


def checked(engine, problem, name, flag="", size=2):
    """Why this back end fails the check that `autotune compare` makes, or None."""
    target = OPERATIONS[problem.op].target(problem.shape()).on(partial(engine.layers().backend, name=name, flag=flag))
    config = Loader(problem, DEVICE).serve(size).config
    return Bench(target, DEVICE, 0, size).record(config, size, is_graphed=problem.op != "varlen")


def launched_sizes(monkeypatch):
    """A list that gets the tokens of each launch of our MoE kernel."""
    from autotune.moe import op

    sizes, launch = [], op.launch
    monkeypatch.setattr("autotune.runtime.launch_cache._current_gpu", lambda tensor: None)
    monkeypatch.setattr(op, "launch", lambda p, args, *rest: (sizes.append(len(args.x)), launch(p, args, *rest))[1])
    return sizes
