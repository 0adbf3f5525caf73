"""Runs comparisons for a command, stores them, and prints their tables and the line that starts the server."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from autotune.backend import OperationTarget
from autotune.cli.display import print_table
from autotune.cli.options import Shared
from autotune.cli.saying import say
from autotune.comparing import advice
from autotune.comparing.layers import TIMEOUT_S, Comparer
from autotune.device import Device
from autotune.engines.engine import LAYER_SETTINGS, SERVER_ARGUMENTS, Engine
from autotune.engines.plugin import Switch
from autotune.engines.tuned.config_file import EngineConfigFile
from autotune.errors import AutotuneError, InputError, MachineError
from autotune.parsing import parse_seconds
from autotune.planning.line import Reading
from autotune.planning.plan import ModelPlan
from autotune.problem import Problem
from autotune.store import choices, folders
from autotune.store.comparisons import OURS, Comparison
from autotune.store.files import user_path, why_unwritable
from autotune.store.loader import Loader


def _out(flags: Shared) -> Path | None:
    return None if flags.out is None else user_path(flags.out).absolute()


def environment_of(plan: ModelPlan, flags: Shared) -> dict[str, str]:
    """Returns the variables with which a server finds what was tuned."""
    out = _out(flags)
    environment = {} if out is None else folders.variables_for(out)
    for target in plan.theirs:
        if isinstance(file := target.shelf(plan.server.device, out), EngineConfigFile) and file.path.exists():
            environment.update(file.environment)
    return environment


def _table(problem: Problem, comparison: Comparison) -> Table:
    default, won = comparison.default, comparison.won(comparison.default)
    timed = next(iter(comparison.rows.values())).times
    names = sorted(timed, key=lambda name: (name != default, name == OURS))
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in (problem.bucket_unit, "batch", *(f"{name} us" for name in names), "fastest", "gain", "plugin runs"):
        table.add_column(heading, justify="right")
    for bucket, row in comparison.rows.items():
        for at, kind in enumerate(row.kinds):
            times = {name: row.times[name][kind][0] for name in names}
            fastest = min(times, key=times.__getitem__)
            table.add_row(
                "" if at else f"{bucket}{'' if row.is_graphed else '*'}",
                kind,
                *(f"{time:.1f}" for time in times.values()),
                fastest,
                f"{times[default] / times[fastest]:.2f}x" if default in times else "-",
                OURS if (bucket, kind) in won else default,
            )
    return table


def _print_eager(comparison: Comparison) -> None:
    print("* The engine runs these outside a CUDA graph, so the host's time counts too.")
    default = comparison.default
    hidden = [
        f"{row.gpu_times[OURS][kind][0]:.1f} us against {row.gpu_times[default][kind][0]:.1f} at {bucket} ({kind})"
        for bucket, row in comparison.rows.items()
        for kind in row.kinds
        if {OURS, default} <= row.gpu_times.keys()
        and row.times[OURS][kind] < row.times[default][kind]
        and row.loses_on_gpu(OURS, default, [kind])
    ]
    if hidden:
        print(f"  Without it ours is slower than {default}, and so is not used: {', '.join(hidden)}.")


def _print(engine: Engine, problem: Problem, comparison: Comparison, path: Path) -> None:
    default = comparison.default
    print(f"\n{problem.in_words()}: {engine.title} {comparison.software.version} runs {default} without us.")
    print_table(_table(problem, comparison), markup=False)
    if not all(row.is_graphed for row in comparison.rows.values()):
        _print_eager(comparison)
    for name, why in comparison.not_run.items():
        print(f"Not run: {name}: {why}.")
    if not comparison.has_timed(default):
        print(f"{default} was not timed, so nothing takes its place.")
    elif comparison.buckets_won(default):
        print(f"With the plugin: {advice.plugin_gain(comparison):.2f}x the default (geometric mean).")
    elif "wins" in comparison.verdicts(OURS, default):
        print(
            f"Ours wins only some sizes, and cannot alternate with {default}. {engine.switch}={problem.op} forces it."
        )
    else:
        print("Ours is not clearly faster at any size, so the plugin leaves this layer alone.")
    for name, gain in advice.better_backends([comparison]).items():
        print(f"With {comparison.flags[name]}, and no plugin: {gain:.2f}x the default.")
    print(f"Choice: {path}", flush=True)


def compare_all(
    engine: Engine,
    device: Device,
    jobs: Mapping[OperationTarget, Sequence[int]],
    flags: Shared,
    environment: Mapping[str, str],
    faults: list[str],
    reading: Reading | None = None,
) -> dict[Problem, tuple[Comparison, Path]]:
    """One layer's fault is added to `faults`, and does not stop the others.

    In what this returns, the default is the back end that the user's line runs.
    """
    if not jobs:
        return {}
    if refusal := engine.cannot_run(device):
        raise InputError(refusal)
    folder, found = _out(flags) or folders.home(), {}
    if cause := why_unwritable(choices.folder_of(engine.name, folder)):
        raise InputError(f"Cannot write to {folder}: {cause}. Choose another folder with --out.")
    timeout_s = parse_seconds("--timeout", flags.timeout) or TIMEOUT_S
    environment = {**environment, LAYER_SETTINGS: json.dumps(reading.layer_settings if reading else {})}
    with Comparer(engine, device, environment, flags.seed, timeout_s, flags.all_backends, say) as comparer:
        comparer.start_for(jobs)
        for target, buckets in jobs.items():
            problem, named = target.problem, reading.backends.get(target.problem.op) if reading else None
            print(f"Comparing {problem.in_words()} on {device.name}", file=sys.stderr)
            configs = Loader(problem, device, list(dict.fromkeys([folder, *folders.search_path()])))
            try:
                comparison = comparer.compare(target, buckets, configs, named)
            except MachineError:
                raise
            except AutotuneError as error:
                faults.append(str(error))
                continue
            path, set_aside = choices.write(folder, problem, device.name, comparison)
            comparison = replace(comparison, default=comparison.baseline(named))
            found[problem] = comparison, path
            if set_aside:
                print(f"An unusable file of the same name was moved to {set_aside}", file=sys.stderr)
            if not flags.as_json:
                _print(engine, problem, comparison, path)
    return found


def as_json(found: Mapping[Problem, tuple[Comparison, Path]]) -> list[dict[str, Any]]:
    return [
        {
            "op": problem.op,
            **problem.described(),
            "path": str(path),
            **asdict(comparison),
            "ours_at": comparison.buckets_won(comparison.default),
            "gain": advice.plugin_gain(comparison),
        }
        for problem, (comparison, path) in found.items()
    ]


def compare_model(plan: ModelPlan, flags: Shared, faults: list[str], is_compared: bool = True) -> dict[str, Any]:
    """Ends with the line that starts the server. Returns the keys for --json."""
    host, reading = plan.host, plan.server.reading
    assert host is not None
    environment = environment_of(plan, flags)
    found: dict[Problem, tuple[Comparison, Path]] = {}
    compared = []
    engine_flags: list[str] = []
    if is_compared and isinstance(host, Engine):
        for_children = {**environment, SERVER_ARGUMENTS: json.dumps(host.arguments_in(host.line_of(plan.server)))}
        for device in flags.planned_devices()[::-1]:  # the line is for the first kind of GPU
            found = compare_all(host, device, plan.compared, flags, for_children, faults, reading)
            compared += as_json(found)
        uses_plugin, engine_flags = advice.recommended([comparison for comparison, _ in found.values()])
        if reading:  # The user's own line gains only variables. The tables above name any better flag.
            uses_plugin, engine_flags = any(each.buckets_won(each.default) for each, _ in found.values()), []
        if uses_plugin:
            environment = {host.switch: os.environ[host.switch] if reading and Switch.of(host) else "1", **environment}
    line = host.how_to_start(plan.server, environment, engine_flags)
    if not flags.as_json:
        lacks_drafts = plan.server.queries > 1 and plan.server.speculative_config is None and not reading
        print(f"\nTo use it{', with your flags for speculative decoding' if lacks_drafts else ''}:\n{line}")
    return {"comparisons": compared, "start": line}
