"""`autotune.autotune`, and the `run` that takes the place of Triton's."""

import math
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import wrapt

from autotune.compat import dynamo, kernel_steps  # noqa: F401 (the latter mends the interpreter)
from autotune.compat.kernels import innermost, is_interpreted
from autotune.compat.tuner import Autotuner, has_own_hooks, hooks_of, is_refusal, publish, tritons_run
from autotune.decorator import modes
from autotune.decorator.call import Call
from autotune.decorator.chooser import Chooser
from autotune.decorator.options import Options, Rounding
from autotune.decorator.signals import passing_signals_on
from autotune.errors import InputError, summary
from autotune.problem import Value

_PLAIN = Options()
_lock = (
    threading.RLock()
)  # Triton's tuner keeps a call's arguments in itself, and two tunings would disturb each other.


def _renew_lock() -> None:
    """A thread that held it does not exist in a forked child."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def _locked(tuner: Any) -> AbstractContextManager[Any]:
    """A hook of the program's may wait for another thread that is tuning too."""
    return nullcontext() if has_own_hooks(tuner) else _lock


def _has_choice(tuner: Any) -> bool:
    return len(tuner.configs) > 1 or (isinstance(tuner, Tuner) and tuner.options.reference is not None)


def _key(tuner: Any, named: Mapping[str, Any]) -> tuple[Any, ...]:
    """Makes the key as Triton does, since programs read and fill `cache`."""
    dtypes = [str(each.dtype) for each in named.values() if hasattr(each, "dtype")]
    return (*[named[name] for name in tuner.keys if name in named], *dtypes)


