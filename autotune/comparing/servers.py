"""Times a whole engine without us and with us. Each runs in a supervised child."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from autotune.comparing import loads
from autotune.comparing.loads import Answer, Load
from autotune.engines.engine import Engine
from autotune.engines.whole import CONTEXT, Start
from autotune.errors import AutotuneError, InputError, summary
from autotune.measure.rounds import time_in_rounds
from autotune.measure.timer import summarise
from autotune.planning.line import Line
from autotune.workers.supervisor import Call, Death, Supervised, call_all

_START_TIMEOUT_S = 3600.0  # it may download the weights
_LOAD_TIMEOUT_S = 600.0
_CHECKED_LENGTHS = (5, 17, 40, 64, 100, 200, 700, 1500)
# Under random fp8 weights, right kernels differ by two thirds of the limit, so a median of few prompts can cross it.
_CHECKED_BATCHES = 64
_DECODED_BATCHES = 16  # the others get one token; two answers part within a few tokens, so decoding needs many too
_UNCOUNTED = 2  # rounds, in which an engine may still compile
_SHORTEST_ROUND_S, _LONGEST_ROUND_S = 0.2, 1.5  # a round's share of the least and the most time for a load
_MOST_REPEATS = 30
_WANTED_ERROR = 0.01
# Two standard errors of a median of n samples are this over the root of n, in halves of the interquartile range.
_TWO_ERRORS = 3.7


class Sample(NamedTuple):
    """The seconds from the start of a round until each request's first token, and until its last."""

    firsts: Sequence[float]
    lasts: Sequence[float]

    @property
    def seconds(self) -> float:
        return max(self.lasts)


@dataclass(frozen=True)
class Setup:
    """One way to start the engine."""

    name: str
    words: Sequence[str]  # its command line
    environment: Mapping[str, str]
    stand_in: str | None = None  # the folder of a shorter model, which gets random weights

    def start(self, engine: Engine, **options: Any) -> Start:
        return Start(engine.arguments_in(Line(self.words)) or (), self.stand_in, **options)


@dataclass
class Measured:
    room_tokens: int = 0  # in its KV cache
    said: Sequence[str] = ()  # by our plugin
    answers: Mapping[str, Sequence[Answer]] = field(default_factory=dict)  # to the same prompts, by how they came
    samples: dict[str, list[Sample]] = field(default_factory=dict)  # by load


