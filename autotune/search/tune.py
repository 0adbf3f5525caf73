"""`autotune.tune`: checks a request, starts its workers, and runs it."""

import hashlib
import math
import os
import sys
import time
from abc import ABC
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import cast

import torch
from optuna.samplers import BaseSampler

from autotune.errors import InputError, MachineError, summary
from autotune.parsing import require_settings
from autotune.search.journal import open_journal
from autotune.search.plan import Plan, StrPath, make_plan, require_plausible
from autotune.search.run import Progress, Run, TuneResult
from autotune.search.samplers import sampler_name
from autotune.target import Target
from autotune.version import __version__
from autotune.workers.finding import worker_groups
from autotune.workers.group import Job, Versions, WorkerGroup
from autotune.workers.parcel import pack, require_main_guard
from autotune.workers.runner import Timeouts

_ENDING_S = 1.5  # about what writing the files and ending the processes takes


def _source_digest(target: Target) -> str:
    """Of the files or cells that define the target, and of our own kernels: an edit there may change any time."""
    classes = (*type(target).__mro__, *type(target.problem).__mro__)
    files = {
        getattr(sys.modules.get(each.__module__), "__file__", None) for each in classes if each not in (object, ABC)
    }
    kernels = Path(__file__).parents[1].glob("*/kernels/**/*.py") if target.problem.is_ours else ()
    sources = sorted(Path(file).read_bytes() for file in (*files, *kernels) if file and os.path.isfile(file))
    sources += sorted("".join(lines).encode() for lines in (pack(target).cells or {}).values())
    return hashlib.sha256(b"".join(sources)).hexdigest()


def _run_key(plan: Plan, sampler: str, seed: int, versions: Versions) -> str:
    """Trials carry over only where the same config would be compiled, checked and timed the same way."""
    target = plan.target
    # An object's address differs in each process, so a target without a repr of its own is told by its fields.
    fields = repr(target) if type(target).__repr__ is not object.__repr__ else (type(target).__qualname__, vars(target))
    kernel = target.problem.kernel_version, target.kernel_name, _source_digest(target)
    identity = fields, plan.buckets, plan.space, sampler, seed, kernel, versions, __version__
    return hashlib.sha256(repr(identity).encode(errors="backslashreplace")).hexdigest()[:12]


def tune(
    target: Target,
    *,
    buckets: Sequence[int] | None = None,
    trials: int | None = None,
    budget_s: float | None = None,
    space: StrPath | None = None,
    out: StrPath | None = None,
    device: str | torch.device | WorkerGroup = "auto",
    ray: str | None = None,
    seed: int = 0,
    sampler: str | BaseSampler = "bucket",
    jobs: int | None = None,
    timeout_s: float | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> TuneResult:
    """Search for the target's fastest right config at each bucket, and merge the winners into its file.

    An interrupted call resumes when it is made again.

    Args:
        buckets: The batch sizes to tune. By default, the problem's standard ones.
        trials: How many configs to try, beyond the defaults and those served today.
        budget_s: Stop searching in time to end after about this long.
        space: A TOML file to search instead of the target's own.
        out: The folder to write to. By default, the user's.
        device: "auto", "cuda", "cuda:N", "cpu", or GPUs of one kind: "all", "cuda:0,cuda:1". With no GPU, "auto"
            runs a small shape on Triton's interpreter.
        ray: The address of a Ray cluster whose GPUs are of one kind, or "local".
        sampler: Any Optuna sampler, or "bucket" (ours), "tpe", "random" or "grid".
        jobs: How many processes compile for each GPU. By default, its share of the spare cores.
        timeout_s: After this long, a candidate that is compiling or running counts as hung.
    """
    started = time.monotonic()
    if not isinstance(target, Target):
        raise InputError(f"target is a {type(target).__name__}. Give a target, such as autotune.MoETarget(problem).")
    require_main_guard()
    require_settings(trials=trials, jobs=jobs, budget_s=budget_s, timeout_s=timeout_s)
    require_plausible(target, 1)
    name_of_sampler = sampler_name(sampler)
    is_named = isinstance(device, str | torch.device)
    with worker_groups(str(device), ray) if is_named else nullcontext([cast(WorkerGroup, device)]) as (group, *others):
        if others:
            raise InputError(
                f"These GPUs are unlike ({group.device.name}, {others[0].device.name}), and each kind needs its own "
                "file. Call tune once for each kind, or use the command, which does."
            )
        found = group.device
        if cause := target.unready(found):
            raise InputError(cause)
        plan = make_plan(target.miniature() if found.is_interpreter else target, found, buckets, space, out)
        if trials is None:
            trials = 4 if found.is_interpreter else plan.target.usual_trials(len(plan.buckets))
        timeouts = Timeouts(timeout_s, timeout_s) if timeout_s else Timeouts()
        key = _run_key(plan, name_of_sampler, seed, group.versions)
        try:
            with (
                open_journal(plan.prepare_folders(), key, plan.path.stem, plan.target.problem, plan.buckets) as journal,
                group.start(Job(plan.target, plan.largest, seed, trials, jobs, timeouts)) as runner,
            ):
                deadline = started + (budget_s - min(_ENDING_S, 0.05 * budget_s) if budget_s else math.inf)
                run = Run(plan, journal, group.versions, started, deadline, progress or (lambda state: None))
                return run.complete(runner, sampler, trials, seed)
        except OSError as error:
            raise MachineError(summary(error)) from None
