"""Cuts a trace of an engine's launches into steps, and charges each step's GPU time to its parts."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from autotune.errors import AutotuneError
from autotune.parts import (
    AROUND,
    ATTENTION,
    COLLECTIVES,
    EXPERTS,
    HEAD,
    NORMS,
    OTHER,
    PROJECTIONS,
    QUANTISATION,
    RECURRENT,
    ROUTER,
)

_SAMPLER = "sampler"
# The first match counts. A kernel that Inductor makes is also named after the ops around it, so those come early.
_NAMES = (
    (_SAMPLER, r"gumbel|sampl(e|ing)|argmax"),
    (NORMS, r"norm|rope|rotary|and_cache|store_kv|^triton_(red|per)_"),
    (OTHER, r"^triton_poi_"),
    (COLLECTIVES, r"nccl|all_?reduce|all_?gather|cross_device"),
    (ROUTER, r"choose_experts|route_warp|topk|bitmatrix"),
    (EXPERTS, r"moe|gate_up$|down$|gemm_on_hopper|weighted_sum|count_and_quantise|^place$|matmul_ogs|grouped|routing"),
    (QUANTISATION, r"quant|scale_1x128"),
    (ATTENTION, r"attend_|merge_(parts|scheduled)|make_schedule|flash::|fmha|attention|mla|batch(decode|prefill)"),
    (RECURRENT, r"convolve|update_state|conv1d|delta_rule|gdn|mamba|selective_"),
    (PROJECTIONS, r"project_|add_splits|nvjet|gemm|gemv|cublas|dot_kernel|marlin"),
)
_LONGEST_GAP_US = 4.0  # between two launches that were both queued. A longer pause is the host's.


class Launch(NamedTuple):
    name: str
    start_us: float
    end_us: float
    stream: int = 0


@dataclass
class Step:
    time_us: Counter[str] = field(default_factory=Counter)  # by part
    launches: Counter[str] = field(default_factory=Counter)
    kernels_us: Counter[tuple[str, str]] = field(default_factory=Counter)  # by part and name


@cache
def _part_of(name: str) -> str:
    """Only the kernel's own name counts, and that of the first type that a generic kernel is made for."""
    own = " ".join(re.split(r"[<(,]", name.removeprefix("void "))[: 3 if "device_kernel" in name else 1])
    return next((part for part, pattern in _NAMES if re.search(pattern, own, re.IGNORECASE)), OTHER)


def _charges(launches: Sequence[Launch]) -> list[float]:
    """Launches overlap, so each is charged the time by which it ends after those before it. The charges add up."""
    busy_from = list(accumulate((each.start_us for each in reversed(launches)), min))[::-1]
    ends = [busy_from[0], *(each.end_us for each in launches)]
    return [
        end - (before if busy - before < _LONGEST_GAP_US else busy)
        for (before, end), busy in zip(pairwise(ends), busy_from, strict=True)
    ]


def _move_waits(charges: list[float], launches: Sequence[Launch], parts: Sequence[str]) -> None:
    """A shared expert on another stream waits for the room that the routed ones leave. That time is theirs."""
    experts = None  # the next launch of theirs to end
    for at, launch in reversed(list(enumerate(launches))):
        if parts[at] == EXPERTS:
            experts = at
        elif experts and launches[experts].stream != launch.stream and launches[experts].start_us < launch.end_us:
            charges[experts] += charges[at]
            charges[at] = 0.0


def _first_launches(parts: Sequence[str]) -> Iterator[int]:
    """A step's layers begin with the first norm after the last step's sampler, or a projection that has it inside."""
    has_sampled = True
    for at, part in enumerate(parts):
        begins = has_sampled and part in (NORMS, PROJECTIONS)
        if begins:
            yield at
        has_sampled = part == _SAMPLER or (has_sampled and not begins)


def steps_in(trace: Sequence[Launch]) -> Iterator[Step]:
    """What follows a step's last norm lies outside its layers."""
    launches = sorted(trace, key=lambda each: each.end_us)
    parts = [_part_of(each.name) for each in launches]
    charges = _charges(launches) if launches else []
    _move_waits(charges, launches, parts)
    for first, end in pairwise([*_first_launches(parts), len(parts)]):
        last_norm = max((at for at in range(first, end) if parts[at] == NORMS), default=first - 1)
        step = Step()
        for at in range(first, end):
            part = parts[at] if at <= last_norm else HEAD if parts[at] == PROJECTIONS else AROUND
            step.time_us[part] += charges[at]  # type: ignore[assignment]
            step.kernels_us[part, launches[at].name] += charges[at]  # type: ignore[assignment]
            step.launches[part] += 1
        yield step


def usual_step(trace: Sequence[Launch]) -> Step:
    """Returns the step of median time. The first ones of a trace may hold prompts, and the last ones few requests."""
    steps = sorted(steps_in(trace), key=lambda step: step.time_us.total())
    if not steps:
        raise AutotuneError("The profiler saw no step on the GPU. Check that no other profiler is attached.")
    return steps[len(steps) // 2]
