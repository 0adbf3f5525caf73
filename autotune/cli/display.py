"""How a tuning run looks in a terminal or a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import geometric_mean

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table

from autotune.cli.saying import say
from autotune.search.run import Progress, TuneResult
from autotune.search.selection import Winner

_LOG_EVERY_S = 10
_PHASES = {"search": "search", "race": "final selection"}


def _clock(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"


def _status(state: Progress) -> str:
    parts = [f"{state.done}/{state.total} {'configs' if state.phase == 'search' else 'buckets'}"]
    parts += [f"{count} {what}" for count, what in ((state.failed, "failed"), (state.resumed, "resumed")) if count]
    parts.append("starting" if state.seconds_left is None else f"{_clock(state.seconds_left)} left")
    return ", ".join(parts)


def _log(label: str, logged: dict[str, float], state: Progress) -> None:
    if state.phase not in logged or time.monotonic() - logged[state.phase] >= _LOG_EVERY_S:
        logged[state.phase] = time.monotonic()
        say(f"{label}{_PHASES[state.phase]}: {_status(state)}")


class ProgressDisplay:
    """On stderr: a bar for each run in a terminal, else a line now and then."""

    def __init__(self) -> None:
        columns = bars.SpinnerColumn(), bars.TextColumn("{task.description}"), bars.BarColumn(), "{task.fields[status]}"
        self._bars = bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
        self._changing = threading.Lock()

    def _refresh(self) -> None:
        if self._bars.tasks:
            self._bars.start()
        else:
            self._bars.stop()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Takes the bars away while something else is printed."""
        with self._changing:
            if self._bars.tasks:
                self._bars.stop()
            yield
            if self._bars.tasks:
                self._bars.start()

    @contextmanager
    def of_run(self, label: str = "") -> Iterator[Callable[[Progress], None]]:
        """`label` tells it from others that run at the same time."""
        if not self._bars.console.is_terminal:
            yield partial(_log, label, {})
            return
        with self._changing:
            task = self._bars.add_task(f"{label}search", status="starting")
            self._refresh()
        try:
            yield lambda now: self._bars.update(
                task, description=label + _PHASES[now.phase], completed=now.done, total=now.total, status=_status(now)
            )
        finally:
            with self._changing:
                self._bars.remove_task(task)
                self._refresh()


def print_table(table: Table, markup: bool = True) -> None:
    """A file or a pipe would otherwise get 80 columns, and wrapped cells."""
    Console(width=None if sys.stdout.isatty() else 200, markup=markup).print(table)


def _row(winner: Winner) -> list[str]:
    timing = winner.timing
    return [
        str(winner.bucket),
        f"{winner.default.time_us:.1f}" if winner.default else "failed",
        f"{winner.served.time_us:.1f}" if winner.served else "failed",
        f"{timing.time_us:.1f} ± {timing.spread_us:.1f}",
        f"{winner.gain_over_served:.2f}x" if winner.gain_over_served else "-",
        f"{winner.limit_us / timing.time_us:.0%}" if winner.limit_us else "-",
        ", ".join([winner.config.structure, *(f"{kind}: {own.structure}" for kind, own in winner.kinds.items())]),
        "within noise" if winner.within_noise else "kept" if winner.source == "incumbent" else "",
    ]


def _usage(result: TuneResult, function: str) -> str:
    plan = result.plan
    if plan.device.is_interpreter:
        return (
            "This ran on Triton's interpreter: its times say nothing about a GPU, and its file is never served to one."
        )
    return plan.config_file.advice([winner.bucket for winner in result.winners], function)


def print_result(result: TuneResult, function: str) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in (
        result.plan.target.problem.bucket_unit,
        "default us",
        "today us",
        "tuned us",
        "gain",
        "of roofline",
    ):
        table.add_column(heading, justify="right")
    table.add_column("structure")
    table.add_column("")
    for winner in result.winners:
        table.add_row(*_row(winner))
    print_table(table)
    if all(winner.within_noise for winner in result.winners):
        print("The gain is within the noise: the default was as fast as anything tried.")
    elif gains := [winner.gain for winner in result.winners if winner.gain]:
        print(f"Gain over the default: {geometric_mean(gains):.2f}x (geometric mean).")
    if gains := [winner.gain_over_served for winner in result.winners if winner.gain_over_served]:
        print(f"Gain over what is served today: {geometric_mean(gains):.2f}x (geometric mean).")
    failures = ", ".join(f"{count} {status.replace('_', ' ')}" for status, count in result.failures.items())
    print(
        f"Tried {result.trials} configs in {_clock(result.seconds)}" + (f"; skipped {failures}." if failures else ".")
    )
    print(f"Trials: {result.table}")
    if result.set_aside:
        print(f"An unusable file of the same name was moved to {result.set_aside}")
    print(f"Config: {result.path}\n{_usage(result, function)}")
