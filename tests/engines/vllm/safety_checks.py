"""The plugin never changes a server's answers, and never stops it. `test_plugin.py` runs these in their own process."""

from tests.engines.vllm.on_cpu import stand_in_for_cuda

stand_in_for_cuda()

import re
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import vllm
from torch.utils._pytree import tree_leaves
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.config import LoadConfig
from vllm.config.quantization import _ONLINE_SHORTHANDS
from vllm.model_executor import model_loader
from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.layers.fused_moe.prepare_finalize import naive_dp_ep
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.reload import layerwise, lifecycle
from vllm.model_executor.model_loader.utils import process_weights_after_loading

from autotune import DecodeProblem, MoEProblem, MoETarget, VarlenProblem
from autotune.engines.baseline_moe import load_experts
from autotune.engines.plugin import Plugin, Switch
from autotune.engines.vllm import census, in_worker, lone_layer, obstacles
from autotune.engines.vllm.attention import baseline as attention
from autotune.engines.vllm.attention import hook as attention_hook
from autotune.engines.vllm.attention import skip_plan
from autotune.engines.vllm.engine import VLLM
from autotune.engines.vllm.moe import baseline as layers
from autotune.engines.vllm.moe import hook as moe_hook
from autotune.engines.vllm.moe import layouts, problem
from autotune.measure import correctness
from autotune.moe import op
from autotune.moe.inputs import make_inputs
from autotune.target import Case, Expected
from tests.engines import checkpoints
from tests.engines.layers import install, launched_sizes
from tests.engines.vllm.served import ALL_SIZES, SMALL, Layer, plugin_is_taken_out_again, said  # noqa: F401
from tests.support import site

FORCED = Switch(forced=frozenset({"moe"}))
PACKED = MoEProblem(4, 256, 128, 2, "nvfp4")


