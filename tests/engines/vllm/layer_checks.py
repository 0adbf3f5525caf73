"""The plugin and the comparison in vLLM's own layers. `test_plugin.py` runs these in a process of their own."""

from tests.engines.vllm.on_cpu import stand_in_for_cuda

stand_in_for_cuda()

import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.config import LoadConfig
from vllm.model_executor.layers.fused_moe import GateLinear
from vllm.model_executor.layers.fused_moe.experts.fused_batched_moe import BatchedTritonExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.quantization.utils.flashinfer_utils import (
    interleave_w13_up_gate_for_flashinfer_cutedsl_sm90,
)
from vllm.v1.attention.backends import registry
from vllm.v1.attention.backends.mla.index_group import SparseMLAIndexGroupBuilder
from vllm.v1.worker.worker_base import WorkerBase

from autotune import (
    ActivateProblem,
    DecodeProblem,
    DeltaProblem,
    LinearProblem,
    MLAProblem,
    MoEProblem,
    NormProblem,
    RopeProblem,
    RouteProblem,
    SparseMLAProblem,
    SparseMLATarget,
    VarlenProblem,
)
from autotune.engines import plugin
from autotune.engines.baseline import baseline_of
from autotune.engines.choosing import Choice
from autotune.engines.plugin import Plugin, Switch
from autotune.engines.vllm import lone_layer
from autotune.engines.vllm.attention import baseline as attention
from autotune.engines.vllm.attention.hook import parts_of
from autotune.engines.vllm.engine import VLLM
from autotune.engines.vllm.in_worker import RandomWeights
from autotune.engines.vllm.mla.impl import LatentStep
from autotune.engines.vllm.moe import baseline as layers
from autotune.engines.vllm.moe import hook as moe
from autotune.engines.vllm.moe import problem as problems
from autotune.engines.vllm.needs import REPORTING
from autotune.engines.vllm.plugin import register
from autotune.engines.vllm.sparse_mla import baseline as sparse
from autotune.errors import InputError, MemoryTakenError
from autotune.measure import correctness
from autotune.moe.inputs import make_inputs
from autotune.moe.kernels.launch import most_scratch_bytes
from autotune.registry import OPERATIONS
from autotune.runtime import serving
from autotune.runtime.launching import LENT
from autotune.store.comparisons import OURS
from autotune.target import Case
from tests.engines.layers import (
    assert_only_its_hooks_go_off,
    checked,
    each_need,
    hooks_of,
    install,
    launched_sizes,
)
from tests.engines.vllm.served import ALL_SIZES, SMALL, Layer, plugin_is_taken_out_again, said  # noqa: F401
from tests.support import DEVICE, site, store_choice

