"""The hooks of a hybrid model's short launches, beside vLLM's own code. `test_plugin.py` runs this apart."""

from tests.engines.vllm.on_cpu import stand_in_for_cuda

stand_in_for_cuda()

import sys
from functools import partial
from importlib.util import module_from_spec, spec_from_file_location
from types import SimpleNamespace

import pytest
import torch
import triton.language as tl
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
from vllm.model_executor.models.qwen3_moe import Qwen3MoeMLP
from vllm.platforms import current_platform
from vllm.third_party.flash_linear_attention.ops import fused_recurrent

from autotune import ActivateProblem, DeltaProblem
from autotune.engines.layers.projection import ProjectionSteps
from autotune.engines.plugin import Plugin, Switch
from autotune.engines.vllm import lone_layer
from autotune.engines.vllm.activation import hook as shared_expert
from autotune.engines.vllm.delta.baseline import Layer as DeltaLayer
from autotune.engines.vllm.delta.hook import DeltaSteps
from autotune.engines.vllm.engine import VLLM
from autotune.engines.vllm.moe import joining
from autotune.engines.vllm.norm import gated
from autotune.engines.vllm.projection import hook as projections
from autotune.measure.correctness import WrongResultError, check
from autotune.projection.kernels.matrix import LinearCall
from autotune.registry import OPERATIONS
from autotune.runtime import serving
from autotune.target import Case, Expected
from tests.support import DEVICE, package_folder, site

FORCED = Plugin(VLLM, Switch(forced=frozenset({"norm", "activate", "delta"})))