class EngineWorker:
    """Runs one whole engine, in a child."""

    def __init__(self, engine: Engine) -> None:
        self._module = engine.load(engine.whole, "engine", is_quiet=False)

    def is_spent(self) -> bool:
        return False

    def attempt(self, method: str, *args: Any) -> Any:
        """Returns a method's result, or as text why it failed."""
        try:
            return getattr(self, method)(*args)
        except Exception as error:
            return summary(error)

    def start(self, start: Start) -> list[Any]:
        self._engine = self._module.WholeEngine(start)
        return [self._engine.room_tokens(), self._engine.context]

    def check(self) -> list[Any]:
        lengths = [min(length, self._engine.context // 2) for length in _CHECKED_LENGTHS]
        answers: dict[str, list[Answer]] = {loads.ALONE: [], loads.BATCHED: []}
        for batch in range(_CHECKED_BATCHES):
            prompts = loads.prompts(lengths, self._engine.vocabulary, ("check", batch))
            new_tokens = loads.CHECKED_TOKENS if batch < _DECODED_BATCHES else 1
            for prompt in prompts:
                answers[loads.ALONE] += self._engine.answers([prompt], new_tokens)
            answers[loads.BATCHED] += self._engine.answers(prompts, new_tokens)
        return [answers, self._engine.said()]

    def run(self, prompts: Sequence[loads.Prompt], new_tokens: int) -> Sample:
        started, firsts, lasts = time.perf_counter(), dict[int, float](), dict[int, float]()
        for number in self._engine.stream(prompts, new_tokens):
            lasts[number] = time.perf_counter() - started
            firsts.setdefault(number, lasts[number])
        return Sample(list(firsts.values()), list(lasts.values()))

    def time(self, load: Load, turn: int) -> Sample:
        (history,) = loads.prompts([load.cached], self._engine.vocabulary, "history")
        if history:
            self.run([history], 1)
        prompts = loads.prompts(load.lengths, self._engine.vocabulary, (load.name, turn))
        return self.run([history + prompt for prompt in prompts], load.new_tokens)


def ask(calls: Mapping[Supervised, tuple[Setup, tuple[Any, ...]]], timeout_s: float = _START_TIMEOUT_S) -> list[Any]:
    """Has each engine run a method, all at once, and returns their results."""
    results = call_all({child: Call("attempt", call, timeout_s) for child, (_, call) in calls.items()})
    for child, (setup, _) in calls.items():
        if isinstance(result := results[child], Death | str):
            cause = result.cause if isinstance(result, Death) else child.first_error() or result
            raise AutotuneError(f"The engine failed {setup.name}: {cause}")
    return [results[child] for child in calls]


def _ask(child: Supervised, setup: Setup, timeout_s: float, *call: Any) -> Any:
    return ask({child: (setup, call)}, timeout_s)[0]


def relative_error(seconds: Sequence[float]) -> float:
    """Two standard errors of the median rate, as a share of it."""
    rate = summarise([1 / each for each in seconds])
    return _TWO_ERRORS * rate.spread_us / rate.time_us / math.sqrt(len(seconds))


def _are_enough(samples: Sequence[Sample], rounds: int) -> bool:
    """Where the host sets the pace, its noise is more than the kernels gain. So a brief or noisy load gets more."""
    seconds = [each.seconds for each in samples]
    if len(seconds) < rounds or sum(seconds) < rounds * _SHORTEST_ROUND_S:
        return False
    return relative_error(seconds) <= _WANTED_ERROR or sum(seconds) >= rounds * _LONGEST_ROUND_S


def _take_turns(children: Sequence[tuple[Supervised, Setup]], load: Load, rounds: int) -> dict[str, list[Sample]]:
    by_name = {setup.name: (child, setup) for child, setup in children}
    turns = {name: count() for name in by_name}  # In the same turn, all get the same prompts.

    def sample(name: str) -> Sample:
        return _ask(*by_name[name], _LOAD_TIMEOUT_S, "time", load, next(turns[name]))

    def are_enough(samples: Mapping[str, list[Sample]]) -> bool:
        return all(_are_enough(own, rounds) for own in samples.values())

    time_in_rounds(by_name, sample, _UNCOUNTED)
    return time_in_rounds(by_name, sample, _MOST_REPEATS * rounds, are_enough)


def measure(
    engine: Engine,
    setups: Sequence[Setup],
    asked: Sequence[Load],
    fit_together: bool,
    rounds: int,
    say: Callable[[str], None],
) -> tuple[list[Load], dict[str, Measured]]:
    """If both fit the GPUs they take turns, so that drift falls on both alike. Else one runs after the other.

    They never start at the same time, since an engine takes all memory that is allocated meanwhile for its own.
    Where no loads are asked for, the usual ones are timed.
    """
    needed = max((load.context + 1 for load in asked), default=0)
    found, chosen = {setup.name: Measured() for setup in setups}, list[Load]()
    for group in [setups] if fit_together else [[setup] for setup in setups]:
        with ExitStack() as stack:
            children = [(Supervised(EngineWorker, (engine,), setup.environment), setup) for setup in group]
            for child, _ in children:
                stack.callback(child.stop)
            for child, setup in children:
                say(f"Starting {engine.title} {setup.name}")
                share, its = 0.9 / len(group) if fit_together else None, found[setup.name]
                start = setup.start(engine, memory_share=share, context=max(CONTEXT, needed))
                its.room_tokens, context = _ask(child, setup, _START_TIMEOUT_S, "start", start)
                if context < needed - 1:
                    raise InputError(f"A request of --load has {needed - 1} tokens, and this server takes {context}.")
                its.answers, its.said = _ask(child, setup, _LOAD_TIMEOUT_S, "check")
            chosen = list(asked) or loads.loads(context)
            for load in chosen:
                say(f"Timing: {load.name}")
                for name, samples in _take_turns(children, load, rounds).items():
                    found[name].samples[load.name] = samples
    return chosen, found