EACH_KIND = [
    SMALL,
    DecodeProblem(2, 1, 64, page_size=64, queries=2),
    VarlenProblem(4, 2, 64, causal=True, page_size=64, window=40),
    MLAProblem(16, queries=2),
    SparseMLAProblem(16, topk=128),
]
SHORT = [
    LinearProblem(48, 64),
    LinearProblem(24, 64, float32_out=True),
    LinearProblem(64, 32, heads=2, transposed=True),
    pytest.param(LinearProblem(256, 256, "fp8"), marks=pytest.mark.gpu),
    pytest.param(LinearProblem(256, 256, "fp8", scales="channel"), marks=pytest.mark.gpu),
    NormProblem(64),
    pytest.param(NormProblem(32, 4, gated=True), marks=pytest.mark.gpu),
    pytest.param(NormProblem(256, fp8=True), marks=pytest.mark.gpu),
    pytest.param(RopeProblem(4, 2, 64), marks=pytest.mark.gpu),
    pytest.param(RopeProblem(4, 1, 64, 512, kv_dtype="fp8"), marks=pytest.mark.gpu),
    RouteProblem(16, 4),
    pytest.param(RouteProblem(256, 8, "sigmoid", True, 8, 4), marks=pytest.mark.gpu),
    pytest.param(RouteProblem(256, 6, "sqrtsoftplus", True), marks=pytest.mark.gpu),
    ActivateProblem(64, gate_width=32),
    ActivateProblem(64, ungated=True),
    pytest.param(DeltaProblem(2, 4, 128, 128), marks=pytest.mark.gpu),
]
OTHERS = [
    MoEProblem(4, 256, 128, 2, "fp8"),
    MoEProblem(4, 256, 128, 2, "fp8", scales="channel", global_experts=10),
    pytest.param(MoEProblem(4, 256, 128, 2, "fp8", scales="tensor", static_scales=True), marks=pytest.mark.gpu),
    MoEProblem(4, 256, 128, 2, activation="swigluoai", bias=True),
    MoEProblem(4, 256, 128, 2, ungated=True),
    MoEProblem(4, 288, 160, 2, "mxfp4", activation="swigluoai", bias=True),
    MoEProblem(4, 256, 128, 2, "mxfp4", swiglu_limit=10, global_experts=10),
    MoEProblem(4, 256, 128, 2, "nvfp4", ungated=True),
    MoEProblem(4, 256, 128, 2, "int4", group_size=32, zero_points=True),
    DecodeProblem(2, 1, 64, page_size=64, kv_dtype="fp8"),
    DecodeProblem(2, 1, 64, page_size=64, dtype="fp8", kv_dtype="fp8"),
    VarlenProblem(2, 1, 64, causal=True, page_size=64, dtype="fp8", kv_dtype="fp8"),
    MLAProblem(16, dtype="fp8", kv_dtype="fp8"),
    MoEProblem(4, 256, 128, 2, "int4", group_size=32, activation_dtype="fp8"),
    pytest.param(SparseMLAProblem(16, topk=128, kv_dtype="fp8"), marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("problem", EACH_KIND, ids=str)
def test_vllms_default_passes_the_check(problem):
    candidates = baseline_of(VLLM, problem.op).candidates(problem)
    assert checked(VLLM, problem, candidates.default, candidates.flags[candidates.default]) is None


@pytest.mark.parametrize("problem", SHORT, ids=str)
def test_each_of_vllms_ways_for_a_short_launch_passes_it_and_so_does_ours(problem):
    names = baseline_of(VLLM, problem.op).candidates(problem).flags
    assert [checked(VLLM, problem, name) for name in (*names, OURS)] == [None] * (len(names) + 1)


@pytest.mark.parametrize("problem", EACH_KIND + OTHERS, ids=str)
def test_ours_passes_it_through_the_plugin(problem):
    assert checked(VLLM, problem, OURS) is None


@pytest.mark.gpu
def test_sparse_layers_that_share_an_indexer_convert_its_choice_once():
    install(VLLM, Switch(forced=frozenset({"sparse-mla"})))
    target, ours = SparseMLATarget(problem := SparseMLAProblem(16, topk=128)), []
    args = target.inputs(Case(3, target.timed_kinds[0]), site())
    requests, places = sparse._as_requests(args, problem.page_size)
    config = attention.start(problem, tokens=3)
    config.cache_config.num_gpu_blocks = len(args.k)
    shared = {"topk_indices_buffer": places, "index_group_builder": SparseMLAIndexGroupBuilder(places)}
    for _ in range(2):
        config.compilation_config.static_forward_context.clear()
        with lone_layer.building(config):
            ours.append(attention.build(problem, config, args.scale, use_sparse=True, **shared))
    metadata = attention.step_metadata(config, ours[1], requests)
    for layer in ours:
        result = layer.impl.forward_mqa(args.q[:, 0], args.k[:, :, 0], metadata, layer)[0]
        assert layer.impl.autotune_steps.choices[None].is_ours(3)
        correctness.check(result.unsqueeze(1), target.reference(args, None))
        places.fill_(-1)  # so the second layer can have its keys only from the first


def test_under_shardq_only_its_own_steps_stay_vllms():
    install(VLLM, Switch(forced=frozenset({"sparse-mla"})))
    target = SparseMLATarget(problem := SparseMLAProblem(16, topk=128))
    args = target.inputs(Case(3, target.timed_kinds[0]), site())
    requests, places = sparse._as_requests(args, problem.page_size)
    with lone_layer.building(config := attention.start(problem, tokens=3)):
        config.cache_config.num_gpu_blocks = len(args.k)
        layer = attention.build(problem, config, args.scale, use_sparse=True, topk_indices_buffer=places)
    metadata, layer.impl.use_shardq = attention.step_metadata(config, layer, requests), True

    def served(queries):
        return layer.impl.autotune_steps.serve(LatentStep(queries, args.k[:, :, 0], metadata, layer))

    assert served(args.q[:, 0].repeat(1, 2, 1)) is None  # the heads of two GPUs
    correctness.check(served(args.q[:, 0])[0].unsqueeze(1), target.reference(args, None))
    metadata.shardq = object()  # the decoding requests beside such a prompt
    assert served(args.q[:, 0]) is None


def attention_step(problem, size):
    """A new layer of a server that was started with AUTOTUNE_VLLM=1, and a step that it has served rightly."""
    install(VLLM, Switch(is_measured=True))
    target, place = OPERATIONS[problem.op].target(problem), site()
    backend = (sparse if problem.op == "sparse-mla" else attention).Layer(problem, target.timed_kinds, plugin=None)
    step = backend.load(target.inputs(Case(size, target.timed_kinds[0]), place), place)
    correctness.check(step.run(), backend.allowed(target.reference(step.plain, None)))
    return place.kept[backend][1], step


@pytest.mark.parametrize("problem", EACH_KIND[1:], ids=str)
def test_where_ours_wins_nothing_later_steps_go_straight_to_vllms_own_attention(problem, monkeypatch):
    layer, step = attention_step(problem, 2)
    asked = []
    monkeypatch.setattr(type(layer.impl.autotune_steps), "run", lambda *call: asked.append(call))
    step.run()
    assert not layer.impl.autotune_steps.is_on and not asked


@pytest.mark.parametrize("problem", EACH_KIND[1:], ids=str)
@pytest.mark.parametrize("when", ["at the first step", "later"])
def test_attention_whose_hook_cannot_read_what_it_needs_is_served_by_vllm(problem, when, home, monkeypatch, caplog):
    default = baseline_of(VLLM, problem.op).candidates(problem).default
    store_choice(home, problem, default, dict.fromkeys(problem.buckets, 5))
    unread = property(lambda step: step.a_renamed_member)
    step_class = "autotune.engines.vllm." + (
        "mla.impl.LatentStep" if "mla" in problem.op else "attention.hook.AttentionStep"
    )
    if when == "at the first step":
        monkeypatch.setattr(f"{step_class}.layer", unread)
    _, step = attention_step(problem, 2)
    assert serving.has_served(problem) == (when == "later")
    monkeypatch.setattr(f"{step_class}.layer", unread)
    right = OPERATIONS[problem.op].target(problem).reference(step.plain, None)
    for _ in range(2):
        correctness.check(step.run(), attention.Layer(problem, name=default, plugin=None).allowed(right))
    assert sum("a_renamed_member" in line for line in said(caplog)) == 1


def test_a_step_is_declined_once_and_only_for_the_layers_with_those_choices(home, monkeypatch):
    problem = DecodeProblem(2, 1, 64, page_size=64)
    store_choice(home, problem, baseline_of(VLLM, problem.op).candidates(problem).default, {1: 5, 2: 20})
    layer, step = attention_step(problem, 2)
    asked, is_ours = [], Choice.is_ours
    monkeypatch.setattr(Choice, "is_ours", lambda *args: (asked.append(args[1]), is_ours(*args))[1])
    step.run()
    assert asked == [] and not serving.has_served(problem)
    layer.impl.autotune_steps.choices = {1: Choice(VLLM, problem, DEVICE, "any", is_forced=True)}
    step.run()
    assert asked == [2] and serving.has_served(problem)


def test_a_layer_that_the_plugin_leaves_alone_is_not_timed_as_ours(monkeypatch):
    monkeypatch.setattr("autotune.engines.vllm.moe.problem._ACTIVATIONS", {})
    assert "because its activation is silu" in checked(VLLM, SMALL, OURS).cause


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.unlink(), "has not been compared on"),
        (lambda path: path.write_text(path.read_text()[:-40]), "is not JSON"),
        (lambda path: path.write_text(path.read_text().replace('"version": "0', '"version": "9')), "is stale"),
        (lambda path: path.write_text(path.read_text().replace("TRITON", "HUMMING")), "TRITON was not timed"),
    ],
)
def test_without_a_true_comparison_vllm_keeps_its_own_class_after_one_line(spoil, words, home, caplog, run):
    spoil(store_choice(home, SMALL, "TRITON", dict.fromkeys(ALL_SIZES, 5)))
    assert [type(Layer().kernel.fused_experts) for _ in range(2)] == [TritonExperts] * 2
    (line,) = said(caplog)
    assert "stays on vLLM's TRITON" in line and words in line
    assert words in run("missing")[1]


