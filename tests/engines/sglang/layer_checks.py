"""The plugin and the comparison in SGLang's own layer. `test_plugin.py` runs these in a process of their own."""

from tests.engines.sglang.on_cpu import stand_in

stand_in()

from contextlib import contextmanager
from functools import partial
from pkgutil import resolve_name

import pytest
import torch
from sglang.srt.plugins.hook_registry import HookRegistry

from autotune import MoEProblem, MoETarget
from autotune.engines.baseline import layer_on
from autotune.engines.sglang import lone_layer
from autotune.engines.sglang.engine import SGLANG
from autotune.engines.sglang.moe import baseline, hook
from autotune.engines.sglang.plugin import register
from autotune.errors import AutotuneError
from autotune.measure import correctness
from autotune.store.comparisons import OURS
from autotune.target import Case
from tests.engines.layers import assert_only_its_hooks_go_off, checked, each_need, forget_plugin, launched_sizes
from tests.support import DEVICE, site, store_choice

SMALL = MoEProblem(4, 256, 128, 2)
FORMATS = [
    SMALL,
    MoEProblem(4, 256, 128, 2, "fp8"),
    MoEProblem(4, 256, 128, 2, "fp8", scales="channel", global_experts=8),
    MoEProblem(4, 256, 128, 2, activation="swigluoai", bias=True),
    MoEProblem(4, 256, 128, 2, ungated=True),
]
HOOKED = [
    "sglang.srt.layers.moe.moe_runner.runner.MoeRunner.run",
    "sglang.srt.model_executor.model_runner.ModelRunner.load_model",
    "sglang.srt.layers.attention.flashattention_backend.FlashAttentionBackend.forward_decode",
    "sglang.kernels.ops.moe.moe_fused_gate.moe_fused_gate",
    "sglang.srt.layers.moe.topk.biased_grouped_topk",
    "sglang.srt.layers.moe.topk.biased_grouped_topk_gpu",
]


@pytest.fixture(autouse=True)
def plugin_is_taken_out_again(monkeypatch):
    for target in HOOKED:
        monkeypatch.setattr(target, resolve_name(target))
    HookRegistry.reset()
    forget_plugin(monkeypatch)


@pytest.mark.parametrize("problem", FORMATS[:1] if DEVICE.is_interpreter else FORMATS, ids=str)
def test_its_default_is_the_triton_runner_which_passes_the_check(problem):
    assert baseline.candidates(problem).default == "TRITON" and checked(SGLANG, problem, "TRITON") is None


@pytest.mark.parametrize("problem", FORMATS[:3], ids=str)
def test_a_runner_that_it_lacks_for_the_format_is_neither_timed_nor_refused(problem):
    candidates = baseline.candidates(problem)
    assert not {"ASCEND", "INTEL_XPU", "LORA_MARLIN"} & {*candidates.flags, *candidates.refused}
    assert ("DEEP_GEMM" in {*candidates.flags, *candidates.refused}) == (problem.scales != "channel")


def test_no_other_runner_is_taken_for_a_default_that_has_none(monkeypatch):
    build = baseline._build
    monkeypatch.setattr(baseline, "_build", lambda p, flag: build(p, "lora_marlin" if flag == "auto" else flag))
    with pytest.raises(AutotuneError, match="default has no runner"):
        baseline.candidates(FORMATS[2])


@pytest.mark.parametrize("problem", FORMATS, ids=str)
def test_ours_passes_it_through_the_plugin(problem):
    assert checked(SGLANG, problem, OURS) is None


@pytest.mark.parametrize("won", [(), (1, 16)])
def test_from_its_entry_point_ours_runs_only_where_it_won(won, home, monkeypatch, caplog):
    if won:
        store_choice(home, SMALL, "TRITON", {size: 5 if size in won else 20 for size in (1, 4, 16)}, "sglang")
    monkeypatch.setenv("AUTOTUNE_SGLANG", "1")
    register()
    HookRegistry.apply_hooks()
    target, place = MoETarget(SMALL).on(partial(layer_on, SGLANG, name="TRITON")), site()
    ours = launched_sizes(monkeypatch)
    for size in (1, 4, 16):
        step = target.inputs(Case(size, "uniform"), place)
        correctness.check(step.run(), target.reference(step, None))
    assert tuple(ours) == won and caplog.text.count("SGLang's TRITON") == 1


@pytest.mark.parametrize("need", each_need(SGLANG), ids=lambda need: need.name)
def test_a_broken_need_turns_off_only_the_hooks_that_have_it(need, monkeypatch, caplog):
    assert_only_its_hooks_go_off(SGLANG, need, monkeypatch, caplog)


def test_a_step_in_which_ours_cannot_read_what_it_needs_is_served_by_sglang(monkeypatch, caplog):
    monkeypatch.setenv("AUTOTUNE_SGLANG", "all")
    register()
    target, place = MoETarget(SMALL).on(partial(layer_on, SGLANG, name="TRITON")), site()
    step = target.inputs(Case(4, "uniform"), place)
    correctness.check(step.run(), target.reference(step, None))
    monkeypatch.setattr(hook.RunnerSteps, "_arguments", lambda self, step: step.weights.a_renamed_member)
    for _ in range(2):
        correctness.check(step.run(), target.reference(step, None))
    assert caplog.text.count("a_renamed_member") == 1


def test_a_compiled_layer_stays_sglangs_with_one_line(monkeypatch, caplog):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert [hook._run(None, lambda *step: "theirs", None, None, None) for _ in range(2)] == ["theirs"] * 2
    assert caplog.text.count("A compiled MoE layer") == 1


def test_a_result_of_its_own_comes_from_the_pool_that_the_all_reduce_reads(monkeypatch):
    @contextmanager
    def pool(group, disabled):
        events.append("open" if not disabled else "off")
        yield
        events.append("close")

    events, allocate = [], torch.empty_like
    lone_layer.start()
    monkeypatch.setattr(hook, "use_symmetric_memory", pool)
    monkeypatch.setattr(hook, "is_allocation_symmetric", lambda: True)
    monkeypatch.setattr(torch, "empty_like", lambda x: events.append("allocate") or allocate(x))
    assert hook._new_result(torch.zeros(2, 4)).shape == (2, 4) and events == ["open", "allocate", "close"]
