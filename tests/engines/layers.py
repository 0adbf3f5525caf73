"""What the checks of the engines' layers share."""

from functools import partial
from importlib import import_module
from pkgutil import resolve_name

from autotune.engines import fallback, plugin
from autotune.engines.baseline import layer_on
from autotune.measure.bench import Bench
from autotune.registry import OPERATIONS
from autotune.store.loader import Loader
from tests.support import DEVICE


def forget_plugin(monkeypatch):
    """Nothing is compiled ahead, since the interpreter would take long over the largest sizes."""
    plugin._choice.cache_clear()
    plugin._installed.clear()
    fallback.forget_reasons()
    monkeypatch.setattr("autotune.engines.choosing.Choice.sizes_to_warm", lambda self, largest: [])


def install(engine, switch):
    """As a server that was started with this switch does."""
    started = plugin.Plugin(engine, switch)
    assert [started.install(hook) for hook in started.hooks()] == [None] * len(started.hooks())


def checked(engine, problem, name, flag="", size=2):
    """Returns why this back end fails the check that `autotune compare` makes, or None."""
    target = OPERATIONS[problem.op].target(problem).on(partial(layer_on, engine, name=name, flag=flag))
    config = Loader(problem, DEVICE).serve(size).config
    return Bench(target, DEVICE, 0, size).record(config, size, is_graphed=problem.op != "varlen")


def launched_sizes(monkeypatch):
    """A list that gets the tokens of each launch of our MoE kernel."""
    from autotune.moe import op

    sizes, launch = [], op.launch
    monkeypatch.setattr("autotune.runtime.launch_cache._current_gpu", lambda tensor: None)
    monkeypatch.setattr(
        op, "launch", lambda p, args, *rest, **named: (sizes.append(len(args.x)), launch(p, args, *rest, **named))[1]
    )
    return sizes


def hooks_of(engine):
    return plugin.Plugin(engine, plugin.Switch(is_measured=True)).hooks()


def each_need(engine):
    return list(dict.fromkeys(need for hook in hooks_of(engine) for need in hook.needs))


def assert_only_its_hooks_go_off(engine, need, monkeypatch, caplog):
    """Takes the needed name out of the real engine, and starts the plugin."""
    for hook in hooks_of(engine):
        import_module(hook.module)  # The engine's own modules would not load without the name either.
    module, _, path = need.name.partition(":")
    *owners, member = path.split(".")
    owner = resolve_name(f"{module}:{'.'.join(owners)}")
    if need.parameters is None:
        monkeypatch.delattr(owner, member)
    else:
        monkeypatch.setattr(owner, member, lambda self, something_new: None)
    monkeypatch.setenv(engine.switch, "1")
    plugin.start_plugin(engine)
    off = [hook for hook in hooks_of(engine) if any(f"{each.name}.".startswith(f"{need.name}.") for each in hook.needs)]
    assert plugin._installed == set(hooks_of(engine)) - set(off)
    lines = [line for line in caplog.messages if line.startswith("autotune:")]
    assert len(lines) == len(off) and all(
        hook.what in line and path in line for hook, line in zip(off, lines, strict=True)
    )