def test_each_step_goes_to_the_one_that_won_its_size_and_the_workspace_is_only_for_theirs(home, monkeypatch):
    store_choice(home, SMALL, "TRITON", {size: 20 if size in (4, 8) else 5 for size in ALL_SIZES})
    layer, ours = Layer(), launched_sizes(monkeypatch)
    for size in (1, 4, 12, 13):
        layer.check(size)
    assert ours == [1, 13]
    experts, others = layer.kernel.fused_experts, (256, 256, 2, 4, 4, None, layer.experts.activation)
    assert experts.workspace_shapes(8192, *others)[:2] == TritonExperts.workspace_shapes(experts, 12, *others)[:2]
    assert experts.workspace_shapes(2, *others)[:2] == ((0,), (0,))


@pytest.mark.interpreter
def test_ours_reads_flashinfers_rows_and_leaves_it_the_step_in_which_it_tunes(home, monkeypatch):
    """vLLM's Triton experts stand in for FlashInfer's, which need a GPU."""
    store_choice(home, SMALL, "FLASHINFER_CUTEDSL", {size: 20 if size == 4 else 5 for size in ALL_SIZES})
    monkeypatch.setattr(moe, "backend_of", lambda method: "FLASHINFER_CUTEDSL")
    layer, ours = Layer(), launched_sizes(monkeypatch)
    experts, weights = layer.kernel.fused_experts, layer.experts.w13_weight
    experts.__class__ = type("AutotunedFlashInferExperts", (type(experts),), {})
    tuner = SimpleNamespace(get=lambda: SimpleNamespace(is_tuning_mode=True))
    with monkeypatch.context() as tuning:
        tuning.setitem(sys.modules, "flashinfer.autotuner", SimpleNamespace(AutoTuner=tuner))
        layer.check(2)
    assert ours == []
    weights.data.copy_(interleave_w13_up_gate_for_flashinfer_cutedsl_sm90(weights.data))
    layer.check(2)
    assert ours == [2]


