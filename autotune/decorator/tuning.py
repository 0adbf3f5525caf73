"""Tunes one call: builds its job, holds the contest, and says what came of it."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from autotune.compat.kernels import innermost
from autotune.compat.tuner import Heuristics, hooks_of, is_refusal, tritons_times
from autotune.decorator import runners
from autotune.decorator.agreement import bits, tolerance_of
from autotune.decorator.arguments import Arguments, Snapshot, UncopyableError, bytes_of, tensors_in
from autotune.decorator.call import Call
from autotune.decorator.contest import FATAL, Contest, number_of, time_us
from autotune.decorator.identity import spelled_config
from autotune.decorator.job import Candidate, Expected, Job, Launch
from autotune.decorator.judge import Judge, Judged
from autotune.decorator.options import Options
from autotune.errors import AutotuneError, InputError, summary
from autotune.measure.correctness import WrongResultError
from autotune.measure.results import Outcome
from autotune.store.winners import in_words

_VOTERS = 24
_USUAL_TRIALS = 120
_COPIES = 3  # as it was, as a candidate leaves it, and about one more for results
_SPARE_BYTES = 1 << 30  # a worker's context, and what clears L2
_QUIET = ("out_of_shared_memory", "CompileTimeAssertionFailure", "OutOfResources", "PTXASError")  # as in Triton
_FIRST = "So it runs as its first config that skips no store does, and nothing is stored."
_UNCHECKED = "So the fastest config runs unchecked, as under Triton's tuner, and nothing is stored."


@dataclass(frozen=True)
class Result:
    config: Any
    times_ms: Mapping[Any, float] = field(default_factory=dict)
    contest: Contest | None = None
    winner: Outcome | None = None  # None unless it was checked


def _reference_results(reference: Callable[..., Any], call: Call, arguments: Arguments, memories: Any) -> Expected:
    """It is given copies, by the names of its parameters or else as one dict. It may write to them, or return."""
    named = {**call.defaults, **arguments.on(arguments.copies(memories))}
    parameters = list(inspect.signature(reference).parameters.values())
    plain = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    unknown = [each.name for each in plain if each.name not in named and each.default is each.empty]
    if unknown and len(parameters) > 1:
        raise InputError(f"reference takes {unknown[0]}, which the call does not give. Use any of {', '.join(named)}.")
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        result = reference(**named)
    elif parameters and not plain:
        result = reference(*(named[name] for name in call.tuner.arg_names if name in named))
    else:
        result = reference(named) if unknown else reference(**{p.name: named[p.name] for p in plain if p.name in named})
    before, after = tensors_in(call.named), tensors_in(named)
    if result is None or (isinstance(result, Tensor) and any(result is each for each in after.values())):
        changed = {name: each for name, each in after.items() if not torch.equal(bits(each), bits(before[name]))}
        result = changed or after
    values = result.values() if isinstance(result, Mapping) else result if isinstance(result, Sequence) else [result]
    if not all(isinstance(each, Tensor) for each in values) or (isinstance(result, Mapping) and result.keys() - after):
        raise InputError(f"reference must return None, tensors, or a dict of them by these names: {', '.join(after)}.")
    copies = [each.detach().clone() for each in values]
    return dict(zip(result, copies, strict=True)) if isinstance(result, Mapping) else copies


class Tuning:
    """`warn` says a sentence about this kernel, once."""

    def __init__(self, call: Call, options: Options, warn: Callable[[str], None]) -> None:
        self._call = call
        self._identity = call.identity
        self._options = options
        self._warn = warn
        self._contest: Contest | None = None
        self._copied: Snapshot | None = None  # the arguments as the job has them

    def _candidate(self, number: int) -> Candidate:
        call, config = self._call, self._call.configs[number]
        meta, layer = config.all_kwargs(), call.tuner.fn
        if conflicts := meta.keys() & call.named.keys():
            raise InputError(f"Conflicting meta-parameters: {', '.join(conflicts)}. The configs set them; drop them.")
        while isinstance(layer, Heuristics):
            for name, heuristic in layer.values.items():
                meta[name] = heuristic({**call.named, **call.kwargs, **meta})
            layer = layer.fn
        if callable(grid := call.kwargs["grid"]):
            grid = grid({**call.defaults, **call.named, **meta})
        if self._copied and (changed := self._copied.first_changed()):
            raise UncopyableError(f"its grid function or a heuristic prepares {changed} for each config")
        launch = Launch(meta, tuple(map(int, grid)), config.pre_hook, len(call.args))
        return Candidate(number, json.dumps(spelled_config(config, is_strict=False)), launch)

    def _job(self, first: int = 0) -> tuple[Job, list[Tensor]]:
        call, options, layer = self._call, self._options, self._call.tuner.fn
        while isinstance(layer, Heuristics):
            layer = layer.fn
        if layer is not innermost(layer):
            raise UncopyableError(f"a {type(layer).__name__} stands between the tuner and the kernel")
        self._candidate(first)  # Its grid function may prepare an argument.
        arguments, memories = Arguments.of(call.named)
        self._copied = Snapshot(call.named)
        if not call.device.is_interpreter:
            torch.cuda.synchronize()
            if (needed := _COPIES * sum(arguments.sizes) + _SPARE_BYTES) > torch.cuda.mem_get_info()[0]:
                torch.cuda.empty_cache()
            if needed > (free := torch.cuda.mem_get_info()[0]):
                raise UncopyableError(
                    f"copies of its tensors need {needed / 1e9:.1f} GB, and {free / 1e9:.1f} are free"
                )
        dtypes = [view.dtype for view in arguments.views.values()]
        tolerances = {
            name: tolerance_of(view.dtype, dtypes, self._identity.multiplies_matrices)
            if options.tolerance is None
            else options.tolerance
            for name, view in arguments.views.items()
            if name.partition("[")[0] not in options.ignore
        }
        expected = options.reference and _reference_results(options.reference, call, arguments, memories)
        if isinstance(expected, Mapping):
            expected = {name: each for name, each in expected.items() if name in tolerances}
        return Job(layer, arguments, tolerances, hooks_of(call.tuner), expected), memories

    def _points(self) -> dict[int, list[Any]]:
        """Returns the configs that belong to the space, by number, if there are too many to try."""
        space, found = self._options.space, {}
        listed = {id(each) for each in self._call.tuner.listed} if space else set()
        for number, config in enumerate(self._call.configs if space else ()):
            values = {**dict.fromkeys(space), **config.all_kwargs()}
            if id(config) not in listed and all(values[name] in space[name] for name in space):
                found[number] = [values[name] for name in space]
        return found if len(found) > self._trials else {}

    @property
    def _trials(self) -> int:
        return self._options.trials or _USUAL_TRIALS

    def _hold(self, runner: Any, candidate: Callable[[int], Candidate], job: Job) -> Outcome | None:
        fatal = [each for each in (self._contest.outcomes if self._contest else ()) if _is_fatal(each)]
        contest = self._contest = Contest(runner, candidate, job.expected is not None)
        contest.outcomes += fatal  # in a worker, before the job came back to this process
        points, spared = self._points(), set(map(number_of, fatal))
        contest.try_all([at for at in range(len(self._call.configs)) if at not in points and at not in spared])
        contest.try_some([at for at in points if at not in spared], len(contest.ran) + _VOTERS, self._trials)
        contest.vote()
        if points and contest.ran and not contest.is_tied:
            from autotune.decorator.space_search import search

            search(contest, self._options.space, points, self._trials)
        return contest.select(is_timed_again=not (job.hooks.do_bench or self._call.device.is_interpreter))

    def _winner(self, job: Job, memories: list[Tensor]) -> Outcome | None:
        def packed(number: int) -> Candidate:
            return runners.for_workers(self._candidate(number))

        device, count = self._call.device, len(self._call.configs)
        try:
            with runners.supervised(
                job, memories, device, self._candidate(0), count, self._options.timeout_s
            ) as pipeline:
                return self._hold(pipeline, packed, job)
        except InputError:
            raise
        except (AutotuneError, OSError) as error:
            why = str(error.args[0] if isinstance(error, AutotuneError) else summary(error)).rstrip(".")
            self._warn(f"is tuned in this process, where a crash would end the program, because {why}.")
        return self._hold(runners.InProcess(Judge(job, memories, device)), self._candidate, job)

    def _as_triton(self, why: str) -> Result:
        """Times the configs on the caller's own tensors. Those that can be copied are set back afterwards."""
        call, saved = self._call, []
        for tensor in tensors_in(call.named).values():
            with suppress(RuntimeError, TypeError):
                saved.append((memory := bytes_of(tensor), memory.to("cpu", copy=True)))
        configs = call.configs[: self._trials] if self._options.space else call.configs
        try:
            times = tritons_times(call.tuner, configs, call.args, call.kwargs)
        finally:
            for memory, original in saved:
                memory.copy_(original)
        self._warn(f"could not be checked, because {why}. {_UNCHECKED}")
        return Result(configs[times.index(min(times))], dict(zip(configs, times, strict=True)), self._contest)

    def _report(self, failed: Sequence[Outcome], total: int) -> None:
        if shown := [each for each in failed if not any(words in _fault(each) for words in _QUIET)]:
            lines = [f"  {in_words(each.config.to_dict())}: {_fault(each)}" for each in shown[:5]]
            if len(shown) > 5:
                lines.append(f"  and {len(shown) - 5} more, which autotune.load_trials() has")
            if self._options.reference is None and any(isinstance(each, Judged) for each in shown):  # outvoted
                lines.append("  If an output rightly depends on the config, as partial sums do, name it in ignore=.")
            self._warn("\n".join([f"has {len(shown)} of {total} configs that were rejected:", *lines]))

    def passes(self, config: Any) -> bool:
        """Checks one config against the reference, in this process. A call that cannot be copied passes."""
        number = self._call.configs.index(config)
        try:
            with torch.no_grad():
                job, memories = self._job(number)
                Judge(job, memories, self._call.device).observed(self._candidate(number).opened())
        except (UncopyableError, torch.OutOfMemoryError):
            return True
        except Exception as error:
            if isinstance(error, WrongResultError) or is_refusal(error):
                return False
            raise
        return True

    def run(self) -> Result:
        try:
            with torch.no_grad():
                winner = self._winner(*self._job())
        except UncopyableError as error:
            return self._as_triton(str(error))
        except torch.OutOfMemoryError:
            winner = None
        if (contest := self._contest) is None:
            return self._as_triton("its tensors cannot be copied in the memory that is free")
        failed = sorted((each for each in (*contest.outcomes, *contest.finals) if each.failure), key=_is_mild)
        if winner is None:
            return self._without_winner(failed)
        self._report(failed, len(contest.outcomes))
        configs = self._call.configs
        times = {configs[number_of(each)]: time_us(each) / 1e3 for each in contest.outcomes}
        if contest.is_tied:
            self._warn(
                f"has no majority: {len(contest.ran)} configs ran, and no result was more common than the others. "
                f"{_FIRST} Name outputs that depend on the config in ignore=, or give a reference=."
            )
        elif contest.right and not contest.right.written:
            first = min(map(number_of, contest.ran))
            self._warn("changed none of the tensors that are checked. So its first config runs, and nothing is stored.")
            return Result(configs[first], times, contest)
        else:
            return Result(configs[number_of(winner)], times, contest, winner)
        return Result(configs[number_of(winner)], times, contest)

    def _without_winner(self, failed: Sequence[Outcome]) -> Result:
        first = f"{in_words(failed[0].config.to_dict())}: {_fault(failed[0])}" if failed else "out of memory"
        name, is_wrong = self._identity.problem.kernel, "wrong_result" in first
        if is_wrong and self._options.reference is not None:
            raise AutotuneError(
                f"No config of {name} matches its reference. With {first}. Mend the kernel or the reference, or give "
                "a larger tolerance=."
            )
        # A kernel that crashes on copies may reach memory that was not copied. Triton raises a compiler's error whole.
        return self._as_triton(f"no config passed on copies of its tensors; with {first}")


def _fault(outcome: Outcome) -> str:
    assert outcome.failure is not None
    return f"{outcome.failure.status}, {outcome.failure.cause}"


def _is_fatal(outcome: Outcome) -> bool:
    return outcome.failure is not None and outcome.failure.status in FATAL


def _is_mild(outcome: Outcome) -> tuple[bool, bool]:
    """In a sort by this key, wrong results come first, then crashes."""
    return not _fault(outcome).startswith("wrong_result"), not _is_fatal(outcome)