def run(self: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():  # the launch was left out of the graph
        return _run_uncompiled(self, *args, **kwargs)
    named = dict(zip(self.arg_names, args, strict=False))
    named.update(kwargs)
    config = self.cache.get(key := _key(self, named)) if _has_choice(self) else self.configs[0]
    if config is not None:
        return _launch(self, config, named, args, kwargs)
    call = Call(self, args, kwargs)
    while True:
        with _locked(self), passing_signals_on():
            config, is_stored = _settle(call, key)
        if config is None:
            with _locked(self):
                return tritons_run(self, args, kwargs)
        try:
            return _launch(self, config, named, args, kwargs)
        except Exception as error:
            if not (is_stored and is_refusal(error)):
                raise
            _chooser(self).warn(f"has a stored config that does not launch ({summary(error)}), so another is chosen.")
            self.cache.pop(key, None)
            call = replace(call, refused=(*call.refused, config))


def _launch(tuner: Any, config: Any, named: dict[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    tuner.best_config = config
    meta = config.all_kwargs()
    if config.pre_hook is not None:
        config.pre_hook({**named, **meta})
    return tuner.fn.run(*args, **kwargs, **meta)


_run_uncompiled = dynamo.never_compiled(run)


def _chooser(tuner: Any) -> Chooser:
    if "_chooser" not in vars(tuner):
        tuner._chooser = Chooser(tuner, tuner.options if isinstance(tuner, Tuner) else _PLAIN)
    return tuner._chooser


def _is_ours_to_tune(tuner: Any) -> bool:
    return isinstance(tuner, Tuner) or modes.mode() in ("tune", "retune")


def _is_lone(call: Call) -> bool:
    return len(call.configs) == 1 and not (isinstance(call.tuner, Tuner) and call.tuner.options.reference)


def _may_communicate(tuner: Any) -> bool:
    """Hooks that wait for other ranks need every rank to time every config, whatever its own files hold."""
    distributed = torch.distributed
    has_ranks = distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
    return has_ranks and hooks_of(tuner).do_bench is not None and has_own_hooks(tuner)


def _settle(call: Call, key: tuple[Any, ...]) -> tuple[Any, bool]:
    """Returns the config for a key that is not in `cache`, and whether it is a stored one.

    A config of None leaves the call to Triton's tuner.
    """
    tuner, chooser = call.tuner, _chooser(call.tuner)
    if key in tuner.cache or _is_lone(call):
        return tuner.cache.setdefault(key, call.configs[0]), False
    if call.kwargs.get("warmup"):  # It only compiles, and its tensors may be stand-ins.
        config = chooser.find(call).config
        for each in () if config else call.configs[1:]:
            tuner.fn.run(*call.args, **call.kwargs, **each.all_kwargs())
        return config or call.configs[0], False
    if _may_communicate(tuner):
        chooser.warn("has a do_bench that may wait for other ranks. So Triton's own tuner takes it, unchecked.")
        return None, False
    is_capturing = not call.device.is_interpreter and torch.cuda.is_current_stream_capturing()
    is_sound = partial(chooser.matches_reference, call)
    found = chooser.find(call) if is_capturing else chooser.find(call, is_sound)
    if found.config is not None:
        tuner.cache[key] = found.config
        time_ms = found.time_us / 1e3 if isinstance(found.time_us, float | int) else 0.0
        publish(tuner, key, {**dict.fromkeys(call.configs, math.inf), found.config: time_ms}, None)
    elif not modes.is_online():
        tuner.cache[key] = chooser.first(call, found.wanted, f"{modes.ONLINE} is 0")
        publish(tuner, key, dict.fromkeys(call.configs, math.inf), None)
    elif not _is_ours_to_tune(tuner):
        chooser.note(call, found.wanted)
        return None, False
    elif is_capturing:
        return chooser.first(call, found.wanted, "a CUDA graph is being captured"), False
    else:
        _tune(call, key, found.wanted)
    config = tuner.cache[key]
    is_timed_by_triton = not tuner.cache_results or (found.config is None and modes.is_online())
    if is_timed_by_triton and len(call.configs) > 1:  # Where Triton would have timed, it would also have zeroed.
        tuner.pre_hook({**call.named, **call.kwargs, **config.all_kwargs()}, reset_only=True)
    return config, found.config is not None


def _tune(call: Call, key: tuple[Any, ...], wanted: Any) -> Any:
    """Leaves the winner in the tuner's `cache`, and returns it. Another process may have found it meanwhile."""
    tuner, chooser = call.tuner, _chooser(call.tuner)
    started = time.monotonic()
    with chooser.alone(call, wanted):
        config = chooser.find(call, partial(chooser.matches_reference, call)).config
        times_ms: Mapping[Any, float] = {config: 0.0}
        if config is None:
            result = chooser.tune(call, wanted)
            config, times_ms = result.config, result.times_ms
    tuner.cache[key] = config
    publish(tuner, key, times_ms, time.monotonic() - started)
    return config


def _config_for(traced: dynamo.TracedCall) -> Any:
    """Returns the one config that `torch.compile` gets. None leaves the kernel as it is."""
    tuner = traced.tuner
    if not (isinstance(tuner, Autotuner) and (isinstance(tuner, Tuner) or modes.mode())):
        return None
    config = None
    with _locked(tuner), passing_signals_on():
        if _has_choice(tuner):
            call, chooser = Call(tuner, *traced.fake_arguments()), _chooser(tuner)
            key = tuple(map(dynamo.hinted, _key(tuner, call.named)))
            config, wanted = (call.configs[0], None) if _is_lone(call) else chooser.find(call)[:2]
            if config is None and key in tuner.cache and tuner.cache[key] in call.configs:
                config = tuner.cache[key]
            if config is None and not modes.is_online():
                config = chooser.first(call, wanted, f"{modes.ONLINE} is 0")
            elif config is None and not _is_ours_to_tune(tuner):
                chooser.note(call, wanted)
            elif config is None and (real := traced.real_arguments()):
                config = _tune(Call(tuner, *real), key, wanted)
            elif config is None and traced.may_run_eagerly:
                traced.run_eagerly("autotune has yet to check this kernel's configs, which takes a real call")
            elif config is None:
                config = chooser.first(call, wanted, "torch.compile met it before any eager call")
    if is_interpreted(tuner) and traced.may_run_eagerly:
        traced.run_eagerly("an interpreted kernel cannot be compiled")
    return config


@cache
def watch_the_compiler() -> None:
    wrapt.register_post_import_hook(lambda module: dynamo.intercept(module, _config_for), modes.TRACER)


class Tuner(Autotuner):
    """`configs` has the listed ones, and then those of the space."""

    run = run

    def __init__(self, fn: Any, listed: Sequence[Any], options: Options, **tritons: Any) -> None:
        options.require_valid(innermost(fn).fn.__name__, fn.arg_names, tritons["key"])
        super().__init__(fn, fn.arg_names, [*listed, *options.configs()], **tritons)
        self.listed, self.options = listed, options
        watch_the_compiler()


def autotune(
    configs: Sequence[Any] = (),
    key: Sequence[str] = (),
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    warmup: int | None = None,
    rep: int | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
    *,
    space: Mapping[str, Sequence[Value]] | None = None,
    trials: int | None = None,
    buckets: Sequence[str] | Mapping[str, Rounding] = (),
    ignore: Sequence[str] = (),
    reference: Callable[..., Any] | None = None,
    tolerance: float | None = None,
    folder: str | os.PathLike[str] | None = None,
    timeout_s: float | None = None,
) -> Callable[[Any], Tuner]:
    """`triton.autotune`, with all its arguments. Each config's result is checked in a worker, and winners are stored.

    Args:
        space: The values of arguments, and of `num_warps` and the like, to search with Optuna. It adds to `configs`.
        trials: How many configs of the space to try; by default 120.
        buckets: Sizes of the key that are rounded up to a power of two, so that a new length is not tuned again.
            A dict gives each its own sizes, or a function. Only a `reference` checks a bucket's further sizes.
        ignore: Tensors that are not compared: scratch, and outputs that rightly depend on the config.
        reference: Takes any of the call's arguments by name, as copies. It writes the right result into them, or
            returns it: a tensor, several, or a dict by argument. Without one, the largest group that agrees is right.
        tolerance: The relative error allowed, in place of that of each dtype.
        folder: Where winners are read first, and written: for example, one in your repository.
        timeout_s: After this long, a config that is running counts as hung.
    """
    if hasattr(configs, "arg_names"):
        raise InputError("autotune.autotune needs arguments. Write @autotune.autotune(configs=[...], key=[...]).")
    names = [buckets] if isinstance(buckets, str) else buckets
    options = Options(
        space=space or {},
        trials=trials,
        buckets=names if isinstance(names, Mapping) else dict.fromkeys(names),
        ignore=[ignore] if isinstance(ignore, str) else ignore,
        reference=reference,
        tolerance=tolerance,
        folder=folder,
        timeout_s=timeout_s,
    )

    def decorate(fn: Any) -> Tuner:
        if not hasattr(fn, "arg_names"):
            raise InputError(f"{getattr(fn, '__name__', fn)} is no kernel. Put @triton.jit below @autotune.autotune.")
        return Tuner(
            fn,
            list(configs or ()),
            options,
            key=key,
            reset_to_zero=reset_to_zero,
            restore_value=restore_value,
            pre_hook=pre_hook,
            post_hook=post_hook,
            prune_configs_by=prune_configs_by,
            warmup=warmup,
            rep=rep,
            use_cuda_graph=use_cuda_graph,
            do_bench=do_bench,
            cache_results=cache_results,
        )

    return decorate