@pytest.mark.parametrize(
    ("variables", "backend", "dtype", "rounds"),
    [
        ({}, "HUMMING", "mxfp4", False),
        ({"AUTOTUNE_ACTIVATION_DTYPE": "fp8"}, "MARLIN", "int4", True),
        ({"AUTOTUNE_ACTIVATION_DTYPE": "fp8"}, "TRITON", "bf16", False),
        ({"VLLM_HUMMING_INPUT_QUANT_CONFIG": '{"dtype": "float8e4m3"}'}, "HUMMING_FP8", "nvfp4", True),
        ({"VLLM_HUMMING_INPUT_QUANT_CONFIG": '{"dtype": "float8e4m3"}'}, "MARLIN", "nvfp4", False),
        ({"VLLM_HUMMING_INPUT_QUANT_CONFIG": '{"dtype": "float8e4m3"}'}, "HUMMING", "int4", False),
        ({"VLLM_HUMMING_INPUT_QUANT_CONFIG": '{"dtype": "bfloat16"}'}, "HUMMING", "mxfp4", False),
    ],
)
def test_rows_are_rounded_only_where_vllm_would_or_the_user_asks(variables, backend, dtype, rounds, monkeypatch):
    layer = layers.build(MoEProblem(4, 256, 128, 2, dtype), lone_layer.start(torch.bfloat16), "auto").routed_experts
    monkeypatch.setattr(problems, "backend_of", lambda method: backend)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert problems.problem_of(layer.moe_config, layer.quant_method).activation_dtype == ("fp8" if rounds else None)


