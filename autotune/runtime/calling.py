"""What lies between an operation's public function and its kernels.

A call goes through a custom op when torch.compile or autograd must see it, and else through the launch cache. Either
way it is then checked, given its config and its results, and launched. An operation supplies only its own checks.
"""

import inspect
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar, get_type_hints

import torch
from torch import Tensor

from autotune.device import Device
from autotune.problem import Problem
from autotune.runtime import launch_cache, serving
from autotune.runtime.checks import is_free_to_write, require_output
from autotune.runtime.serving import GivenConfig
from autotune.runtime.tracing import config_text

CallT = TypeVar("CallT", bound=tuple[Any, ...])
Result = tuple[Sequence[int], torch.dtype]  # the shape and the type of one of a call's results
_MOST_RESULTS = 3


class Checked(NamedTuple):
    """A call whose arguments have passed the operation's checks."""

    problem: Problem
    size: int  # the batch size, which chooses the config
    device: Device
    launch: Callable[..., None]  # takes a config, and then the tensors for the results
    can_write: Callable[[Tensor], bool]  # whether the kernels may write the first result straight to this tensor
    kind: str | None = None  # of batch, where the problem has configs by kind


def checked(problem: Problem, call: Any, launch: Callable[..., None], kind: str | None = None) -> Checked:
    """Describes a call whose kernels write contiguous results, and are started as `backend.OwnKernels` starts them."""
    device = serving.device_of(call._fields[0], call[0])

    def launch_call(config: Any, *results: Tensor) -> None:
        launch(problem, call, config, device, *results)

    return Checked(problem, len(call[0]), device, launch_call, lambda out: is_free_to_write(out, call), kind)


def _needs_custom_op(values: Sequence[object]) -> bool:
    """A custom op costs host time, which a plain eager call need not pay.

    With gradients on, it is needed: a backward pass then raises, where a bare launch would drop them silently.
    """
    if torch.compiler.is_compiling():
        return True
    if torch.is_grad_enabled():
        for value in values:  # A generator would add a microsecond to each call.
            if value is not None and getattr(value, "requires_grad", False):
                return True
    return False


def schema_of(call_type: type, writes: Sequence[str] = (), **further: Any) -> str:
    """A custom op takes the call's fields and then the further ones, and returns a list of results.

    torch cannot compile one that returns a list and also writes in place, so that returns a tuple of a fixed length.
    """
    types = {**get_type_hints(call_type), **further}
    parameter = partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = [parameter(name, annotation=kind) for name, kind in types.items()]

    def prototype() -> None: ...

    results = tuple[(Tensor,) * _MOST_RESULTS] if writes else list[Tensor]  # type: ignore[misc]
    prototype.__signature__ = inspect.Signature(parameters, return_annotation=results)  # type: ignore[attr-defined]
    return torch.library.infer_schema(prototype, mutates_args=writes)


def wrap(
    name: str,
    call_type: type[CallT],
    check: Callable[[CallT], Checked],
    results_of: Callable[[CallT], Sequence[Result]],
    cache_key: Callable[[CallT], tuple[Any, ...]] | None = None,
    before: Callable[[CallT], None] | None = None,
    writes: Sequence[str] = (),
) -> Callable[[CallT, GivenConfig, Tensor | None], Sequence[Tensor]]:
    """Returns the function that runs a call, given its config and its `out`, and returns its results.

    Args:
        name: The custom op's name, in the namespace `autotune`.
        call_type: A named tuple of values that a custom op can take. Its first field is a tensor.
        check: Checks a call. It must depend on nothing but the call.
        results_of: Describes a call's results. `out` stands for the first.
        cache_key: Gives what the launch cache is to know of a call, if that is less than all of it.
        before: Runs before each call's launches, also where the launch cache repeats them.
        writes: The fields of a call that its kernels change in place.
    """

    def allocate(call: CallT, result: Result) -> Tensor:
        shape, dtype = result
        return call[0].new_empty(shape, dtype=dtype)

    def check_and_launch(call: CallT, config: GivenConfig, out: Tensor | None) -> launch_cache.Results:
        checked = check(call)
        first, *others = results_of(call)
        if out is not None:
            require_output(out, *first, call[0].device)
        main = out if out is not None and checked.can_write(out) else allocate(call, first)
        results = main, *(allocate(call, other) for other in others)
        if len(main) > 0:

            def launch(chosen: Any) -> None:
                checked.launch(chosen, *results)

            serving.run(checked.problem, checked.size, checked.device, config, launch, checked.kind)
        return results

    def run_eagerly(call: CallT, config: GivenConfig, out: Tensor | None) -> launch_cache.Results:
        if before is not None:
            before(call)
        key = call if cache_key is None else cache_key(call)
        return launch_cache.run(call[0], (*key, config, out), partial(check_and_launch, call, config, out))

    def as_the_schema_says(results: Sequence[Tensor]) -> Sequence[Tensor]:
        blanks = (results[0].new_empty(0) for _ in range(len(results), _MOST_RESULTS))
        return (*results, *blanks) if writes else list(results)

    # This is opaque to torch.compile, so the config is chosen at each call, from the real batch size.
    @torch.library.custom_op(
        f"autotune::{name}", mutates_args=writes, schema=schema_of(call_type, writes, config=str | None)
    )
    def custom_op(*values: Any) -> Sequence[Tensor]:
        *fields, config = values
        return as_the_schema_says(run_eagerly(call_type(*fields), json.loads(config) if config else None, None))

    @custom_op.register_fake
    def _(*values: Any) -> Sequence[Tensor]:
        call = call_type(*values[:-1])
        return as_the_schema_says([allocate(call, result) for result in results_of(call)])

    def run(call: CallT, config: GivenConfig, out: Tensor | None) -> Sequence[Tensor]:
        results: Sequence[Tensor]
        if _needs_custom_op((*call, out)):
            results = custom_op(*call, config_text(config))
            if out is not None:
                require_output(out, results[0].shape, results[0].dtype, results[0].device)
        else:
            results = run_eagerly(call, config, out)
        if out is None:
            return results
        if results[0] is not out:
            return out.copy_(results[0]), *results[1:]
        torch.autograd.graph.increment_version(out)  # Autograd may have saved it, and does not see a kernel's write.
        return results

    return run