def compressed(layout, weights, rows=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": rows}
    return "compressed-tensors", {"format": layout, "config_groups": {"all": group}}


NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
FP8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
FP8_ROWS = {**FP8, "strategy": "token", "dynamic": True}
MODELOPT = {"quant_method": "modelopt", "group_size": 16, "ignore": []}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
# For each of vLLM's methods, a quantiser's name and description that select it, and what writes such a checkpoint.
CHECKPOINTS = {
    "Mxfp4MoEMethod": ("mxfp4", {}, checkpoints.mxfp4),
    "PackedMxfp4MoEMethod": (*compressed("mxfp4-pack-quantized", MXFP4), checkpoints.compressed_mxfp4),
    "INCMxfp4MoEMethod": (
        "inc",
        {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "mx_fp", "act_bits": 16},
        checkpoints.compressed_mxfp4,
    ),
    "CompressedTensorsW4A4Mxfp4MoEMethod": (
        *compressed("mxfp4-pack-quantized", MXFP4, {**MXFP4, "dynamic": True}),
        checkpoints.compressed_mxfp4,
    ),
    "CompressedTensorsW4A8Mxfp4MoEMethod": (
        *compressed("mxfp4-pack-quantized", MXFP4, {**FP8_ROWS, "strategy": "group", "group_size": 128}),
        checkpoints.compressed_mxfp4,
    ),
    "ModelOptNvFp4FusedMoE": ("modelopt_fp4", {**MODELOPT, "quant_algo": "NVFP4"}, checkpoints.modelopt),
    "CompressedTensorsW4A4Nvfp4MoEMethod": (*compressed("nvfp4-pack-quantized", NVFP4), checkpoints.compressed_nvfp4),
    "CompressedTensorsWNA16MoEMethod": (*compressed("pack-quantized", INT4), checkpoints.compressed_int4),
    "MoeWNA16Method": ("moe_wna16", {**GPTQ, "sym": False}, partial(checkpoints.gptq, has_zeros=True)),
    "AutoGPTQMoEMethod": ("auto_gptq", GPTQ, checkpoints.gptq),
    "AutoAWQMoEMethod": ("auto_awq", AWQ, checkpoints.awq),
    "Fp8MoEMethod": (
        "fp8",
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        checkpoints.block_fp8,
    ),
    "CompressedTensorsW8A8Fp8MoEMethod": (*compressed("float-quantized", FP8, FP8_ROWS), checkpoints.channel_fp8),
    "ModelOptFp8MoEMethod": ("modelopt", {**MODELOPT, "quant_algo": "FP8"}, checkpoints.static_fp8),
    "Fp8PerTensorOnlineMoEMethod": ("online", "fp8_per_tensor", checkpoints.unquantised),
    "Fp8PerBlockOnlineMoEMethod": ("online", "fp8_per_block", checkpoints.unquantised),
    "Fp8PtpcOnlineMoEMethod": ("online", "fp8_per_channel", checkpoints.unquantised),
}


def test_each_method_that_a_hook_takes_is_loaded_here_or_in_a_whole_engine():
    assert {*layouts.LAYOUTS, *problem.FP8_METHODS} == {*CHECKPOINTS, "GptOssMxfp4MoEMethod"}


class Model(torch.nn.Module):
    """One MoE layer, loaded as vLLM's loaders do it."""

    def __init__(self, method, width, monkeypatch):
        super().__init__()
        name, described, self.quantiser = CHECKPOINTS[method]
        kind = get_quantization_config(name)
        made = kind(_ONLINE_SHORTHANDS[described]) if name == "online" else kind.from_config(deepcopy(described))
        monkeypatch.setattr(layers, "_checkpoint", lambda *layer: made)
        self.problem = MoEProblem(2, 256, width, 2, "fp16")
        self.config = lone_layer.start(torch.float16)
        self.experts = layers.build(self.problem, self.config, "auto").routed_experts
        if VLLM.version() < "0.36" and method in (
            "PackedMxfp4MoEMethod",
            "INCMxfp4MoEMethod",
            "CompressedTensorsW4A8Mxfp4MoEMethod",
        ):
            pytest.skip("vLLM has this method from 0.36")
        assert type(self.experts.quant_method).__name__ == method
        self.tolerance = 0.15 if "Fp8" in method else 0.002  # In fp8 the rows are rounded too.
        with lone_layer.here():
            layerwise.record_metadata_for_reloading(self)

    def load_new_checkpoint(self):
        stored, self.exact = {}, {}
        hidden, width = self.problem.hidden, self.problem.intermediate
        for expert, name in product(range(2), ("gate", "up", "down")):
            shape = (hidden, width) if name == "down" else (width, hidden)
            parts, self.exact[expert, name] = self.quantiser(f"{expert}.{name}_proj.weight", shape)
            stored |= {name: values.contiguous() for name, values in parts.items() if "input_global" not in name}
        assert list(self.experts.load_weights(stored.items()))

    def check(self):
        target = MoETarget(self.problem)
        args = target.inputs(Case(5, "uniform"), site())
        args.w1.copy_(torch.stack([torch.cat([self.exact[at, "gate"], self.exact[at, "up"]]) for at in range(2)]))
        args.w2.copy_(torch.stack([self.exact[at, "down"] for at in range(2)]))
        self.experts._ensure_moe_quant_config_init()
        result = self.experts.forward_modular(args.x, args.topk_weights, args.topk_ids)
        correctness.check(result, Expected(target.reference(args, None).value, self.tolerance))


def loaded(method, monkeypatch):
    install(VLLM, FORCED)
    model = Model(method, 112 if "nvfp4" in method.lower() else 128, monkeypatch)  # Ours pads that width.
    model.load_new_checkpoint()
    if "Online" in method:
        layerwise.finalize_layerwise_processing(model, model.config.model_config)
    process_weights_after_loading(model, model.config.model_config, lone_layer.here())
    return model


def reload(model):
    lifecycle.start_reload(model)
    model.load_new_checkpoint()
    lifecycle.finish_reload(model, model.config.model_config, lone_layer.here())


@pytest.mark.parametrize("method", problem.FP8_METHODS)
def test_each_fp8_method_serves_its_checkpoint_and_the_next(method, monkeypatch):
    model, ours = loaded(method, monkeypatch), launched_sizes(monkeypatch)
    model.check()
    if VLLM.version() < "0.36" and method == "ModelOptFp8MoEMethod":
        pytest.skip("vLLM reloads this method from 0.36")
    reload(model)
    model.check()
    assert ours == [5, 5]


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize("method", sorted(CHECKPOINTS.keys() & layouts.LAYOUTS.keys()))
def test_4_bit_weights_are_held_once_and_reload_to_the_addresses_that_graphs_have_captured(method, mode, monkeypatch):
    def launch(problem, args, *rest, real=op.launch, **named):
        weights = tree_leaves([args.w1, args.w2, args.w1_scale, args.w2_scale])
        addresses.append([each.data_ptr() for each in weights if each is not None])
        real(problem, args, *rest, **named)

    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    model, addresses = loaded(method, monkeypatch), []
    monkeypatch.setattr("autotune.runtime.launch_cache._current_gpu", lambda tensor: None)
    monkeypatch.setattr(op, "launch", launch)
    assert lifecycle.reloads_directly(model) == (mode == "direct")
    model.check()
    reload(model)
    model.check()
    before, after = addresses
    assert before == after and set(after) <= {each.data_ptr() for each in model.parameters()}
    assert sum(each.untyped_storage().nbytes() for each in model.parameters()) < 0.7 * (2 * 3 * 256 * 128)


def is_taken(layer):
    return layer.quant_method.experts_cls.__name__.startswith("Autotuned")


def built(problem=PACKED, change=lambda config: None):
    install(VLLM, FORCED)
    change(config := lone_layer.start(torch.bfloat16))
    return layers.build(problem, config, "auto").routed_experts


def as_rank_of(monkeypatch, **sizes):
    plain = layers._parallel
    monkeypatch.setattr(layers, "_parallel", lambda p: replace(plain(p), **sizes))


@pytest.mark.parametrize(("dtype", "whole", "is_cut"), [("nvfp4", 48, True), ("nvfp4", 96, False), ("mxfp4", 96, True)])
def test_a_shard_that_cuts_a_group_stays_vllms(dtype, whole, is_cut, monkeypatch, caplog):
    as_rank_of(monkeypatch, tp_size=2)
    sizes = SimpleNamespace(**{**vars(PACKED), "dtype": dtype, "intermediate": whole})
    monkeypatch.setattr(layers, "activation_fields", lambda p, plain=layers.activation_fields: plain(PACKED))
    sizes.routed_experts, sizes.format = 4, PACKED.format
    assert is_taken(built(sizes)) != is_cut
    assert any(f"its width of {whole // 2} cuts a group" in line for line in said(caplog)) == is_cut


@pytest.mark.parametrize(
    ("part", "name", "value", "words", "is_only_for_whole_layers"),
    [
        ("offload_config.uva", "cpu_offload_gb", 1, "may be offloaded", False),
        ("offload_config.prefetch", "offload_group_size", 4, "may be offloaded", False),
        ("kernel_config", "monokernel", True, "--monokernel", False),
        ("load_config", "load_format", "ipc_cache", "--load-format ipc_cache", True),
        ("load_config", "load_format", "sharded_state", "--load-format sharded_state", True),
        ("load_config", "load_format", "of_another_plugin", "--load-format of_another_plugin", True),
        ("parallel_config", "enable_elastic_ep", True, "elastic EP", True),
    ],
)
def test_settings_that_no_test_covers_leave_the_layer_to_vllm(
    part, name, value, words, is_only_for_whole_layers, caplog
):
    def change(config):
        for each in part.split("."):
            config = getattr(config, each)
        setattr(config, name, value)

    assert is_taken(built(PACKED)) and not is_taken(built(PACKED, change))
    assert is_taken(built(SMALL, change)) == is_only_for_whole_layers
    assert sum(words in line for line in said(caplog)) == 1


def test_the_load_formats_that_we_take_process_the_weights_in_this_process():
    for name in obstacles.PLAIN_LOAD_FORMATS:
        loader = model_loader._LOAD_FORMAT_TO_MODEL_LOADER[name]
        owner = next(each for each in loader.__mro__ if "load_model" in vars(each))
        assert owner is BaseModelLoader and loader.__name__ != "ShardedStateLoader"
    assert type(model_loader.get_model_loader(LoadConfig(in_worker.LOAD_FORMAT))) is in_worker.RandomWeights


def test_a_daemon_that_loads_weights_for_other_processes_keeps_vllms_layout(caplog):
    daemon = compile("layer = built()", str(Path(vllm.__file__).parent / "preload/daemon.py"), "exec")
    exec(daemon, names := {"built": built})
    assert not is_taken(names["layer"]) and "for other processes" in said(caplog)[0]


@pytest.mark.parametrize("module", ["vllm.models.ergo.nvidia.model", "a_plugins.model"])
def test_a_model_that_may_read_its_experts_weights_keeps_their_layout(module, monkeypatch, caplog):
    monkeypatch.setattr(obstacles, "get_model_architecture", lambda config: [type("New", (), {"__module__": module})])
    assert not is_taken(built(PACKED)) and is_taken(built(SMALL))
    assert "New may depend on its back end" in said(caplog)[0]


@pytest.mark.parametrize("package", obstacles.PLAIN_MODELS)
def test_the_models_whose_layers_we_take_whole_do_not_read_their_experts_weights(package):
    folder = Path(vllm.__file__).parents[1] / package.replace(".", "/")
    # Those are for other GPUs, for --monokernel, and for a class of experts that no hook takes.
    others = re.compile(r"/(amd|cpu|xpu|specialized_decode|transformers)/")
    reading = re.compile(r"(experts|layer|routed)\.(w13|w2)_\w+\b(?![\"'`])|\.moe_kernel\b")
    sources = [path for path in folder.rglob("*.py") if not others.search(str(path))]
    if not sources and VLLM.version() < "0.36":
        pytest.skip("vLLM has this family from 0.36")
    assert sources and [path.name for path in sources if reading.search(path.read_text())] == []


def test_a_field_of_the_layer_that_we_do_not_know_leaves_it_to_vllm(monkeypatch, caplog):
    monkeypatch.setattr(problem, "_KNOWN_FIELDS", problem._KNOWN_FIELDS.replace("has_bias", ""))
    assert is_taken(built(SMALL)) and not is_taken(built(replace(SMALL, bias=True)))
    assert "it sets has_bias, which we do not know" in said(caplog)[-1]


def test_a_model_that_asks_for_the_class_of_the_experts_does_not_get_the_replaced_one():
    theirs = layers.build(PACKED, lone_layer.start(torch.bfloat16), "auto").routed_experts.quant_method.experts_cls
    assert not issubclass(built().quant_method.experts_cls, theirs)


def test_graphs_are_cached_by_which_layers_were_taken_whole(monkeypatch):
    def key(*taken):
        monkeypatch.delitem(vllm.envs.environment_variables, VLLM.switch, raising=False)
        for layer in taken:
            moe_hook.registries.compile_apart(Plugin(VLLM, FORCED), *layer)
        return tuple(aot_compile_hash_factors(config))

    config = lone_layer.start(torch.bfloat16)
    experts, heads = ("0.experts", "MARLIN"), ("0.attn", "FLASHINFER")
    unlike = [(), [experts], [heads], [heads, experts], [("0.experts", "HUMMING")]]
    assert len({key(*each) for each in unlike}) == len(unlike) and key(experts) == key(experts)


class Gathering:
    """Stands in for two data-parallel ranks with the same rows, and notes what this one sends."""

    world_size = 2

    def dispatch(self, rows, weights, ids, is_sequence_parallel, extra_tensors):
        self.sent = [(each.dtype, each.shape) for each in (rows, weights, ids, *(extra_tensors or ()))]
        twice = [each.repeat(2, 1) for each in (rows, weights, ids)]
        return twice if extra_tensors is None else [*twice, [each.repeat(2, 1) for each in extra_tensors]]

    def allocate_combine_input(self, *shape, **named):
        return None

    def combine_into_output(self, rows, output, is_sequence_parallel):
        output.copy_(rows[: len(output)])


def quantise_rows(rows, scale, quant_dtype, per_act_token_quant, block_shape, **others):
    if quant_dtype is None:
        return rows, None
    groups = rows.float().unflatten(1, (-1, block_shape[1] if block_shape else rows.shape[1]))
    scales = groups.abs().amax(2, keepdim=True) / 448
    return (groups / scales).to(quant_dtype).flatten(1), scales[..., 0]


@pytest.mark.parametrize(
    "share", [PACKED, SMALL, replace(SMALL, dtype="fp8"), replace(SMALL, dtype="fp8", scales="channel")], ids=str
)
def test_under_data_parallelism_rows_are_routed_first_and_travel_as_they_would_without_us(share, monkeypatch):
    group, ours = Gathering(), launched_sizes(monkeypatch)
    as_rank_of(monkeypatch, dp_size=2)
    monkeypatch.setattr(naive_dp_ep, "get_ep_group", lambda: group)
    monkeypatch.setattr(naive_dp_ep, "moe_kernel_quantize_input", quantise_rows)
    monkeypatch.setattr("vllm.model_executor.layers.fused_moe.all2all_utils.get_ep_all2all_manager", lambda: group)
    install(VLLM, FORCED)
    runner, target = layers.build(share, lone_layer.start(torch.bfloat16), "auto"), MoETarget(share)
    args = make_inputs(share, Case(3, "uniform"), site())
    load_experts(runner.routed_experts, args, share)
    # The old exchange gathers before it routes, and leaves behind the tokens' ids that DeepSeek-V4 routes by.
    assert not runner.do_naive_dispatch_combine
    result = runner.routed_experts.forward_modular(args.x, args.topk_weights, args.topk_ids)
    is_fp8 = share.dtype == "fp8"
    correctness.check(result, Expected(target.reference(args, None).value, 0.1 if is_fp8 else 0.01))
    assert ours == [6] and group.sent[0] == (torch.float8_e4m3fn if is_fp8 else torch.bfloat16, args.x.shape)
    assert len(group.sent) == 3 + is_fp8


@pytest.mark.parametrize(
    ("default", "sizes", "words"),
    [("FLASHINFER_CUTLASS", {"dp_size": 2}, "wider rows"), ("FLASHINFER_TRTLLM", {"tp_size": 2}, "fuse its sum")],
)
def test_a_back_end_that_communicates_more_cheaply_is_kept(default, sizes, words, monkeypatch, caplog):
    monkeypatch.setattr(moe_hook, "backend_of", lambda method: default)
    assert is_taken(built())
    as_rank_of(monkeypatch, **sizes)
    split = lambda config: setattr(config.parallel_config, "tensor_parallel_size", sizes.get("tp_size", 1))  # noqa: E731
    assert not is_taken(built(PACKED, split)) and words in said(caplog)[-1]


class Planner:
    """Keeps FlashAttention's rule: the first build fixes the window, and a fast first build fixes none."""

    aot_sliding_window, aot_schedule = None, True

    def __init__(self, layer):
        self.compilation_config, self.layer_names = SimpleNamespace(static_forward_context={"a": layer}), ["a"]

    def build(self, common_prefix_len, batch, fast_build):
        self.aot_sliding_window = self.aot_sliding_window or ((-1, -1) if fast_build else (127, 0))
        return not fast_build


def planner(layer):
    return type("Builder", (skip_plan._Builder, Planner), {})(layer)


def test_the_first_plan_is_never_skipped_since_it_fixes_the_window():
    builder = planner(
        SimpleNamespace(impl=SimpleNamespace(autotune_steps=SimpleNamespace(key_if_ours=lambda batch: 0)))
    )
    assert [builder.build(0, None) for _ in range(2)] == [True, False] and builder.aot_sliding_window == (127, 0)


def test_a_step_is_not_judged_where_flash_attention_makes_no_plan():
    judged = []
    builder = planner(SimpleNamespace(impl=SimpleNamespace(autotune_steps=SimpleNamespace(key_if_ours=judged.append))))
    builder.aot_schedule = False
    for batch in ("first", "second"):
        builder.build(0, batch)
    assert judged == []


def test_a_layer_without_an_implementation_is_planned_for_as_ever(caplog):
    builder = planner(torch.nn.Module())
    assert [builder.build(0, None) for _ in range(2)] == [True, True] and said(caplog) == []


@pytest.mark.parametrize(("graphed", "queries"), [({16}, 16), ({2, 4}, 2)], ids=["long drafts", "dynamic drafts"])
def test_a_captured_step_is_judged_alike_whatever_its_lengths(graphed, queries, monkeypatch):
    install(VLLM, Switch(is_measured=True))
    with lone_layer.building(config := attention.start(shape := DecodeProblem(2, 1, 64, page_size=64))):
        layer = attention.build(shape, config, 1.0)
    monkeypatch.setattr(type(config), "get_decode_cudagraph_query_lens", lambda self, longest: graphed)
    steps = layer.impl.autotune_steps
    steps.parts(attention_hook.AttentionStep(layer, torch.empty(0).bfloat16(), torch.empty(1, 1, 64, 128), None, None))
    plain_prompts_win = SimpleNamespace(is_forced=False, is_ours=lambda size, kind: kind is None)
    steps.choices = {attention_hook.RAGGED: plain_prompts_win}

    def key(queries, longest):
        step = {"causal": True, "seq_lens": [0], "max_query_len": queries, "num_actual_tokens": queries}
        return steps.key_if_ours(SimpleNamespace(**step, max_seq_len=longest))

    assert VarlenProblem.kind_of(1, queries, queries, 4096) == "cached"
    assert key(queries, 4096) is None and key(queries, queries) is None and key(17, 17) == attention_hook.RAGGED


def test_attention_of_a_class_that_no_test_covers_stays_vllms(monkeypatch, caplog):
    install(VLLM, Switch(forced=frozenset({"decode"})))
    with lone_layer.building(config := attention.start(shape := DecodeProblem(2, 1, 64, page_size=64))):
        layer = attention.build(shape, config, 1.0)
    layer.__class__ = type("ChunkedAttention", (Attention,), {})
    assert (
        layer.impl.autotune_steps.serve(
            attention_hook.AttentionStep(layer, torch.empty(0).bfloat16(), torch.empty(1, 1, 64), 1, 1)
        )
        is None
    )
    assert "because it is a ChunkedAttention" in said(caplog)[0]


def test_layers_that_no_hook_has_met_are_named_once(caplog):
    config, shape = lone_layer.start(torch.bfloat16), DecodeProblem(2, 1, 64, page_size=64)
    unmet = [layers.build(SMALL, config, "auto") for _ in range(2)]
    with lone_layer.building(config := attention.start(shape)):
        unmet.append(attention.build(shape, config, 1.0))
    met = Layer(is_forced=True).experts
    caplog.clear()
    plugin = Plugin(VLLM, Switch(is_measured=True))
    census.name_the_unknown(plugin, torch.nn.ModuleDict({"routed_experts": met}))
    assert said(caplog) == []
    census.name_the_unknown(plugin, torch.nn.ModuleList(unmet))
    experts, heads = said(caplog)
    assert f"takes a {RoutedExperts.__name__}" in experts and "takes a Attention on" in heads
