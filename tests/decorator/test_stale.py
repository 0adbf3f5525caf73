"""A winner goes stale when anything that its kernel uses has changed, and workers check the program's own kernel."""

import sys
from importlib import import_module

import pytest
import torch
import triton
import triton.language as tl

import autotune
from tests.support import HERE

# It copies 64 ones. BLOCK=64 is right only while the limit is 64, and its `do_bench` finds that one the fastest.
LIMIT_KERNEL = """
import dataclasses, enum, functools, os
import triton, triton.language as tl
import autotune
{setup}

def by_programs(call, quantiles):
    return 1.0

@autotune.autotune([triton.Config({{"BLOCK": block}}) for block in (64, 32, 16)], key=[], do_bench=by_programs)
{decorator}
@triton.jit
def kernel(x, out, BLOCK: tl.constexpr{parameter}):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at), mask=tl.arange(0, BLOCK) < {limit})
"""
SETTINGS = "@dataclasses.dataclass(frozen=True)\nclass Settings:\n    limit: int\n"
WAYS = {
    "a helper in a module named like Triton": ("import triton_utils", "triton_utils.limit()"),
    "a dataclass": (f"{SETTINGS}S = tl.constexpr(Settings(64))", "S.value.limit"),
    "an object": ("class Plain: pass\nplain = Plain(); plain.limit = 64\nS = tl.constexpr(plain)", "S.value.limit"),
    "a class's constant": ("class Plain:\n    limit = 64\nS = tl.constexpr(Plain)", "S.value.limit"),
    "a constexpr function's helper": (
        "def inner(): return {'limit': 64}['limit']\n@triton.constexpr_function\ndef limit():\n    return inner()",
        "limit()",
    ),
    "a heuristic's helper": ("def limit(): return 64", "lambda named: limit()"),
    "a cached helper": ("A = {1: 64}\n@functools.cache\ndef limit(): return A[1]", "lambda named: limit()"),
    "a heuristic's default": ("LIMIT = 64", "lambda named, limit=LIMIT: limit"),
    "a partial heuristic": ("def limit(named, n): return n\nH = functools.partial(limit, n=64)", "H"),
}  # fmt: skip
UTILS = "import triton, triton.language as tl\n@triton.jit\ndef limit():\n    return 64\n"


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Returns a function that imports the kernel anew, as the next process would, with this limit in its source."""

    def program(setup, limit, value=64):
        is_heuristic = limit.startswith(("lambda", "H"))
        parts = {
            "setup": setup.replace("64", str(value)),
            "decorator": f'@triton.heuristics({{"LIMIT": {limit}}})' * is_heuristic,
            "parameter": ", LIMIT: tl.constexpr" * is_heuristic,
            "limit": "LIMIT" if is_heuristic else limit,
        }
        (folder := tmp_path / f"version-{len(list(tmp_path.iterdir()))}").mkdir()
        (folder / "limited.py").write_text(LIMIT_KERNEL.format(**parts))
        (folder / "triton_utils.py").write_text(UTILS.replace("64", str(value)))
        (folder / "settings.py").write_text("import triton.language as tl\nLIMIT = tl.constexpr(64)")
        monkeypatch.syspath_prepend(folder)
        for name in ("limited", "triton_utils", "settings"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        return import_module("limited")

    return program


def copied(module):
    x, out = torch.ones(64, device=HERE), torch.zeros(64, device=HERE)
    module.kernel[lambda meta: (64 // meta["BLOCK"],)](x, out)
    return out.sum().item()


def runs():
    return autotune.load_trials()["run"].nunique()


@pytest.mark.parametrize("way", WAYS)
def test_an_edit_to_anything_that_it_uses_makes_a_winner_stale(way, program):
    assert copied(first := program(*WAYS[way])) == 64 and first.kernel.best_config.kwargs["BLOCK"] == 64
    assert copied(program(*WAYS[way])) == 64 and runs() == 1
    assert copied(program(*WAYS[way], value=32)) == 64 and runs() == 2


def test_what_no_digest_can_cover_is_not_stored(program, home, monkeypatch, caplog):
    for limit in ("64", "32"):
        monkeypatch.setenv("MY_LIMIT", limit)
        assert copied(program("", "lambda named: int(os.environ['MY_LIMIT'])")) == 64
    assert "is not stored, because it uses os.environ" in caplog.text and not list(home.glob("*.json"))


def test_a_constant_that_the_program_has_changed_is_checked_as_it_is_now(program, caplog):
    module = program("import settings", "settings.LIMIT")
    module.settings.LIMIT = tl.constexpr(32)
    assert copied(module) == 64 and "the program has changed a constant" in caplog.text
    assert copied(again := program("import settings", "settings.LIMIT")) == 64
    assert again.kernel.best_config.kwargs["BLOCK"] == 64 and runs() == 2


@triton.jit
def one_program(x, out, n, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK >= WIDTH)
    at = tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, mask=at < n), mask=at < n)


def doubled_sum(n, width=1, **options):
    """The smallest block is found the fastest."""
    blocks, times = [triton.Config({"BLOCK": block}) for block in (64, 256, 512)], iter(range(1, 9))
    kernel = autotune.autotune(blocks, ["n"], do_bench=lambda call, quantiles: next(times), **options)(one_program)
    kernel[(1,)](torch.ones(n, device=HERE), out := torch.zeros(n, device=HERE), n, width)
    return out.sum().item()


def test_a_stored_config_that_no_longer_launches_gives_way_to_another(caplog):
    assert doubled_sum(40, width=16) == doubled_sum(40, width=128) == doubled_sum(40, width=128) == 80
    assert caplog.text.count("has a stored config that does not launch") == 1 and runs() == 2


def test_a_reference_checks_each_further_size_of_a_bucket():
    options = {"buckets": {"n": [256]}, "reference": lambda x: 2 * x}
    assert [doubled_sum(n, **options) for n in (40, 50, 200, 200, 256)] == [80, 100, 400, 400, 512]
    assert autotune.load_trials().groupby(["shape", "run"], observed=True).ngroups == 3
