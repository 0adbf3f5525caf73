"""Draws the forms of each operation that the docs allow: types, widths, head counts, pages and options."""

from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

import autotune
from autotune.problem import Problem


class Form(NamedTuple):
    problem: Problem
    options: tuple[str, ...] = ()  # of the function, which are no part of the problem

    def in_words(self) -> str:
        return " ".join([self.problem.in_words(), *self.options])


def _attention(rng: Random) -> tuple[dict[str, Any], tuple[str, ...]]:
    kv_heads = rng.choice([1, 2, 4, 8])
    dtype, kv_dtype = rng.choice([("bf16", None)] * 3 + [("fp16", None), ("bf16", "fp8"), *[("fp8", "fp8")] * 2])
    fields = {
        "heads": kv_heads * rng.choice([1, 2, 4, 5, 6, 8, 12, 16]),
        "kv_heads": kv_heads,
        "head_dim": rng.choice([64, 80, 96, 128, 128, 192, 256]),
        "page_size": rng.choice([1, 16, 16, 32, 64, 256, 544]),
        "window": rng.choice([None, None, None, 128, 1024]),
    }
    options = tuple(name for name in ("sinks", "softcap") if rng.random() < 0.25)
    return {**fields, "dtype": dtype, "kv_dtype": kv_dtype}, options


def _decode(rng: Random) -> Form:
    fields, options = _attention(rng)
    return Form(autotune.DecodeProblem(**fields, queries=rng.choice([1, 1, 2, 4, 8])), options)


def _varlen(rng: Random) -> Form:
    fields, options = _attention(rng)
    if fields["kv_dtype"] is None and rng.random() < 0.4:
        return Form(autotune.VarlenProblem(**fields | {"page_size": None}, causal=rng.random() < 0.5), options)
    return Form(autotune.VarlenProblem(**fields, causal=True), options)


def _mla(rng: Random) -> Form:
    shape = {"heads": rng.choice([8, 16, 20, 32, 64, 128]), "queries": rng.choice([1, 1, 2, 4])}
    if rng.random() < 0.4:
        return Form(autotune.MLAProblem(**shape, dtype="fp8", kv_dtype="fp8"))
    more = {
        "latent": rng.choice([256, 512]),
        "page_size": rng.choice([1, 16, 64]),
        "dtype": rng.choice(["bf16", "fp16"]),
    }
    return Form(autotune.MLAProblem(**shape, **more))


def _sparse_mla(rng: Random) -> Form:
    return Form(autotune.SparseMLAProblem(rng.choice([8, 16, 32, 64, 128]), topk=rng.choice([512, 1024, 2048])))


def _moe(rng: Random) -> Form:
    experts, topk = rng.choice([(8, 2), (16, 1), (32, 4), (64, 6), (128, 8), (160, 8)])
    hidden = rng.choice([1024, 2048, 2560, 3072, 4096])
    intermediate = rng.choice([256, 384, 768, 1408] if experts > 16 else [1792, 3584])
    weights = rng.choice(
        [
            {"dtype": "bf16"},
            {"dtype": "fp16"},
            {"dtype": "bf16", "activation": "swigluoai", "bias": True},
            {"dtype": "bf16", "ungated": True},
            {"dtype": "fp8"},
            {"dtype": "fp8", "scales": "channel"},
            {"dtype": "fp8", "scales": "tensor", "static_scales": True},
            {"dtype": "mxfp4"},
            {"dtype": "nvfp4"},
            {"dtype": "int4", "group_size": rng.choice([32, 128]), "zero_points": rng.random() < 0.5},
        ]
    )
    everywhere = experts * rng.choice([1, 1, 4])
    return Form(autotune.MoEProblem(experts, hidden, intermediate, topk, **weights, global_experts=everywhere))


def _linear(rng: Random) -> Form:
    n, k = rng.choice([256, 1536, 2560, 4096, 7168, 12288]), rng.choice([512, 1536, 2048, 4096, 7168])
    weights = rng.choice(
        [{"dtype": "bf16"}, {"dtype": "fp16"}, {"dtype": "fp8"}, {"dtype": "fp8", "scales": "channel"}]
    )
    return Form(autotune.LinearProblem(n, k, **weights))


def _norm(rng: Random) -> Form:
    width = rng.choice([512, 1536, 2880, 4096, 7168])
    return Form(
        autotune.NormProblem(width, dtype=rng.choice(["bf16", "fp16"]), fp8=width % 128 == 0 and rng.random() < 0.4)
    )


def _rope(rng: Random) -> Form:
    kv_heads, width, cache = rng.choice([1, 2, 8]), rng.choice([64, 128, 256]), rng.choice([None, "fp8"])
    return Form(autotune.RopeProblem(kv_heads * rng.choice([4, 6, 8]), kv_heads, width, kv_dtype=cache))


def _route(rng: Random) -> Form:
    scoring = rng.choice(["softmax", "sigmoid", "sqrtsoftplus"])
    groups = (8, 4) if scoring == "sigmoid" and rng.random() < 0.5 else ()
    shape = rng.choice([64, 128, 160, 256, 384, 512]), rng.choice([4, 6, 8])
    return Form(autotune.RouteProblem(*shape, scoring, scoring != "softmax", *groups))


def _activate(rng: Random) -> Form:
    return Form(autotune.ActivateProblem(rng.choice([256, 1408, 2048, 5632]), gate_width=rng.choice([None, 2048])))


def _delta(rng: Random) -> Form:
    key_heads = rng.choice([2, 4, 16])
    return Form(
        autotune.DeltaProblem(key_heads, key_heads * rng.choice([1, 2, 4]), state_dtype=rng.choice(["fp32", "bf16"]))
    )


# By operation: how to draw a form, and how many make a sample.
_DRAWS: dict[str, tuple[Callable[[Random], Form], int]] = {
    "decode": (_decode, 16),
    "varlen": (_varlen, 14),
    "mla": (_mla, 6),
    "sparse-mla": (_sparse_mla, 3),
    "moe": (_moe, 10),
    "linear": (_linear, 6),
    "norm": (_norm, 3),
    "rope": (_rope, 3),
    "route": (_route, 3),
    "activate": (_activate, 2),
    "delta": (_delta, 2),
}
OPS = tuple(_DRAWS)


def sample(op: str, seed: int) -> list[Form]:
    (draw, count), rng = _DRAWS[op], Random(f"{op} {seed}")
    return [draw(rng) for _ in range(count)]