@pytest.mark.parametrize("problem", [SMALL, MoEProblem(4, 256, 128, 2, "nvfp4")], ids=str)
def test_steps_that_vllm_captures_are_lent_its_workspace_for_their_scratch(problem, home, monkeypatch):
    store_choice(home, problem, layers.candidates(problem).default, dict.fromkeys(ALL_SIZES, 5))
    layer, lent = Layer(problem=problem, graphed=64).experts, []
    monkeypatch.setattr("autotune.moe.op.launch", lambda *given, **options: lent.append(LENT.get().nbytes))
    args = make_inputs(problem, Case(3, "uniform"), site())
    layer.quant_method.apply(layer, args.x, args.topk_weights, args.topk_ids, None, None)
    assert lent == [most_scratch_bytes(problem, 64)]


@pytest.mark.parametrize(("ours", "is_lent"), [({1, 2}, True), ({128}, False)])
def test_a_workspace_that_was_sized_by_a_step_of_theirs_also_holds_our_scratch(ours, is_lent, home):
    store_choice(home, SMALL, "TRITON", {size: 5 if size in ours else 20 for size in ALL_SIZES})
    layer = Layer(graphed=64)
    experts, sizes = layer.kernel.fused_experts, (64, 256, 256, 2, 4, 4, None, layer.experts.activation)
    first, second, result = TritonExperts.workspace_shapes(experts, *sizes)
    second = (most_scratch_bytes(SMALL, 64) // 2,) if is_lent else second
    assert experts.workspace_shapes(*sizes) == (first, second, result)
    layer.check(64)


def test_a_back_end_that_needs_an_all_to_all_is_not_timed(monkeypatch):
    monkeypatch.setattr(BatchedTritonExperts, "_supports_current_device", staticmethod(lambda: True))
    candidates = layers.candidates(SMALL)
    assert "all-to-all" in candidates.refused["BATCHED_TRITON"] and "BATCHED_TRITON" not in candidates.flags


def test_back_ends_are_tried_with_one_set_of_weights_at_a_time(monkeypatch):
    built = []

    def build(*given, plain=layers.build):
        assert not any(each.routed_experts.w13_weight.numel() for each in built)
        built.append(plain(*given))
        return built[-1]

    monkeypatch.setattr(layers, "build", build)
    assert "--moe-backend triton" in layers.candidates(SMALL).flags.values() and len(built) > 1


def test_a_back_end_that_no_longer_builds_says_why(monkeypatch):
    def build(problem, config, flag, plain=layers.build):
        if flag == "cutlass":
            raise error
        return plain(problem, config, flag)

    monkeypatch.setattr(layers, "build", build)
    error = ValueError("its library is gone")
    assert "its library is gone" in checked(VLLM, SMALL, "CUTLASS", "--moe-backend cutlass").cause
    error = torch.OutOfMemoryError("out of memory")
    with pytest.raises(MemoryTakenError):  # on which the comparison tries it alone
        checked(VLLM, SMALL, "CUTLASS", "--moe-backend cutlass")


def test_a_child_builds_only_the_back_end_that_it_times(monkeypatch):
    built, build = [], layers.build
    monkeypatch.setattr(layers, "build", lambda *given: (built.append(given[-1]), build(*given))[1])
    assert checked(VLLM, SMALL, "TRITON", "--moe-backend triton") is None and built == ["triton"]


def test_a_back_end_is_not_timed_under_the_name_of_another():
    assert "--moe-backend triton now gives TRITON" in checked(VLLM, SMALL, "HUMMING", "--moe-backend triton").cause


def test_if_ours_does_not_start_the_step_is_still_served(home, monkeypatch, caplog):
    store_choice(home, SMALL, "TRITON", dict.fromkeys(ALL_SIZES, 5))
    monkeypatch.setattr(Choice, "sizes_to_warm", lambda self, largest: [1])
    monkeypatch.setattr("autotune.moe.op.launch", lambda *args, **named: 1 / 0)
    Layer().check(3)
    assert "ours did not start (ZeroDivisionError" in said(caplog)[-1]


@pytest.mark.parametrize(("at_64", "is_taken"), [(10, True), (11, False)])
def test_from_a_back_end_that_repacks_ours_takes_all_sizes_or_none(at_64, is_taken, home, monkeypatch):
    store_choice(home, SMALL, "TRITON", {**dict.fromkeys(ALL_SIZES, 5), 64: at_64})
    monkeypatch.setattr(moe, "shared_layout", lambda *layer: None)
    config = lone_layer.start(torch.bfloat16)
    before, ours = aot_compile_hash_factors(config), launched_sizes(monkeypatch)
    Layer().check(64)
    assert ours == [64] * is_taken
    assert (aot_compile_hash_factors(config) != before) == is_taken  # or a graph of the other would be reused


@pytest.mark.parametrize(("timed", "is_taken"), [("TRITON", True), ("FLASHINFER_CUTLASS", False)])
def test_a_back_end_that_the_user_names_is_the_baseline(timed, is_taken, home):
    store_choice(home, SMALL, timed, dict.fromkeys(ALL_SIZES, 5))
    assert (type(Layer("triton").kernel.fused_experts) is not TritonExperts) == is_taken


def test_forced_ours_passes_over_padding_rows(monkeypatch):
    layer, ours = Layer(is_forced=True), launched_sizes(monkeypatch)
    layer.check(9, "padded")
    assert ours == [9]


def test_router_weights_on_the_input_are_applied_once_and_there():
    Layer(problem=MoEProblem(4, 256, 128, 1), is_forced=True).check(5, on_input=True)


@pytest.mark.parametrize("version", ["0.35.0", "0.99.0"])
def test_it_is_the_interfaces_that_count_and_not_the_version(version, monkeypatch, caplog):
    monkeypatch.setenv("AUTOTUNE_VLLM", "all")
    monkeypatch.setattr(type(VLLM), "version", lambda self: version)
    plugin.start_plugin(VLLM)
    assert said(caplog) == [] and plugin._installed == set(hooks_of(VLLM))


def test_only_a_process_with_a_worker_installs_the_hooks_for_layers(monkeypatch):
    monkeypatch.setenv("AUTOTUNE_VLLM", "all")
    monkeypatch.setattr(WorkerBase, "__init__", lambda worker: None)
    register()
    assert plugin._installed == {REPORTING}
    WorkerBase()
    assert plugin._installed == set(hooks_of(VLLM))


@pytest.mark.parametrize("need", each_need(VLLM), ids=lambda need: need.name)
def test_a_broken_need_turns_off_only_the_hooks_that_have_it(need, monkeypatch, caplog):
    assert_only_its_hooks_go_off(VLLM, need, monkeypatch, caplog)


def test_a_step_that_fails_in_our_experts_after_the_workspace_was_sized_is_served_by_vllm(home, monkeypatch, caplog):
    store_choice(home, SMALL, "TRITON", dict.fromkeys(ALL_SIZES, 5))
    layer = Layer()
    layer.check(3)
    monkeypatch.setattr("autotune.moe.op.launch", lambda *args, **named: 1 / 0)
    layer.check(5)
    layer.check(6)
    assert sum("ZeroDivisionError" in line for line in said(caplog)) == 1


@pytest.mark.parametrize("ours_us", [5, 20])
def test_from_a_back_end_whose_metadata_we_cannot_read_ours_takes_the_whole_layer_or_nothing(
    ours_us, home, monkeypatch
):
    decode = DecodeProblem(2, 1, 64, page_size=64)
    for problem in (decode, VarlenProblem(2, 1, 64, causal=True, page_size=64)):
        store_choice(home, problem, "FLEX_ATTENTION", dict.fromkeys(problem.buckets_up_to(8192), ours_us))
    flex = registry.AttentionBackendEnum.FLEX_ATTENTION.get_class()
    monkeypatch.setattr("vllm.model_executor.layers.attention.attention.get_attn_backend", lambda *layer, **named: flex)
    install(VLLM, Switch(is_measured=True))
    with lone_layer.building(config := attention.start(decode)):
        layer = attention.build(decode, config, 1.0)
    assert layer.attn_backend.get_name() == ("TRITON_ATTN" if ours_us < 10 else "FLEX_ATTENTION")
    if ours_us < 10:
        assert layer.impl.autotune_steps.plugin.switch.forced == {"decode", "varlen"}


@pytest.mark.parametrize("switch", [Switch(is_measured=True), Switch(forced=frozenset({"decode", "varlen"}))])
def test_a_choice_is_not_served_against_another_version_of_flash_attention(switch, monkeypatch):
    monkeypatch.setattr("autotune.engines.vllm.attention.hook.usual_flash_attention", lambda device: 3)
    decode = DecodeProblem(2, 1, 64, page_size=64)
    with lone_layer.building(config := attention.start(decode)):
        ask = partial(parts_of, Plugin(VLLM, switch), attention.build(decode, config, 1.0), config, 64, "bf16")
    config.attention_config.flash_attn_version = 3
    assert ask("FLASH_ATTN")
    config.attention_config.flash_attn_version = 2
    with pytest.raises(InputError, match="FlashAttention 2") if switch.is_measured else nullcontext():
        ask("FLASH_ATTN")


def with_random_weights(make, is_hybrid=False):
    with lone_layer.building(config := lone_layer.start(torch.bfloat16)):
        model = torch.nn.ModuleDict(make(config))
    RandomWeights(LoadConfig()).load_weights(model, SimpleNamespace(is_hybrid=is_hybrid))
    return model


@pytest.mark.parametrize("kind", [RMSNorm, GemmaRMSNorm])
def test_under_random_weights_a_norm_gives_rows_of_size_one(kind):
    norm = with_random_weights(lambda config: {"q_norm": kind(64)}).q_norm
    rows = norm.forward_native(torch.full((2, 64), 5.0).to(norm.weight))
    assert rows.unique().tolist() == [1.0]


@pytest.mark.parametrize(
    ("is_hybrid", "scoring", "deviation"), [(False, "softmax", 1), (True, "softmax", 3), (True, "sigmoid", 1)]
)
def test_only_a_hybrid_models_softmax_router_is_sharpened(is_hybrid, scoring, deviation):
    def make(config):
        experts = layers.build(SMALL, config, "auto")
        assert experts.routed_experts.scoring_func == "softmax"
        experts.routed_experts.scoring_func = scoring
        return {"gate": GateLinear(256, 64), "experts": experts}

    scores = with_random_weights(make, is_hybrid).gate.weight.float().norm(dim=1)
    assert scores.mean().item() == pytest.approx(deviation, rel=0.05)
