"""The attention operations as targets: their batches, reference and cost, on any back end."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from autotune.attention.backend import TritonAttention
from autotune.attention.inputs import LAYOUTS, Batch, hostile_inputs, pooled_inputs, token_bytes, with_options
from autotune.attention.kernels.launch import AttentionArguments
from autotune.attention.problem import AttentionProblem, SplitProblem
from autotune.attention.reference import reference, requests, seen
from autotune.backend import Backend, BackendMaker, OperationTarget
from autotune.device import Device
from autotune.errors import InputError
from autotune.problem import Config, ceil_power_of_two
from autotune.target import Case, Cost, Expected, Site

POOL_BYTES = 2 << 30
_FULL_BYTES = 256 << 20  # of cache in a full decode batch
_PREFILL_TOKENS = 8192  # of a timed ragged batch, as in a server's step
_MOST_REQUESTS = 256
_HISTORY = 32_768  # tokens of a long conversation
_LSE_TOLERANCE = 0.002
_FP8_LSE_TOLERANCE = 0.01  # fp8 tensor cores add a score up in about 14 bits


def _sum_of_weights(lse: Tensor) -> Tensor:
    """Returns the sums as rows of one value, whose relative error is the log-sum-exp's absolute one, and which are 0
    without keys.
    """
    return lse.exp()[..., None]


@dataclass(frozen=True)
class AttentionTarget(OperationTarget):
    problem: AttentionProblem
    runs_on: BackendMaker = field(default=TritonAttention, kw_only=True)
    has_even_draws: ClassVar[bool] = True
    compiles_slowly: ClassVar[bool] = True

    def on(self, backend: BackendMaker) -> AttentionTarget:
        return replace(self, runs_on=backend)

    def _make_backend(self) -> Backend:
        return self.runs_on(self.problem, self.timed_kinds)

    def __post_init__(self) -> None:
        if type(self) is AttentionTarget and self.problem.geometry().sparse:
            raise InputError("Sparse MLA has a target of its own. Use autotune.SparseMLATarget(problem).")

    @property
    def _is_decode(self) -> bool:
        return isinstance(self.problem, SplitProblem)

    @property
    def timed_kinds(self) -> Sequence[str]:
        """A graph is captured once and replayed at any lengths, so one config must be fast at all of these."""
        if self._is_decode:
            return "short", "full", "uneven"
        return "full", "uneven", *(self.problem.told_kinds if self.problem.geometry().causal else ())

    @property
    def hard_kinds(self) -> Sequence[str]:
        """Other layouts of the cache, and the options that compile to other code."""
        return (*(LAYOUTS[1:] if self.problem.geometry().page_size else ("fused",)), "options")

    @property
    def rehearsal_buckets(self) -> Sequence[int]:
        return (1, 2) if self._is_decode else (64,)

    def usual_trials(self, buckets: int) -> int:
        return 40 + 6 * buckets if self._is_decode else 48

    def memory_bytes(self, size: int) -> int:
        heads = self.problem.geometry()
        tokens = size * heads.queries if self._is_decode else max(size, _PREFILL_TOKENS)
        rows = tokens * heads.kv_heads * heads.group * (heads.key_dim + heads.value_dim)
        return POOL_BYTES + 8 * rows + (1 << 30)  # and the reference's scores

    def reference_bytes(self, size: int) -> int:
        heads = self.problem.geometry()
        tokens = 4 * size * heads.queries if self._is_decode else 4 * size + 16 * _PREFILL_TOKENS
        return 4 * tokens * heads.kv_heads * heads.group * heads.value_dim

    def miniature(self) -> AttentionTarget:
        given, heads = vars(self.problem), self.problem.geometry()
        kv_heads = min(heads.kv_heads, 2)
        most = {"heads": kv_heads * min(heads.group, 16), "kv_heads": kv_heads}
        return replace(self, problem=replace(self.problem, **{name: most[name] for name in most if name in given}))

    def _batch(self, case: Case, site: Site) -> Batch:
        rng, size, is_small = random.Random(repr((site.seed, case.size))), case.size, site.device.is_interpreter
        if not self._is_decode:
            total = size if is_small else _PREFILL_TOKENS
            lengths = [size] * max(1, min(total // size, _MOST_REQUESTS))
            history = 256 if is_small else _HISTORY
            if case.kind == "cached":  # the next turn of a conversation; a long one has less history, to stay quick
                return Batch([min(history, history * 1024 // size) + size], [size])
            if case.kind == "mixed":  # decode steps come first, as the engines order them
                decodes = [history, *(rng.randint(1, history // 4) for _ in range(2 if is_small else 31))]
                return Batch([*decodes, size], [*[1] * len(decodes), size])
            if case.kind != "full":
                lengths = [size, *(rng.randint(1, size) for _ in range(min(2 * len(lengths), _MOST_REQUESTS) - 1))]
            if case.kind in self.timed_kinds:
                return Batch(lengths, lengths)
            queries = [2, 3, 0, 4, min(size, 1500), 1, 5, 0]
            keys = [2, 3, 0, 4, queries[4] + 37, 70, history // 8 + 3, 0]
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

    def inputs(self, case: Case, site: Site) -> Any:
        return self.backend.load(self._arguments(case, site), site)

    def _arguments(self, case: Case, site: Site) -> AttentionArguments:
        batch = self._batch(case, site)
        if case.kind == "options":
            return with_options(self.problem, hostile_inputs(self.problem, batch, "apart", site))
        if case.kind not in self.timed_kinds:
            return hostile_inputs(self.problem, batch, case.kind, site)
        pool_bytes = 8 << 20 if site.device.is_interpreter else POOL_BYTES
        if not self.problem.geometry().page_size:  # a packed batch must lie within the pool
            pool_bytes = max(pool_bytes, ceil_power_of_two(sum(batch.keys) * token_bytes(self.problem)))
        return pooled_inputs(self.problem, batch, pool_bytes, site, case)

    def launch(self, inputs: Any, config: Config, device: Device) -> Any:
        result = super().launch(inputs, config, device)
        return result if isinstance(result, Tensor) else (result[0], _sum_of_weights(result[1]))

    def _exact(self, args: AttentionArguments) -> tuple[Tensor, Tensor]:
        return reference(self.problem.geometry(), args)

    def reference(self, inputs: Any, config: Config) -> Any:
        args = self.backend.plain(inputs)
        result, lse = self._exact(args)
        # A right kernel rounds the weights, and then the result, to the queries' type.
        expected = self.backend.allowed(Expected(result, 0.002 if args.q.dtype == torch.float16 else 0.01))
        tolerance = _FP8_LSE_TOLERANCE if self.problem.query_bytes == 1 else _LSE_TOLERANCE
        return (expected, Expected(_sum_of_weights(lse), tolerance)) if args.return_lse else expected

    def cost(self, inputs: Any) -> Cost:
        inputs = self.backend.plain(inputs)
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
