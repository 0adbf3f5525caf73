"""`autotune.autotune`, and the `run` that takes the place of Triton's."""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
import wrapt

from autotune.compat import dynamo, kernel_steps  # noqa: F401 (the latter mends the interpreter)
from autotune.compat.kernels import innermost, is_interpreted
from autotune.compat.tuner import Autotuner, publish, tritons_run
from autotune.decorator import modes
from autotune.decorator.call import Call
from autotune.decorator.chooser import Chooser
from autotune.decorator.options import Options, Rounding
from autotune.errors import InputError
from autotune.problem import Value

_PLAIN = Options()
_lock = threading.RLock()  # Triton's tuner keeps a call's arguments in itself


def _has_choice(tuner: Any) -> bool:
    return len(tuner.configs) > 1 or (isinstance(tuner, Tuner) and tuner.options.reference is not None)


def _key(tuner: Any, named: Mapping[str, Any]) -> tuple[Any, ...]:
    """As Triton makes it, since programs read and fill `cache`."""
    dtypes = [str(each.dtype) for each in named.values() if hasattr(each, "dtype")]
    return (*[named[name] for name in tuner.keys if name in named], *dtypes)


def run(self: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():  # the launch was left out of the graph
        return _run_uncompiled(self, *args, **kwargs)
    named = dict(zip(self.arg_names, args, strict=False))
    named.update(kwargs)
    config = self.cache.get(key := _key(self, named)) if _has_choice(self) else self.configs[0]
    if config is None and (config := _settle(Call(self, args, kwargs), key)) is None:
        with _lock:
            return tritons_run(self, args, kwargs)
    self.best_config, meta = config, config.all_kwargs()
    if config.pre_hook is not None:
        config.pre_hook({**named, **meta})
    return self.fn.run(*args, **kwargs, **meta)


_run_uncompiled = dynamo.never_compiled(run)


def _chooser(tuner: Any) -> Chooser:
    if "_chooser" not in vars(tuner):
        tuner._chooser = Chooser(tuner, tuner.options if isinstance(tuner, Tuner) else _PLAIN)
    return tuner._chooser


def _is_ours_to_tune(tuner: Any) -> bool:
    return isinstance(tuner, Tuner) or modes.mode() in ("tune", "retune")


def _is_lone(call: Call) -> bool:
    return len(call.configs) == 1 and not (isinstance(call.tuner, Tuner) and call.tuner.options.reference)


def _settle(call: Call, key: tuple[Any, ...]) -> Any:
    """The config for a key that is not in `cache`. None leaves the call to Triton's tuner."""
    tuner, chooser = call.tuner, _chooser(call.tuner)
    with _lock:
        if key in tuner.cache or _is_lone(call):
            return tuner.cache.setdefault(key, call.configs[0])
        config, wanted = chooser.find(call)
        if call.kwargs.get("warmup"):  # it only compiles, and its tensors may be stand-ins
            for each in () if config else call.configs[1:]:
                tuner.fn.run(*call.args, **call.kwargs, **each.all_kwargs())
            return config or call.configs[0]
        is_reset = not tuner.cache_results  # where Triton would have timed, it would also have zeroed
        if config is None and not modes.is_online():
            config = chooser.nearest(call, wanted, f"{modes.ONLINE} is 0")
        elif config is None and not _is_ours_to_tune(tuner):
            chooser.note(call, wanted)
            return None
        elif config is None and not call.device.is_interpreter and torch.cuda.is_current_stream_capturing():
            return chooser.nearest(call, wanted, "a CUDA graph is being captured")
        elif config is None:
            config, is_reset = _tuned(call, key, wanted), True
        tuner.cache[key] = config
        if is_reset and len(call.configs) > 1:
            tuner.pre_hook({**call.named, **call.kwargs, **config.all_kwargs()}, reset_only=True)
        return config


def _tuned(call: Call, key: tuple[Any, ...], wanted: Any) -> Any:
    tuner, chooser, started = call.tuner, _chooser(call.tuner), time.monotonic()
    with chooser.alone(call, wanted):
        if (config := chooser.find(call)[0]) is None:
            result = chooser.tune(call, wanted)
            config = tuner.cache[key] = result.config
            publish(tuner, key, result.times_ms, time.monotonic() - started)
    return config


def _config_for(traced: dynamo.TracedCall) -> Any:
    """The one config that `torch.compile` gets. None leaves the kernel as it is."""
    tuner = traced.tuner
    if not (isinstance(tuner, Autotuner) and (isinstance(tuner, Tuner) or modes.mode())):
        return None
    config = None
    with _lock:
        if _has_choice(tuner):
            call, chooser = Call(tuner, *traced.fake_arguments()), _chooser(tuner)
            key = tuple(map(dynamo.hinted, _key(tuner, call.named)))
            config, wanted = (call.configs[0], None) if _is_lone(call) else chooser.find(call)
            if config is None and key in tuner.cache and tuner.cache[key] in call.configs:
                config = tuner.cache[key]
            if config is None and not modes.is_online():
                config = chooser.nearest(call, wanted, f"{modes.ONLINE} is 0")
            elif config is None and not _is_ours_to_tune(tuner):
                chooser.note(call, wanted)
            elif config is None and (real := traced.real_arguments()):
                config = _tuned(Call(tuner, *real), key, wanted)
            elif config is None and traced.may_run_eagerly:
                traced.run_eagerly("autotune has yet to check this kernel's configs, which takes a real call")
            elif config is None:
                config = chooser.nearest(call, wanted, "torch.compile met it before any eager call")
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
            A dict gives each its own sizes, or a function.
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
