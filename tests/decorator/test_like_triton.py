"""Triton's arguments and members keep their meaning."""

import inspect

import pytest
import torch
import triton
import triton.language as tl

import autotune
from autotune.compat.tuner import wall_clock
from tests.decorator.kernels import HALF, accumulate, configs, double, grid, launch, numbers
from tests.support import HERE, python


def test_it_takes_all_of_tritons_arguments_in_their_order():
    theirs = list(inspect.signature(triton.autotune).parameters)
    assert list(inspect.signature(autotune.autotune).parameters)[: len(theirs)] == theirs


def test_the_cache_has_tritons_keys_and_a_lone_config_is_not_tuned(home):
    theirs, ours = (
        each(configs(), ["n"], do_bench=wall_clock)(double) for each in (triton.autotune, autotune.autotune)
    )
    assert launch(theirs) and launch(ours) and list(ours.cache) == list(theirs.cache)
    assert ours.configs_timings.keys() == set(configs()) and ours.best_config in ours.configs
    ours.cache[next(iter(ours.cache))] = configs(HALF)[0]
    assert not launch(ours)
    trials = len(autotune.load_trials())
    pruning = {"early_config_prune": lambda listed, named, **kwargs: listed[1:2]}
    assert launch(pruned := autotune.autotune(configs(HALF), ["n"], pruning)(double), 50)
    assert launch(autotune.autotune(configs(blocks=[32]), ["n"])(double), 60)
    assert pruned.best_config.kwargs["BLOCK"] == 32 and len(autotune.load_trials()) == trials


def test_a_model_of_performance_keeps_its_best():
    pruning = {"perf_model": lambda BLOCK, **others: BLOCK, "top_k": 2}
    assert launch(autotune.autotune(configs(), ["n"], pruning)(double))
    assert set(autotune.load_trials()["config_BLOCK"]) == {32, 64}


@pytest.mark.parametrize("is_stored", [False, True])
def test_reset_to_zero_holds_for_a_keys_first_call_only(is_stored):
    x, total = numbers(), torch.full((1,), 5.0, device=HERE)
    if is_stored:
        autotune.autotune(configs(), ["n"], reset_to_zero=["total"])(accumulate)[grid](x, total.clone(), 200)
    kernel = autotune.autotune(configs(), ["n"], reset_to_zero=["total"])(accumulate)
    for calls in (1, 2):
        kernel[grid](x, total, 200)
        torch.testing.assert_close(total[0], calls * x.sum())


