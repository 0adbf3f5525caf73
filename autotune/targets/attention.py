"""Our three attention kernels as targets."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from autotune.device import Device
from autotune.kernels.attention.config import RaggedConfig, SplitConfig
from autotune.kernels.attention.launch import AttentionArguments, launch
from autotune.kernels.attention.problem import AttentionProblem, SplitProblem
from autotune.problem import Config, ceil_power_of_two
from autotune.targets.attention_inputs import LAYOUTS, Batch, hostile_inputs, pooled_inputs, token_bytes
from autotune.targets.attention_reference import reference, requests, seen
from autotune.targets.base import Case, Cost, Expected, Site, Target

_POOL_BYTES = 2 << 30
_FULL_BYTES = 256 << 20  # of cache in a full decode batch
_PREFILL_TOKENS = 16_384  # of a timed ragged batch, as in a server's step


@dataclass(frozen=True)
class AttentionTarget(Target):
    problem: AttentionProblem
    is_repeatable: ClassVar[bool] = True

    @property
    def _is_decode(self) -> bool:
        return isinstance(self.problem, SplitProblem)

    @property
    def timed_kinds(self) -> Sequence[str]:
        """A graph is captured once and replayed at any lengths, so one config must be fast at all of these."""
        return ("short", "full", "uneven") if self._is_decode else ("full", "uneven")

    @property
    def hard_kinds(self) -> Sequence[str]:
        return LAYOUTS[1:] if self.problem.geometry().page_size else ("fused",)

    @property
    def rehearsal_buckets(self) -> Sequence[int]:
        return (1, 2) if self._is_decode else (64,)

    def usual_trials(self, buckets: int) -> int:
        return 40 + 6 * buckets if self._is_decode else 48

    def refusal(self, device: Device) -> str | None:
        if self.problem.cache_bytes == 1 and device.arch.fp8_dtype is None:
            return (
                f"--kv-dtype fp8 needs a GPU with fp8, which {device.name} ({device.arch.name}) lacks. Drop the flag."
            )
        return None

    def memory_bytes(self, size: int) -> int:
        heads = self.problem.geometry()
        tokens = size * heads.queries if self._is_decode else max(size, _PREFILL_TOKENS)
        rows = tokens * heads.kv_heads * heads.group * (heads.key_dim + heads.value_dim)
        return _POOL_BYTES + 8 * rows + (1 << 30)  # and the reference's scores

    def miniature(self) -> AttentionTarget:
        given, heads = vars(self.problem), self.problem.geometry()
        kv_heads = min(heads.kv_heads, 2)
        most = {"heads": kv_heads * min(heads.group, 16), "kv_heads": kv_heads}
        return AttentionTarget(replace(self.problem, **{name: most[name] for name in most if name in given}))

    def feasible(self, config: Config, bucket: int, device: Device) -> bool:
        assert isinstance(config, SplitConfig | RaggedConfig)
        heads = self.problem.geometry()
        width = sum(piece.block for piece in heads.value_pieces)
        registers = config.block_m * (width + config.block_n) / (32 * config.warps)
        if (
            registers > min(208, 1600 / config.warps)
            or self.problem.shared_bytes(config, device) > device.arch.shared_bytes
        ):
            return False
        if isinstance(config, RaggedConfig):
            fills_its_warps = config.block_m >= 16 * config.warps or width > 128
            return (
                fills_its_warps
                and config.head_group <= heads.kv_heads
                and config.block_m <= max(64, 2 * bucket * heads.group)
            )
        load_registers = config.block_n * heads.loaded_width / (32 * config.warps)  # for addresses and operands
        return (
            config.block_m <= ceil_power_of_two(heads.group * heads.queries, 16)
            and (config.overlap or not device.arch.has_dependent_launch)  # it saves 2 to 3 us at any size
            and 16 <= load_registers <= 320
            and not (config.swap and (config.warps < 4 or not device.arch.has_warpgroup_mma))
        )

    def _batch(self, case: Case, site: Site) -> Batch:
        rng, size, is_small = random.Random(repr((site.seed, case.size))), case.size, site.device.is_interpreter
        if not self._is_decode:
            total = size if is_small else _PREFILL_TOKENS
            lengths = [size] * max(1, total // size)
            if case.kind != "full":
                lengths = [size, *(rng.randint(1, size) for _ in range(min(2 * len(lengths) - 1, 511)))]
            if case.kind in self.timed_kinds:
                return Batch(lengths, lengths)
            queries = [2, 3, 0, 4, min(size, 1500), 1, 0]
            keys = [2, 3, 0, 4, queries[4] + 37, 70, 0]
            return Batch(keys, queries, spare_tokens=5)
        short, longest = (64, 256) if is_small else (1024, 65_536)
        if case.kind == "short":
            return Batch([short] * size)
        if case.kind == "full":
            return Batch([min(longest, max(2 * short, _FULL_BYTES // (size * token_bytes(self.problem))))] * size)
        if case.kind == "uneven":
            lengths = [longest // (8 if size == 1 else 2), *(rng.randint(short // 16, short) for _ in range(size - 1))]
            return Batch(rng.sample(lengths, size))
        lengths = [longest // 16 - 1, 0, 1, *(rng.randint(0, 70) for _ in range(size))]
        return Batch(lengths[:size])

    def inputs(self, case: Case, site: Site) -> AttentionArguments:
        batch = self._batch(case, site)
        if case.kind not in self.timed_kinds:
            return hostile_inputs(self.problem, batch, case.kind, site)
        pool_bytes = 8 << 20 if site.device.is_interpreter else _POOL_BYTES
        if not self.problem.geometry().page_size:  # a packed batch must lie within the pool
            pool_bytes = max(pool_bytes, ceil_power_of_two(sum(batch.keys) * token_bytes(self.problem)))
        return pooled_inputs(self.problem, batch, pool_bytes, site, case)

    def launch(self, inputs: AttentionArguments, config: Config, device: Device) -> Tensor:
        out = inputs.q.new_empty((*inputs.q.shape[:-1], inputs.v.shape[-1]))
        launch(self.problem, inputs, config, device, out, None)
        return out

    def reference(self, inputs: AttentionArguments, config: Config) -> Expected:
        # A right kernel rounds the weights, and then the result, to the queries' type.
        return Expected(
            reference(self.problem.geometry(), inputs)[0], 0.002 if inputs.q.dtype == torch.float16 else 0.01
        )

    def cost(self, inputs: AttentionArguments) -> Cost:
        heads, keys, pairs = self.problem.geometry(), 0, 0.0
        for tokens, begin, end in requests(inputs):
            count = tokens.stop - tokens.start
            low, high = seen(heads, end - count, end - 1, begin, end)
            keys += high - low
            reach = min(end - begin, heads.window * (1 if heads.causal else 2) or end - begin)
            ramp = max(0, reach - (end - begin - count)) if heads.causal else 0  # the first queries see fewer keys
            pairs += count * reach - ramp * (ramp - 1) / 2
        width = heads.key_dim + heads.value_dim
        moved = keys * token_bytes(self.problem) + inputs.q.numel() // heads.key_dim * width * 2
        return Cost(moved, 2 * pairs * heads.kv_heads * heads.group * width)
