"""`autotune bench`."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option

from autotune.cli import server_flags
from autotune.cli.options import Shared, Typed, command_with, engine_named, parameters_of
from autotune.errors import InputError, printable
from autotune.registry import ENGINES


@dataclass(frozen=True)
class _Flags:
    """Start a whole engine without us and with us, time both on the same loads, and check that they answer alike."""

    layers: Annotated[
        int | None, Option(help="Only so many layers, with random weights. One of each kind is kept.")
    ] = None
    rounds: Annotated[int, Option(help="How often each load is timed, at least.")] = 7
    engine_flags: Annotated[str | None, Option(metavar="TEXT", help="Further flags for the engine, on both sides.")] = (
        None
    )


def _run(shared: Shared, given: Typed) -> None:
    engine = engine_named(shared.engine)
    if engine is None or engine.whole is None:
        able = " or ".join(name for name, each in ENGINES.items() if each.whole)
        raise InputError(f"`autotune bench` starts a whole engine, and can do so with --engine {able}. Add that.")
    for name in ("layers", "rounds"):
        if not 0 < given.get(name, 1) <= 1000:
            raise InputError(f"--{name} {printable(given[name])} must be from 1 to 1000.")
    from autotune.cli.benching import bench_model

    bench_model(engine, shared, given)


_own = [*server_flags.parameters(("page_size", "kv_dtype")), *parameters_of(_Flags)]
bench = command_with(_own, _run, (*server_flags.SPLIT, "engine", "as_json"))
bench.__doc__ = _Flags.__doc__