def test_hooks_that_keep_state_run_in_this_process_and_a_restoring_one_hides_no_fault(caplog):
    events, saved = [], []

    def before(args, reset_only=False):
        events.append("reset" if reset_only else "before")
        saved.append(args["out"].clone())

    def after(args, exception):
        events.append("after")
        args["out"].copy_(saved.pop())

    assert launch(kernel := autotune.autotune(configs(HALF), ["n"], pre_hook=before, post_hook=after)(double))
    assert events == ["before", "after"] * (len(events) // 2) + ["reset"] and len(events) > 8
    assert "in this process" in caplog.text and "`events`" in caplog.text and "1 of 4 configs" in caplog.text
    events.clear()
    assert launch(kernel) and not events


def test_the_users_do_bench_decides_among_the_right_configs():
    times = iter([0.1, 3.0, 1.0, 2.0])
    kernel = autotune.autotune(configs(HALF), ["n"], do_bench=lambda call, quantiles: [next(times)] * 3)(double)
    assert launch(kernel) and kernel.best_config.kwargs == {"BLOCK": 64, "FAULT": 0}


@triton.jit
def guided(x, out, n, EVEN: tl.constexpr, BLOCK: tl.constexpr, TWICE: tl.constexpr, FAULT: tl.constexpr = 0):
    tl.static_assert(TWICE == 2 * BLOCK and BLOCK != 16)
    double(x, out, n, TWICE, FAULT)


def test_heuristics_above_feed_the_key_and_those_below_see_the_config(caplog):
    below = triton.heuristics({"TWICE": lambda args: 2 * args["BLOCK"]})(guided)
    tuner = autotune.autotune(configs(HALF, blocks=(16, 32, 64)), ["EVEN"])(below)
    kernel = triton.heuristics({"EVEN": lambda args: args["n"] % 2 == 0})(tuner)
    for n in (200, 100, 101):
        x = numbers(n)
        kernel[lambda meta: (triton.cdiv(meta["n"], meta["TWICE"]),)](x, out := torch.empty_like(x), n)
        assert torch.equal(out, 2 * x)
    assert [key[0] for key in tuner.cache] == [True, False] and "in this process" not in caplog.text


def test_warming_up_tunes_nothing():
    tuner = autotune.autotune(configs(), ["n"])(double)
    for kernel in (tuner, triton.heuristics({})(tuner)):
        kernel.warmup(torch.float32, torch.float32, 6, grid=(1,))
    assert not tuner.cache and autotune.load_trials().empty


def test_a_call_that_triton_would_refuse_is_refused():
    with pytest.raises(ValueError, match="Conflicting meta-parameters: BLOCK"):
        autotune.autotune(configs(), ["n"])(double)[grid](numbers(), numbers(), 200, BLOCK=32)
    with pytest.raises(TypeError, match="'n'"):
        autotune.autotune(configs(), [])(double)[(1,)](numbers(), numbers())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ignore": ["outt"]}, "Did you mean out?"),
        ({"buckets": ["x"]}, "not in the key"),
        ({"buckets": {"n": 8}}, "Give sizes"),
        ({"space": {"BLOK": [1]}}, "Did you mean BLOCK?"),
        ({"space": {"BLOCK": 64}}, "List its values"),
        ({"space": {"BLOCK": [tl.float32]}}, "cannot search"),
        ({"space": {"BLOCK": range(1000), "FAULT": range(1000)}}, "List fewer"),
        ({"space": [1]}, "Give a dict"),
        ({"reference": 3}, "Give a function"),
        ({"tolerance": -1}, "relative error"),
        ({"trials": 0}, "above 0"),
    ],
)
def test_bad_options_are_refused_where_the_kernel_is_defined(options, words):
    with pytest.raises(autotune.InputError) as refusal:
        autotune.autotune(configs(), ["n"], **options)(double)
    assert words in str(refusal.value)


def test_a_space_is_searched_and_its_fast_wrong_corner_cannot_win_the_vote():
    space = {"BLOCK": [8, 16, 32, 64, 128, 256], "num_warps": [1, 2, 4, 8], "num_stages": [1, 2, 3]}
    wrong_when_large = triton.heuristics({"FAULT": lambda args: HALF * (args["BLOCK"] >= 128)})(double)
    pruning = {"early_config_prune": lambda listed, named, **kwargs: [each for each in listed if each.num_warps < 8]}
    assert launch(autotune.autotune(key=["n"], space=space, trials=34, prune_configs_by=pruning)(wrong_when_large))
    tried = autotune.load_trials().query("phase == 'search'")
    assert len(tried) == tried["config"].nunique() == 34 and tried["config_num_warps"].max() == 4
    assert list(tried["status"] == "ok") == list(tried["config_BLOCK"] < 128)


COMPILING = """
import pickle, sys, tempfile, pathlib, torch, triton
from autotune import device
from autotune.decorator.arguments import Arguments
from autotune.decorator.children import CallCompiler
from autotune.decorator.job import Candidate, Job, Launch
from autotune.workers.parcel import pack_whole
from tests.decorator.test_like_triton import guided

arguments, memories = Arguments.of({"x": (x := torch.zeros(64))[1:], "out": x, "n": 63})
Job(guided, arguments, {}).save(folder := pathlib.Path(sys.argv[1]), memories)
compiler = CallCompiler(device.named("sm_90"))
for block in (16, 32):
    launch = Launch({"EVEN": False, "BLOCK": block, "TWICE": 2 * block}, (1,), None)
    failure = compiler.compile(Candidate(0, "{}", pack_whole(launch)), [1], folder).failure
    print(failure and failure.cause.split(":")[0])
print(["tt.divisibility" in line for line in compiler._kernels[0].asm["ttir"].split("%out")[0].split("%x")[1:]])
"""


def test_the_compilers_build_a_call_for_a_gpu_with_its_own_alignment(tmp_path):
    ran = python("-c", COMPILING, tmp_path)
    assert ran.stdout.split() == ["CompileTimeAssertionFailure", "None", "[False]"], ran.stderr
