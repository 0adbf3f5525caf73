"""RoPE with the cache write as a target. What was written to the caches is a part of its result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from autotune.backend import CallTarget, OwnKernels
from autotune.device import Device
from autotune.problem import Config, cdiv, ceil_power_of_two
from autotune.rotary.kernel import RopeCall, launch, results_of
from autotune.rotary.problem import RopeProblem
from autotune.runtime.checks import DTYPES, FP8
from autotune.target import ROUNDING, Case, Cost, Expected, Site

PAGE_SIZE = 64
_POSITIONS = 512
_FP8_ROUNDING = 0.06


def _rotated(x: Tensor, call: RopeCall) -> Tensor:
    cos, sin = call.cos_sin[call.positions].float()[:, None].chunk(2, -1)
    part, rest = x.split([2 * cos.shape[-1], x.shape[-1] - 2 * cos.shape[-1]], -1)
    first, second = part.unflatten(-1, (-1, 2)).unbind(-1) if call.interleaved else part.chunk(2, -1)
    pairs = torch.stack([first * cos - second * sin, second * cos + first * sin], -1 if call.interleaved else -2)
    return torch.cat([pairs.flatten(-2), rest], -1)


def prepared(call: RopeCall) -> list[Tensor]:
    """Returns the queries, keys and values in float32."""
    q, k, v = (
        x.float() if weight is None else torch.rms_norm(x.float(), x.shape[2:], weight.float() + call.offset, call.eps)
        for x, weight in ((call.q, call.q_weight), (call.k, call.k_weight), (call.v, call.v_weight))
    )
    first = q.shape[2] - k.shape[2]
    return [torch.cat([q[..., :first], _rotated(q[..., first:], call)], 2), _rotated(k, call), v]


def reference(call: RopeCall) -> list[Tensor]:
    """Returns those three, and then both caches in float32."""
    results = prepared(call)
    is_written = call.slots >= 0
    for rows, cache, scale in ((results[1], call.k_cache, call.k_scale), (results[2], call.v_cache, call.v_scale)):
        after = cache.float().flatten(0, 1)
        after[call.slots[is_written]] = rows[: len(call.slots)][is_written] / (1 if scale is None else scale)
        results.append(after.view(cache.shape))
    return results


class _Kernels(OwnKernels):
    problem: RopeProblem
    results_of = results_of
    start = launch
    is_repeatable: ClassVar[bool] = False  # torch cannot compare an fp8 cache bit by bit.

    def refusal(self, device: Device) -> str | None:
        if self.problem.kv_dtype and device.arch.fp8_dtype is None:
            return f"--kv-dtype fp8 needs a GPU with fp8, which {device.name} ({device.arch.name}) lacks. Drop it."
        return None

    def launch(self, loaded: RopeCall, config: Config, device: Device) -> Sequence[Tensor]:
        return *super().launch(loaded, config, device), loaded.k_cache, loaded.v_cache

    def feasible(self, config: Any, bucket: int, device: Device) -> bool:
        elements = config.heads * ceil_power_of_two(self.problem.head_dim) / (32 * config.warps)  # of a thread
        return 4 <= elements <= 32 and config.heads < 2 * self.problem.heads


@dataclass(frozen=True)
class RopeTarget(CallTarget):
    problem: RopeProblem
    own_kernels = _Kernels
    is_steady: ClassVar[bool] = True

    @property
    def timed_kinds(self) -> Sequence[str]:
        """An engine needs a further launch for norms, and we do not. So a win without them holds with them too."""
        return ("plain",)

    @property
    def hard_kinds(self) -> Sequence[str]:
        return ("normed", "interleaved")

    def usual_trials(self, buckets: int) -> int:
        return 6

    def _token_bytes(self) -> int:
        p = self.problem
        return 4 * (p.heads * p.head_dim + p.kv_heads * (p.head_dim + (p.value_dim or p.head_dim)))

    def memory_bytes(self, size: int) -> int:
        return 32 * size * self._token_bytes()

    def miniature(self) -> "RopeTarget":
        p = self.problem
        return replace(self, problem=replace(p, heads=min(p.heads, 8), kv_heads=min(p.kv_heads, 2)))

    def call(self, case: Case, site: Site) -> RopeCall:
        p, tokens, dtype = self.problem, case.size, DTYPES[self.problem.dtype]
        shapes = (p.heads, p.head_dim), (p.kv_heads, p.head_dim), (p.kv_heads, p.value_dim or p.head_dim)
        widths = [heads * width for heads, width in shapes]
        rows = site.randn(tokens, sum(widths), label=case, dtype=dtype).split(widths, 1)
        q, k, v = (each.unflatten(1, shape) for each, shape in zip(rows, shapes, strict=True))
        is_plain = case.kind == "plain"
        angles = 3 * site.randn(_POSITIONS, max(1, p.head_dim // (2 if is_plain else 4)), label="angles")
        positions = site.randn(tokens, label=(case, "positions")).argsort() % _POSITIONS
        pages = cdiv(tokens, PAGE_SIZE) + 1
        stored = getattr(torch, site.device.arch.fp8_dtype or "float8_e4m3fn") if p.kv_dtype else dtype
        k_cache, v_cache = (site.randn(pages, PAGE_SIZE, *shape, label="cache").to(stored) for shape in shapes[1:])
        slots = site.randn(pages * PAGE_SIZE, label=(case, "slots")).argsort()[:tokens]
        cos_sin = torch.cat([angles.cos(), angles.sin()], 1).to(dtype)
        call = RopeCall(q, k, v, positions, cos_sin, k_cache, v_cache, slots)
        if p.kv_dtype:
            k_scale, v_scale = (q.new_full((), scale, dtype=torch.float32) for scale in (0.04, 0.07))
            call = call._replace(k_scale=k_scale, v_scale=v_scale)
        if is_plain:
            return call
        weights = {
            f"{name}_weight": site.randn(shape[1], label=name, dtype=dtype) / 4
            for name, shape in zip("qkv", shapes, strict=True)
        }
        padded = torch.where(positions % 5 == 4, -1, slots)
        return call._replace(slots=padded, offset=1.0, interleaved=case.kind == "interleaved", **weights)  # type: ignore[arg-type]

    def updated(self, inputs: Any) -> Sequence[Tensor]:
        call = self.backend.plain(inputs)
        return call.k_cache, call.v_cache

    def expected(self, call: RopeCall) -> Sequence[Expected]:
        *rows, k_cache, v_cache = reference(call)
        rounding = ROUNDING[call.q.dtype]
        of_caches = _FP8_ROUNDING if call.k_cache.dtype in FP8 else rounding
        results = [Expected(each, rounding) for each in rows[: len(results_of(call))]]
        return [*results, Expected(k_cache, of_caches), Expected(v_cache, of_caches)]

    def cost(self, inputs: Any) -> Cost:
        return Cost(len(self.backend.plain(inputs).q) * self._token_bytes(), 0)
