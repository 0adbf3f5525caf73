"""The state update as a target: its inputs, as a server lays them out, and its reference."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from autotune.device import Device
from autotune.engines.tuned.mamba.problem import MambaConfig, MambaProblem
from autotune.engines.tuned.target import UNCACHED_BYTES, TunedTarget
from autotune.problem import Config, cdiv, ceil_power_of_two
from autotune.runtime.checks import DTYPES
from autotune.target import Case, Cost, Expected, Site

_TOLERANCES = {"fp32": 1e-4, "bf16": 8e-3, "fp16": 1e-3}
_CHECKED_SLOTS = 17
_CHUNK = 32  # requests


class Step(NamedTuple):
    cache: Tensor  # [slots, heads, head_dim, state]. Slot 0 is vLLM's null block, which must stay as it is.
    slots: Tensor  # [requests]
    x: Tensor  # [requests, heads, head_dim]
    dt: Tensor  # [requests, heads]
    b: Tensor  # [requests, groups, state], as is c
    c: Tensor
    a: Tensor  # [heads], as are d and dt_bias
    d: Tensor
    dt_bias: Tensor
    is_checked: bool


@dataclass(frozen=True)
class MambaTarget(TunedTarget):
    """Every request's output is checked, and so every element of its state. What is stored is checked for 16."""

    problem: MambaProblem
    is_steady: ClassVar[bool] = True  # a state decays

    @property
    def _slot_bytes(self) -> int:
        p = self.problem
        return p.heads * p.head_dim * p.state * DTYPES[p.cache_dtype].itemsize

    def memory_bytes(self, size: int) -> int:
        """Counts the checked cache, its first values, the other draws' cache, and the smaller ones before them."""
        return (5 * cdiv(size, self.problem.heads) + 4 * _CHUNK) * self._slot_bytes + UNCACHED_BYTES

    def feasible(self, config: Config, bucket: int, device: Device) -> bool:
        assert isinstance(config, MambaConfig)
        elements = config.block_m * ceil_power_of_two(self.problem.state)
        return config.block_m <= ceil_power_of_two(self.problem.head_dim, low=4) and elements <= 256 * 32 * config.warps

    def _cache(self, slots: int, draw: int, site: Site) -> Tensor:
        """Draws that are only timed take turns in a cache of their own."""
        p, name = self.problem, ("cache", self.problem.heads, draw == 0)
        wanted = max(slots, UNCACHED_BYTES // self._slot_bytes) if draw else slots
        if len(site.kept.get(name, ())) < wanted:
            site.kept[name] = site.randn(wanted, p.heads, p.head_dim, p.state, dtype=DTYPES[p.cache_dtype])
        first = draw * slots % (len(site.kept[name]) - slots + 1)
        return site.kept[name][first : first + slots]

    def inputs(self, case: Case, site: Site) -> Step:
        p, dtype = self.problem, DTYPES[self.problem.dtype]
        if case.size < p.heads:  # a key for a model with fewer
            return replace(self, problem=replace(p, heads=case.size, groups=1)).inputs(case, site)
        requests = cdiv(case.size, p.heads)
        widths = p.heads * p.head_dim, p.groups * p.state, p.groups * p.state, p.heads
        x, b, c, dt = site.randn(requests, sum(widths), label=case, dtype=dtype).split(widths, dim=1)
        a, d, dt_bias = (site.randn(p.heads, label=name) for name in ("a", "d", "dt_bias"))
        return Step(
            cache=self._cache(requests + 1, case.draw, site),
            slots=(site.randn(requests, label=case).argsort() + 1).int(),
            x=x.unflatten(1, (p.heads, -1)),
            dt=dt,
            b=b.unflatten(1, (p.groups, -1)),
            c=c.unflatten(1, (p.groups, -1)),
            a=-(0.5 * a).exp(),
            d=d.to(dtype),
            dt_bias=(dt_bias - 1).to(dtype),
            is_checked=case.draw == 0,
        )

    def updated(self, inputs: Step) -> Sequence[Tensor]:
        return [inputs.cache] if inputs.is_checked else []

    def launch(self, inputs: Step, config: Config, device: Device) -> Sequence[Tensor]:
        assert isinstance(config, MambaConfig)
        return self.problem.adapter().update(inputs, (config.block_m, config.warps)), inputs.cache[:_CHECKED_SLOTS]

    def reference(self, inputs: Step, config: Config) -> Sequence[Expected]:
        p, outputs, stored = self.problem, [], inputs.cache[:_CHECKED_SLOTS].to(torch.float32, copy=True)
        for first in range(0, len(inputs.slots), _CHUNK):
            slots, x, dt, b, c = (each[first : first + _CHUNK] for each in inputs[1:6])
            b, c = (each.float().repeat_interleave(x.shape[1] // b.shape[1], dim=1)[:, :, None] for each in (b, c))
            dt = torch.nn.functional.softplus(dt.float() + inputs.dt_bias)[..., None]
            state = inputs.cache[slots] * (dt * inputs.a[:, None]).exp()[..., None] + (dt * x)[..., None] * b
            outputs.append((state * c).sum(-1) + x.float() * inputs.d[:, None])
            stored[slots[slots < _CHECKED_SLOTS]] = state[slots < _CHECKED_SLOTS]
        return Expected(torch.cat(outputs), _TOLERANCES[p.dtype]), Expected(stored, _TOLERANCES[p.cache_dtype])

    def cost(self, inputs: Step) -> Cost:
        return Cost(2 * (len(inputs.slots) * inputs.cache[0].nbytes + inputs.x.nbytes), 0)
