"""What we use of Triton's own tuner, beyond the arguments of `triton.autotune`."""

import math
import timeit
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from triton import knobs
from triton.compiler.errors import CompilationError
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError

from autotune.compat.kernels import innermost
from autotune.device import interpreting

__all__ = ["Autotuner", "Heuristics"]

Hook = Callable[..., Any] | None


class Hooks(NamedTuple):
    """The hooks that the user gave, and the tensors that Triton's own would zero and set back in their absence."""

    pre_hook: Hook = None
    post_hook: Hook = None
    do_bench: Hook = None
    zeroed: Sequence[str] = ()
    restored: Sequence[str] = ()


def tritons_run(tuner: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Launches as Triton's own tuner would."""
    _give_clock(tuner)
    return getattr(Autotuner, "tritons_run", Autotuner.run)(tuner, *args, **kwargs)


def hooks_of(tuner: Any) -> Hooks:
    return Hooks(
        pre_hook=tuner.pre_hook if tuner.user_defined_pre_hook else None,
        post_hook=tuner.post_hook if tuner.user_defined_post_hook else None,
        do_bench=tuner._do_bench,
        zeroed=() if tuner.user_defined_pre_hook else tuner.reset_to_zero,
        restored=() if tuner.user_defined_post_hook else tuner.restore_value,
    )


def has_own_hooks(tuner: Any) -> bool:
    """Tells whether the program's code runs while configs are timed. Triton makes its own `do_bench` for `rep`."""
    has_do_bench = tuner._do_bench is not None and not getattr(tuner._do_bench, "__module__", "").startswith("triton.")
    return bool(has_do_bench or tuner.user_defined_pre_hook or tuner.user_defined_post_hook)


def is_refusal(error: Exception) -> bool:
    """Tells whether a launch failed before it began, because its config does not compile or fit."""
    is_assertion = isinstance(error, InterpreterError) and "AssertionError" in str(error)
    return is_assertion or isinstance(error, CompilationError | OutOfResources | PTXASError)


def pruned(tuner: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    try:
        return list(tuner.prune_configs(kwargs))
    finally:
        tuner.nargs = None


def wall_clock(call: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
    """A `do_bench` for the interpreter, on which Triton's has no driver to ask."""
    return [1e3 * min(timeit.repeat(call, number=1, repeat=2))] * len(quantiles)


def tritons_times(tuner: Any, configs: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[float]:
    """In milliseconds, on the caller's own tensors."""
    _give_clock(tuner)
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    try:
        return [first_time(tuner._bench(*args, config=config, **kwargs)) for config in configs]
    finally:
        tuner.nargs = None


def _give_clock(tuner: Any) -> None:
    if interpreting() and tuner._do_bench is None:
        tuner.do_bench = wall_clock


def first_time(result: Any) -> float:
    """A `do_bench` gives one time, or the median and then other quantiles."""
    time = float(result[0] if isinstance(result, Sequence) else result)
    return math.inf if math.isnan(time) else time


def is_verbose() -> bool:
    return bool(knobs.autotuning.print)


def publish(tuner: Any, key: tuple[Any, ...], times_ms: Mapping[Any, float], seconds: float | None) -> None:
    """Leaves what Triton's tuner does after it has timed, and tells its listener. A stored winner took no seconds."""
    tuner.configs_timings = {config: [time] * 3 for config, time in times_ms.items()}
    tuner.bench_time = seconds or 0.0
    if (listener := getattr(knobs.autotuning, "listener", None)) is not None:
        listener(
            fn=innermost(tuner),
            key=key,
            best_config=tuner.cache[key],
            configs_timings=tuner.configs_timings,
            duration=seconds,
            cache_hit=seconds is None,
        )
