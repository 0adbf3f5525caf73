"""The flags of `model`, `compare` and `bench` that say how a model is served, in our spelling and the engines'."""

import inspect
import json
from copy import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Argument, Option

from autotune.attention.layers import cache_type
from autotune.cli.options import Shared, Typed, engine_named, flags_for, host_named, parameters_of
from autotune.cli.saying import say
from autotune.engines.engine import Engine
from autotune.engines.line_flags import HALVES
from autotune.errors import InputError, printable
from autotune.models.files import Model, read_model
from autotune.models.quantisation import as_loaded
from autotune.operation import Operation
from autotune.planning.server import Server
from autotune.registry import ENGINES, OPERATIONS, TUNED_KERNELS

if TYPE_CHECKING:
    from autotune.planning.plan import ModelPlan

_MOST_DRAFTS = 1024
_HALVES = {"bf16": "bf16", "fp16": "fp16", **HALVES}
_DTYPE_HELP = "The experts' format. With --engine, it is what a server's --dtype is, or fp8 for --quantization fp8."
SPLIT = ("tp", "dp", "ep", "enable_expert_parallel", "redundant_experts")
# The shared flags of a command that works from stored choices.
FOR_STORED_CHOICES = (*SPLIT, "engine", "batch_sizes", "device", "device_name", "as_json")


@dataclass(frozen=True)
class _Flags:
    model: Annotated[
        str | None,
        Argument(metavar="PATH_OR_HUB_ID | -- LAUNCH LINE", help="Of the model, only its config files are read."),
    ] = None
    line: Annotated[str | None, Option(hidden=True)] = None
    queries: Annotated[
        int | None,
        Option("--queries", "--speculative-num-draft-tokens", help="Of a request in a speculative decode step."),
    ] = None
    num_speculative_tokens: Annotated[int | None, Option(help="The same as --queries, less one.")] = None
    speculative_config: Annotated[str | None, Option(metavar="JSON", help="vLLM's, in place of --queries.")] = None
    max_tokens: Annotated[
        int | None,
        Option("--max-tokens", "--max-num-batched-tokens", "--chunked-prefill-size", help="The most in one step."),
    ] = None
    max_requests: Annotated[
        int | None, Option("--max-requests", "--max-num-seqs", "--max-running-requests", help="The most in one step.")
    ] = None


def _for_a_model(parameter: inspect.Parameter) -> inspect.Parameter:
    """An operation's own defaults do not apply here, since the model or the engine gives the value."""
    kind, option = get_args(parameter.annotation)
    option = copy(option)
    option.help = _DTYPE_HELP if parameter.name == "dtype" else option.help and option.help.partition("  [default")[0]
    return parameter.replace(annotation=Annotated[kind, option])


def parameters(names: tuple[str, ...] | None = None) -> list[inspect.Parameter]:
    """Returns these flags, and all or some of the operations' own. A flag of several has the first one's help."""
    ours = {each.name: each for each in parameters_of(_Flags)}
    for operation in OPERATIONS.values():
        for each in parameters_of(operation.flags, operation.model_flags):
            if names is None or each.name in names:
                ours.setdefault(each.name, _for_a_model(each))
    return list(ours.values())


def _drafts(text: str) -> int:
    try:
        count = json.loads(text)["num_speculative_tokens"]
    except (ValueError, TypeError, KeyError, RecursionError):
        count = None
    if type(count) is not int:
        raise InputError(
            f"--speculative-config {printable(text, 80)} does not give num_speculative_tokens. Use, for example, "
            """'{"method": "mtp", "num_speculative_tokens": 3}'."""
        )
    return count


def _queries(typed: Typed) -> int | None:
    counts = set()
    if "queries" in typed:
        counts.add(typed["queries"])
    if "num_speculative_tokens" in typed:
        counts.add(typed["num_speculative_tokens"] + 1)
    if "speculative_config" in typed:
        counts.add(_drafts(typed["speculative_config"]) + 1)
    if len(counts) > 1 or not all(0 < count <= _MOST_DRAFTS for count in counts):
        raise InputError(
            f"The flags give {' and '.join(map(printable, sorted(counts)))} queries for a request. Give one number, "
            f"from 1 to {_MOST_DRAFTS}: a request's own token, and its speculative ones."
        )
    return counts.pop() if counts else None


def _operation_flags(operation: Operation[Any, Any], model: Model, typed: Typed) -> object:
    own = (each.name for each in parameters_of(operation.flags, operation.model_flags))
    return flags_for(model, operation.flags, {name: typed[name] for name in own if name in typed})


def server_of(shared: Shared, typed: Typed) -> Server:
    queries, reading = _queries(typed), typed.get("reading")
    model = read_model(typed["model"], *((reading.revision, reading.overrides) if reading else ()))
    dtype, quantization = typed.get("dtype"), reading and reading.quantization
    if (host := host_named(shared.engine)) and not model.unread:
        if dtype == "fp8" and isinstance(host, Engine) and not model.quantisation:
            dtype, quantization = None, "fp8"
        if dtype is None or dtype in _HALVES:
            dtype = dtype and _HALVES[dtype]
            model = as_loaded(model, dtype, quantization)
            typed = {name: value for name, value in typed.items() if name != "dtype"}
    return Server(
        model=model,
        split=reading.split if reading else shared.split,
        device=shared.planned_devices()[0],
        dtype=dtype,
        kv_dtype=cache_type(typed.get("kv_dtype")),
        page_size=typed.get("page_size"),
        queries=queries or 1,
        speculative_config=typed.get("speculative_config"),
        max_tokens=typed.get("max_tokens"),
        max_requests=typed.get("max_requests"),
        fuses_shared_experts="disable_shared_experts_fusion" not in typed,
        quantization=quantization,
        reading=reading,
        operation_flags=[_operation_flags(each, model, {**typed, "queries": queries}) for each in OPERATIONS.values()],
    )


def plan_of(shared: Shared, typed: Typed) -> "ModelPlan":
    from autotune.planning.plan import plan_model

    host, server = host_named(shared.engine), server_of(shared, typed)
    if server.reading:
        say(f"Of the line, the plan follows the model{''.join(f', {each}' for each in server.reading.shaping)}.")
    sizes = shared.batch_sizes
    if sizes and server.reading:  # The user asks for these sizes, whatever the line's limits.
        server = replace(server, max_tokens=None, max_requests=None)
    return plan_model(server, host, OPERATIONS, TUNED_KERNELS.values(), sizes)


def engine_and_plan(command: str, shared: Shared, typed: Typed) -> tuple[Engine, "ModelPlan"]:
    """For a command that has no meaning without an engine."""
    if (engine := engine_named(shared.engine)) is None:
        names = " or ".join(ENGINES)
        raise InputError(f"`autotune {command}` is about an engine. Give a launch line after --, or --engine {names}.")
    return engine, plan_of(shared, typed)
