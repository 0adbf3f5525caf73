"""`autotune bench` and `autotune profile`, which both start whole engines."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Annotated

from typer import Option

from autotune.cli import lines, server_flags
from autotune.cli.options import Shared, Typed, command_with, engine_named, parameters_of
from autotune.errors import InputError, printable
from autotune.registry import ENGINES

_EngineFlags = Annotated[str | None, Option(metavar="TEXT", help="Further flags for the engine, on both sides.")]


@dataclass(frozen=True)
class _BenchFlags:
    """Start a whole engine without us and with us, time both on the same loads, and check that they answer alike."""

    layers: Annotated[
        int | None, Option(help="Only so many layers, with random weights. One of each kind is kept.")
    ] = None
    rounds: Annotated[int, Option(help="How often each load is timed, at least.")] = 7
    load: Annotated[
        list[str] | None,
        Option(metavar="INPUT:OUTPUT:REQUESTS", help="Time this load in place of the usual six. It may be repeated."),
    ] = None
    engine_flags: _EngineFlags = None


@dataclass(frozen=True)
class _ProfileFlags:
    """Show where a step's GPU time goes, without us and with us. The engine gets a few layers, with random weights."""

    layers: Annotated[int, Option(help="One of each kind is kept in any case.")] = 4
    engine_flags: _EngineFlags = None


def _command(name: str, flags: type, work: str) -> Callable[..., None]:
    """`work` is named as "module:function", since that module imports torch."""

    def run(shared: Shared, given: Typed) -> None:
        if (engine := engine_named(shared.engine)) is None:
            names = " or ".join(ENGINES)
            raise InputError(
                f"`autotune {name}` starts a whole engine. Give a launch line of {names}, or --engine {names}."
            )
        for count in ("layers", "rounds"):
            if not 0 < given.get(count, 1) <= 1000:
                raise InputError(f"--{count} {printable(given[count])} must be from 1 to 1000.")
        resolve_name(work)(engine, shared, given)

    own = [*server_flags.parameters(("page_size", "kv_dtype")), *parameters_of(flags)]
    command = command_with(own, lines.taking_a_line(run), (*server_flags.SPLIT, "engine", "as_json"))
    command.__doc__ = flags.__doc__
    return command


bench = _command("bench", _BenchFlags, "autotune.cli.benching:bench_model")
profile = _command("profile", _ProfileFlags, "autotune.cli.profiling:profile_model")
