"""Finds where a step's GPU time goes, in an engine of a few layers without us and in one with us."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from statistics import mean, median
from typing import Any, NamedTuple

from autotune.comparing import loads, servers, timelines
from autotune.comparing.timelines import Launch, Step
from autotune.engines.engine import Engine
from autotune.engines.watching import Batch
from autotune.engines.whole import PROFILED_REQUESTS, Start
from autotune.measure.roofline import PeakRates
from autotune.moe.problem import MoEProblem
from autotune.parts import AROUND, EXPERTS, HEAD, PARTS
from autotune.target import Cost
from autotune.workers.supervisor import Supervised

KEYS = 1024  # of each decoding request
PROMPT = 8000
_TRACED_TOKENS, _CLOCKED_TOKENS = 48, 128
_REPEATS = 3
_BUSY = 0.9  # If the GPU works for less of a step, the host has set its pace.
_SHOWN_KERNELS = 24


class Seen(NamedTuple):
    step: Step
    clock_us: float


class ProfileWorker(servers.EngineWorker):
    def start_small(self, start: Start) -> int:
        """Its cache has a fixed size, so two engines can start at once."""
        self._engine = self._module.WholeEngine(
            start._replace(cached_tokens=max(PROFILED_REQUESTS) * (KEYS + 3 * _CLOCKED_TOKENS))
        )
        return self._engine.context

    def _run(self, batch: Batch, new_tokens: int, turn: object) -> servers.Sample:
        return self.run(loads.prompts([batch.keys] * batch.requests, self._engine.vocabulary, turn), new_tokens)

    def _trace(self, work: Callable[[], object]) -> list[Launch]:
        self._engine.watch("start_trace")
        work()
        return [Launch(*each) for each in self._engine.watch("end_trace")]

    def warm(self, batches: Sequence[Batch]) -> None:
        """The second time its prompts are cached, and the steps for their ends may need other kernels."""
        for batch in (*batches, *batches):
            self._run(batch, 8, batch)

    def watch(self, batch: Batch) -> Seen:
        """The prompts of decoding requests are in the prefix cache, and those of a timed prompt never are."""
        if batch.queries > 1:
            seconds = [self._run(batch, 1, ("clock", turn)).seconds for turn in range(_REPEATS)]
            trace = self._trace(lambda: [self._run(batch, 1, ("trace", turn)) for turn in range(_REPEATS)])
        else:
            runs = [self._run(batch, _CLOCKED_TOKENS, batch) for _ in range(_REPEATS)]
            seconds = [(run.seconds - mean(run.firsts)) / (_CLOCKED_TOKENS - 1) for run in runs]
            trace = self._trace(lambda: self._run(batch, _TRACED_TOKENS, batch))
        return Seen(timelines.usual_step(trace), 1e6 * median(seconds))

    def limits(self, batches: Sequence[Batch]) -> tuple[PeakRates, list[list[tuple[str, Cost]]]]:
        costs = ([(part, Cost(*cost)) for part, *cost in self._engine.watch("costs", *batch)] for batch in batches)
        return PeakRates(*self._engine.watch("peak_rates")), list(costs)

    def said(self) -> list[str]:
        return self._engine.said()


def experts_cost(problem: MoEProblem, tokens: int) -> Cost:
    """Under even routing, an expert is read once if any token chooses it."""
    weights = problem.hidden * problem.intermediate * (2 if problem.ungated else 3)
    chance = problem.topk / problem.routed_experts
    read = problem.experts * (1 - (1 - chance) ** tokens) * weights * problem.weight_bytes
    return Cost(read, 2 * tokens * chance * problem.experts * weights, problem.format.quantises_rows)


def _side(seen: Seen, batch: Batch, depth: float) -> dict[str, Any]:
    """`depth` is the model's layers over the engine's. The host's share of a graphed step does not grow with them."""
    step = seen.step
    gpu_us = step.time_us.total()
    outside_us = step.time_us[HEAD] + step.time_us[AROUND]
    full_us = outside_us + depth * (gpu_us - outside_us)
    host_us = seen.clock_us if batch.queries == 1 and gpu_us < _BUSY * seen.clock_us else None
    kernels = step.kernels_us.most_common(_SHOWN_KERNELS)
    return {
        "parts_us": {part: round(step.time_us[part], 1) for part in PARTS if step.launches[part]},
        "launches": dict(step.launches),
        "layers_us": round(gpu_us - outside_us, 1),
        "gpu_us": round(gpu_us, 1),
        "clock_us": round(seen.clock_us),
        "full_depth_us": round(full_us),
        "host_us": host_us and round(host_us),
        "is_host_bound": host_us is not None and host_us > full_us,
        "kernels": [{"part": part, "name": name[:120], "us": round(us, 1)} for (part, name), us in kernels],
    }


def _rooflines(rates: PeakRates, costs: Sequence[tuple[str, Cost]]) -> dict[str, float]:
    parts = dict.fromkeys(part for part, _ in costs)
    return {part: round(sum(rates.time_us(cost) for own, cost in costs if own == part), 1) for part in parts}


def profile(
    engine: Engine,
    setups: Mapping[str, servers.Setup],
    experts: Sequence[MoEProblem],
    depth: float,
    say: Callable[[str], None],
) -> tuple[list[dict[str, Any]], list[str]]:
    """Returns a row for each load, and what our plugin said. `experts` has one problem for each MoE layer."""
    with ExitStack() as stack:
        children = {side: Supervised(ProfileWorker, (engine,), each.environment) for side, each in setups.items()}
        for child in children.values():
            stack.callback(child.stop)

        def ask(side: str, *call: Any) -> Any:
            return servers.ask({children[side]: (setups[side], call)})[0]

        say(f"Starting {engine.title} without us and with us")
        contexts = servers.ask(
            {children[side]: (each, ("start_small", each.start(engine))) for side, each in setups.items()}
        )
        longest = min(PROMPT, min(contexts) - 2 * _CLOCKED_TOKENS)
        batches = [*(Batch(count, 1, min(KEYS, longest)) for count in PROFILED_REQUESTS), Batch(1, longest, longest)]
        servers.ask({children[side]: (each, ("warm", batches)) for side, each in setups.items()})
        rates, costs = ask("without", "limits", batches)
        rows = []
        for batch, own in zip(batches, costs, strict=True):
            say(f"Profiling: {batch.name}")
            own += [(EXPERTS, experts_cost(each, batch.tokens)) for each in experts]
            sides = {side: _side(ask(side, "watch", batch), batch, depth) for side in setups}
            rows.append({"load": batch.name, **batch._asdict(), "roofline_us": _rooflines(rates, own), **sides})
        return rows, ask("with", "said")
