"""`autotune model`."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from autotune.cli import lines, server_flags
from autotune.cli.options import Shared, Typed, parameters_of, tuning_command
from autotune.engines.engine import Engine
from autotune.errors import InputError, UnsupportedError
from autotune.store.files import user_path


@dataclass(frozen=True)
class _Flags:
    """Tune every kernel that a model needs. For a launch line or --engine: what that will ask for, and then compare.

    A size that you leave out is that of the model's config, or the engine's default.
    """

    no_compare: Annotated[bool, Option("--no-compare", help="Only tune. The plugin then stays out.")] = False


def _run(shared: Shared, given: Typed) -> None:
    from autotune.cli import comparing, tuning
    from autotune.comparing.layers import importing_early

    if shared.space is not None:
        raise InputError("A space is for one operation. Give --space to `autotune moe --model`, or the like.")
    plan = server_flags.plan_of(shared, given)
    if not (plan.theirs or plan.ours or shared.dry_run):
        reasons = " ".join(map(str, plan.left_out))
        raise InputError(f"{plan.server.model.name} has no layer that autotune can tune. {reasons}")

    def finish(faults: list[str]) -> dict[str, Any]:
        of_line = lines.account(plan.server.reading)
        if plan.host is None or shared.dry_run:
            return of_line
        is_compared = isinstance(plan.host, Engine) and "no_compare" not in given
        return of_line | comparing.compare_model(plan, shared, faults, is_compared)

    theirs, left_out = dict(plan.theirs), list(plan.left_out)
    for target in plan.theirs:
        try:
            target.shelf(plan.server.device, None if shared.out is None else user_path(shared.out)).require_own()
        except UnsupportedError as error:
            left_out.append(error)
            del theirs[target]
    will_compare = not ("no_compare" in given or shared.dry_run or plan.server.device.is_interpreter)
    with importing_early(plan.host) if will_compare and isinstance(plan.host, Engine) else nullcontext():
        tuning.run_jobs({**theirs, **plan.ours}, shared, left_out, finish, is_brief=True)


model = tuning_command([*server_flags.parameters(), *parameters_of(_Flags)], lines.taking_a_line(_run), compares=True)
model.__doc__ = _Flags.__doc__