def imported_anew(name, monkeypatch):
    """Runs one module of vLLM, and none of the packages that it is in."""
    spec = spec_from_file_location(name, package_folder("vllm").parent / f"{name.replace('.', '/')}.py")
    monkeypatch.setitem(sys.modules, name, module := module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_qwen3_5s_gated_norm_gives_what_its_own_kernel_does(activation, monkeypatch):
    def theirs(out_proj, **call):
        module.fused_gdn_gated_rms_norm(**call)
        return call["out"]

    # Its package would import the libraries of a vision model.
    module = imported_anew(gated.GATED_NORM.name.partition(":")[0], monkeypatch)
    monkeypatch.setattr(module, "calc_rows_per_block", lambda *sizes: 1)
    theirs.__module__, layer = "vllm.models.qwen3_5.nvidia.model", torch.nn.Module()
    layer._fused_gdn_gated_rms_norm = theirs
    gated._enter(FORCED, lone_layer.start(torch.float16), layer)
    x, z, weight = (
        site().randn(*shape, label=at, dtype=torch.float16) for at, shape in enumerate([(3, 128), (3, 128), (32,)])
    )
    call = {"x": x, "z": z, "weight": weight, "out_proj": None, "eps": 1e-6, "num_v_heads": 4, "head_v_dim": 32}
    call |= {"norm_before_gate": True, "activation": activation}
    result = layer._fused_gdn_gated_rms_norm(**call, out=(out := torch.zeros_like(x)))
    assert not out.any()  # vLLM's kernel would have written there.
    torch.testing.assert_close(result, theirs(**call, out=torch.empty_like(x)), rtol=2e-3, atol=1e-4)


def test_a_shared_expert_with_its_gate_gives_what_vllms_does():
    with lone_layer.building(config := lone_layer.start(torch.float16, compilation_config={"custom_ops": ["none"]})):
        expert = Qwen3MoeMLP(64, 32, "silu", expert_gate=ReplicatedLinear(64, 1, bias=False))
    for name, weights in expert.named_parameters():
        weights.data.copy_(site().randn(*weights.shape, label=name) / 8)
    x = site().randn(3, 64, label="x", dtype=torch.float16)
    theirs = expert(x)
    shared_expert._enter_expert(FORCED, config, expert)
    torch.testing.assert_close(expert(x), theirs, rtol=2e-3, atol=2e-3)
    assert serving.has_served(ActivateProblem(32, gate_width=64, dtype="fp16"))


@pytest.mark.parametrize(("tokens", "small_wins", "stream"), [(4, 4, None), (5, 4, "second"), (65, 99, "second")])
def test_qwen3_5s_projections_share_a_stream_only_where_both_are_ours(tokens, small_wins, stream):
    def winning(most):
        steps = ProjectionSteps(FORCED, LinearCall(torch.zeros(0, 64).half(), torch.zeros(64, 64).half()), "CUBLAS")
        steps.choice = SimpleNamespace(is_ours=lambda size, kind: size <= most)
        return SimpleNamespace(steps=steps)

    layer, both = SimpleNamespace(_ba_stream="second"), [winning(99), winning(small_wins)]
    assert projections._on_one_stream(layer, both, lambda rows: layer._ba_stream, torch.zeros(tokens)) == stream
    assert layer._ba_stream == "second"


def test_a_shared_expert_runs_by_itself_if_our_experts_cannot_take_it(caplog):
    def their_impl(rows, logits, shared_rows):
        if runner._modules["_shared_experts"]:
            return "both by vLLM"
        assert not joining.has_run({"x": rows}, rows)  # These arguments lack the weights.
        return "routed"

    holder = SimpleNamespace(_layer=lambda rows: "shared")
    method = SimpleNamespace(experts_cls=SimpleNamespace(autotune_steps=SimpleNamespace(is_on=True)))
    runner = SimpleNamespace(_forward_impl=their_impl, _shared_experts=holder, _quant_method=method)
    runner._modules = {"_shared_experts": holder}
    layer, row = joining._Joining(runner, []), torch.zeros(1, 8)
    assert [layer.forward_impl(row, None, row) for _ in range(2)] == [("shared", "routed"), "both by vLLM"]
    assert sum("within the routed ones' launches runs on the kernels of vLLM" in each for each in caplog.messages) == 1


def test_a_step_of_the_gated_delta_rule_gives_and_keeps_what_vllms_does(monkeypatch):
    monkeypatch.setattr(type(current_platform), "is_cpu", lambda self: False)  # or its convolution would be in C++
    convolution = imported_anew("vllm.model_executor.layers.mamba.ops.causal_conv1d", monkeypatch)
    monkeypatch.setattr(qwen_gdn_linear_attn, "causal_conv1d_update", convolution.causal_conv1d_update)
    if DEVICE.is_interpreter:  # It cannot follow a function of Triton's under another name.
        monkeypatch.setattr(fused_recurrent, "exp", lambda x: tl.exp(x))
    problem, found = DeltaProblem(1, 2, 128, 128, "fp16", "fp32"), []
    for is_ours in (False, True):
        call = OPERATIONS["delta"].target(problem).call(Case(3, "padded"), site())
        layer = SimpleNamespace(A_log=call.a_log, dt_bias=call.dt_bias, activation="silu", use_replayssm=False)
        layer.conv1d, layer.head_k_dim = SimpleNamespace(weight=call.conv_weight[:, None], bias=None), 128
        layer.kv_cache = call.conv_state.mT, call.state
        theirs = partial(qwen_gdn_linear_attn.QwenGatedDeltaNetAttention._forward_core_decode_non_spec, layer)
        layer._forward_core_decode_non_spec = theirs
        step = DeltaSteps(FORCED, layer, 3).decode if is_ours else theirs
        metadata = SimpleNamespace(num_actual_tokens=3, non_spec_state_indices_tensor=call.slots)
        step(call.qkv, call.b, call.a, out := call.qkv.new_zeros(3, 2, 128), metadata)
        found.append([out[call.slots > 0], *layer.kv_cache])
    torch.testing.assert_close(*found, rtol=5e-3, atol=1e-3)
    assert serving.has_served(problem)


def test_vllms_delta_rule_may_round_a_tiny_row_as_coarsely_as_a_usual_one():
    exact = site().randn(64, 128, label="rows", dtype=torch.float32)
    exact[0] /= 1000
    allowed = DeltaLayer(DeltaProblem(1, 2, 128, 128), (), name="FLA", plugin=FORCED).allowed(Expected(exact, 8e-3))
    check(exact + exact[1] / 500, allowed)
    with pytest.raises(WrongResultError):
        check(0.9 * exact, allowed)
