"""`autotune export`."""

import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from autotune.cli import lines, server_flags
from autotune.cli.options import Shared, Typed, command_with, parameters_of
from autotune.cli.saying import say
from autotune.engines.engine import Engine
from autotune.errors import AutotuneError, InputError
from autotune.store import folders
from autotune.store.files import user_path, why_unwritable

if TYPE_CHECKING:
    from autotune.planning.plan import ModelPlan


@dataclass(frozen=True)
class _Flags:
    """Write a folder with only what a server needs: its configs, its choices and its compiled kernels."""

    out: Annotated[str | None, Option(metavar="DIR", help="A new or empty folder.")] = None
    no_kernels: Annotated[bool, Option("--no-kernels", help="Leave out the kernels, and so need no GPU.")] = False


def _new_folder(given: Typed) -> Path:
    if "out" not in given:
        raise InputError("Name the folder to write with --out DIR.")
    folder = user_path(given["out"]).absolute()
    is_taken = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
    if cause := "it is not an empty folder" if is_taken else why_unwritable(folder.parent):
        raise InputError(f"Cannot write {folder}: {cause}. Give --out a new folder.")
    return folder


def _fill(draft: Path, engine: Engine, plan: "ModelPlan", has_kernels: bool) -> bool:
    """Returns whether the folder holds files for the engine's own kernels."""
    from autotune.audit import bundle
    from autotune.audit.serving import choice_of
    from autotune.comparing.layers import Comparer
    from autotune.store.loader import Loader

    device = plan.server.device
    environment = {"TRITON_CACHE_DIR": str(draft / folders.KERNELS), "TRITON_STORE_BINARY_ONLY": "1"}
    with Comparer(engine, device, environment, say=say) as comparer:
        for target, buckets in plan.compared.items():
            choice = choice_of(engine, target.problem, plan.server)
            bundle.write_layer(draft, choice, device)
            if has_kernels and choice.ever_wins(max(buckets)):
                say(f"Compiling {choice.title}")
                if failure := comparer.compile_ours(target, buckets, Loader(target.problem, device)):
                    raise AutotuneError(f"Our kernel did not run {target.problem.in_words()}: {failure}.")
    return bundle.copy_engine_files(draft / engine.name, engine, list(bundle.engine_files(engine, plan)))


def _run(shared: Shared, given: Typed) -> None:
    from autotune.audit.serving import layers_of
    from autotune.store import kept

    folder, has_kernels = _new_folder(given), "no_kernels" not in given
    engine, plan = server_flags.engine_and_plan("export", shared, given)
    if has_kernels and (shared.device_name is not None or engine.cannot_run(plan.server.device)):
        raise InputError("Kernels are compiled on the server's kind of GPU. Run this there, or add --no-kernels.")
    if gaps := [row["account"] for row in layers_of(engine, plan, "autotune model") if row["state"] == "uncompared"]:
        raise AutotuneError("Nothing was written, since these lack a current choice.\n" + "\n".join(gaps))
    kept.WATCHER.set(lambda write: None)  # An export replaces nothing, so it is no run to undo.
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".autotune-") as place:
        (draft := Path(place, "folder")).mkdir()
        has_theirs = _fill(draft, engine, plan, has_kernels)
        for lock in list(draft.rglob(".lock")):
            lock.unlink()
        shutil.copytree(draft, folder, dirs_exist_ok=True)
    variables = {engine.switch: "1", "AUTOTUNE_CONFIG_DIR": str(folder)}
    variables |= {engine.variable: str(folder / engine.name)} if has_theirs else {}
    start = engine.how_to_start(plan.server, variables, [])
    if shared.as_json:
        print(json.dumps({"folder": str(folder), "variables": variables, "start": start}, indent=2))
    else:
        print(f"Wrote {folder}, which may be moved and made read-only.\n\nTo use it:\n{start}")


export = command_with(
    [*server_flags.parameters(), *parameters_of(_Flags)], lines.taking_a_line(_run), server_flags.FOR_STORED_CHOICES
)
export.__doc__ = _Flags.__doc__
