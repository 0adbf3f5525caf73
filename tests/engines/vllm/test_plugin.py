"""The plugin, through the real vLLM's own layer and back-end classes."""

from dataclasses import MISSING, fields
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from autotune import MLAProblem, MoEProblem, MoETarget, VarlenProblem, VllmProblem, lookup
from autotune.attention.inputs import Batch, hostile_inputs
from autotune.attention.reference import reference
from autotune.engines import declining
from autotune.measure import correctness
from autotune.target import Case, Expected
from tests.support import DEVICE, HERE, package_folder, python, site

REGISTER = "import sys; from autotune.engines.vllm.plugin import register; register(); print('torch' in sys.modules)"
# Without a GPU, vLLM is told that it has an H100, so that it chooses as it would there.
AS_ON_CUDA = """
import torch, vllm.platforms as platforms, autotune.engines.vllm.plugin.hooks as hooks
if not torch.cuda.is_available():
    from vllm.platforms.interface import DeviceCapability, PlatformEnum
    platform = type(platforms.current_platform)
    platform.is_cuda = platform.is_cuda_alike = platform.supports_fp8 = staticmethod(lambda: True)
    def choose(selected, config, heads):
        if selected is None:
            return "vllm's own"
        if reasons := selected.get_class().validate_configuration(
            device_capability=DeviceCapability(9, 0), **config._asdict()
        ):
            raise ValueError(f"Reason: {reasons}")
        return selected.get_path()
    platform.get_attn_backend_cls = staticmethod(choose)
"""


def vllm(module):
    package_folder("vllm")
    return import_module(f"vllm.{module}")


@pytest.fixture
def context(monkeypatch):
    config = vllm("config")
    monkeypatch.setattr(declining, "_said", set())
    if DEVICE.is_interpreter:
        monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    with config.set_current_vllm_config(config.VllmConfig(device_config=config.DeviceConfig(HERE.type))):
        workspace = vllm("v1.worker.workspace")
        workspace.init_workspace_manager(HERE)
        yield
        workspace.reset_workspace_manager()


def test_switched_off_it_says_nothing_and_imports_nothing_heavy():
    ran = python("-c", REGISTER)
    assert (ran.stdout, ran.stderr) == ("False\n", "")


@pytest.mark.parametrize(
    ("version", "invariant", "words"), [("0.36.0", "0", "this is vLLM 0.36.0"), ("0.35.0", "1", "BATCH_INVARIANT")]
)
def test_where_it_cannot_work_it_says_so_once(version, invariant, words):
    program = f"from importlib import metadata; metadata.version = lambda name: '{version}'; {REGISTER}"
    ran = python("-c", program, AUTOTUNE_VLLM="1", VLLM_BATCH_INVARIANT=invariant)
    assert ran.stdout == "False\n" and ran.stderr.count(words) == 1


def test_switched_on_vllm_chooses_our_classes_except_where_we_cannot_serve():
    package_folder("vllm")
    program = f"""{AS_ON_CUDA}
from tests.engines.vllm.test_plugin import *
from autotune.engines.vllm.plugin import register
register(), register()
config, keys = vllm("config"), vllm("model_executor.layers.quantization.utils.quant_utils")
with config.set_current_vllm_config(config.VllmConfig(device_config=config.DeviceConfig("cpu"))):
    method = vllm("model_executor.layers.fused_moe.unquantized_fused_moe_method")
    method.select_unquantized_moe_backend = lambda moe_config: (None, SimpleNamespace)  # its own need its libraries
    chosen = [method.UnquantizedFusedMoEMethod(layer(MoEProblem(), has_bias=bias)).experts_cls for bias in (0, 1)]
    oracle = vllm("model_executor.layers.fused_moe.oracle.fp8").Fp8MoEKernelOracle
    chosen += oracle(layer(MoEProblem()), keys.kFp8Static128BlockSym, keys.kFp8Dynamic128Sym).select_oot_backend()[1:]
    for dtype, mla in ((torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, False)):
        asked = vllm("v1.attention.selector").AttentionSelectorConfig(576 if mla else 128, dtype, "auto", 16, mla)
        chosen.append(platforms.current_platform.get_attn_backend_cls(None, attn_selector_config=asked, num_heads=16))
print([("autotune" in str(each)) for each in chosen])
"""
    ran = python("-c", program, AUTOTUNE_VLLM="1")
    assert ran.stdout.endswith("[True, False, True, True, True, False]\n"), ran.stderr[-3000:]
    assert "because it has a bias" in ran.stderr and "dtype not supported" in ran.stderr


def test_graphs_compiled_with_and_without_the_plugin_are_cached_apart():
    package_folder("vllm")
    program = f"""{AS_ON_CUDA}
from vllm.compilation.caching import aot_compile_hash_factors as key
from vllm.config import DeviceConfig, VllmConfig
from autotune.engines.vllm.plugin import register
config = VllmConfig(device_config=DeviceConfig("cpu"))
before, again = key(config), key(config)
register()
print(before == again, before == key(config))
"""
    ran = python("-c", program, AUTOTUNE_VLLM="1")
    assert ran.stdout.endswith("True False\n"), ran.stderr[-3000:]


def layer(problem, **changes):
    moe = vllm("model_executor.layers.fused_moe.config")
    return moe.FusedMoEConfig(
        num_experts=problem.routed_experts,
        experts_per_token=problem.topk,
        hidden_dim=problem.hidden,
        intermediate_size=problem.intermediate,
        num_local_experts=problem.experts,
        num_logical_experts=problem.routed_experts,
        device=HERE,
        in_dtype=torch.bfloat16,
        activation=vllm("model_executor.layers.fused_moe.activation").MoEActivation.SILU,
        routing_method=moe.RoutingMethodType.Renormalize,
        moe_parallel_config=moe.FusedMoEParallelConfig.make_no_parallel(),
        **changes,
    )


def through_vllm(problem, args, on_input=False):
    from autotune.engines.vllm.adapter import _quantisation
    from autotune.engines.vllm.plugin.moe import Experts

    config, quantisation = layer(problem), _quantisation(VllmProblem(**vars(problem)), args)
    kernel = vllm("model_executor.layers.fused_moe.oracle.base").make_moe_kernel(quantisation, config, Experts)
    return kernel.apply(
        args.x,
        args.w1,
        args.w2,
        args.topk_weights,
        args.topk_ids,
        activation=config.activation,
        global_num_experts=problem.routed_experts,
        expert_map=args.expert_map,
        apply_router_weight_on_input=on_input,
    )


@pytest.mark.parametrize(
    "changes",
    [{}, {"dtype": "fp8"}, {"dtype": "fp8", "scales": "channel"}, {"dtype": "fp8", "global_experts": 12}],
    ids=["bf16", "block", "channel", "expert-map"],
)
def test_moe_with_padding_rows(changes, context):
    target = MoETarget(problem := MoEProblem(4, 256, 128, 2, **changes))
    args = target.inputs(Case(9, "padded"), site())
    expected = target.reference(args, lookup(problem, 9))
    assert correctness.check(through_vllm(problem, args), expected) <= expected.tolerance


def test_router_weights_on_the_input_are_applied_once_and_there(context):
    target = MoETarget(problem := MoEProblem(4, 256, 128, 1))
    args = target.inputs(Case(5, "uniform"), site())
    expected = target.reference(args._replace(x=args.x / 4), lookup(problem, 5))
    result = through_vllm(problem, args._replace(topk_weights=args.topk_weights / 4), on_input=True)
    assert correctness.check(result, expected) <= expected.tolerance


@pytest.mark.parametrize("kv_dtype", [None, "fp8"])
@pytest.mark.parametrize("queries", [[1, 1, 1], [3, 3, 3], [20, 1, 3]], ids=["decode", "speculative", "mixed"])
def test_attention_on_vllms_cache(queries, kv_dtype, context, caplog):
    from autotune.engines.vllm.plugin.attention import Backend

    problem = VarlenProblem(4, 2, 64, causal=True, window=40, page_size=16, kv_dtype=kv_dtype)
    args = hostile_inputs(problem, Batch([70, 33, 3], queries), "apart", site())
    raw = torch.uint8 if kv_dtype else args.k.dtype
    cache = torch.cat([args.k.view(raw), args.v.view(raw)], -1).transpose(1, 2).contiguous()
    kind = vllm("v1.attention.backends.triton_attn").TritonAttentionMetadata
    batch = kind(**{each.name: None for each in fields(kind) if each.default is MISSING})
    vars(batch).update(
        num_actual_tokens=sum(queries),
        max_query_len=max(queries),
        query_start_loc=args.cu_seqlens_q,
        max_seq_len=70,
        seq_lens=args.cu_seqlens_k.diff(),
        block_table=args.block_table,
        causal=True,
    )
    impl = Backend.get_impl_cls()(4, 64, args.scale, 2, None, 40, kv_dtype or "auto")
    scales, padded = SimpleNamespace(_k_scale=args.k_scale, _v_scale=args.v_scale), torch.cat([args.q, args.q])
    result = impl.forward(scales, padded, None, None, cache, batch, torch.zeros_like(padded))
    correctness.check(result[: sum(queries)], Expected(reference(problem.geometry(), args)[0], 0.01))
    assert not result[sum(queries) :].any()
    kernel = "varlen" if len(set(queries)) > 1 else "decode"
    assert f"To tune: autotune {kernel}" in caplog.text and "runs on the kernels of" not in caplog.text


@pytest.mark.parametrize("queries", [1, 2])
def test_mla_decode_returns_the_log_sum_exp_too(queries, context):
    from autotune.engines.vllm.plugin.attention import MLAImpl

    problem = MLAProblem(4, 64, 32, queries=queries)
    args = hostile_inputs(problem, Batch([70, 5]), "apart", site())
    impl = MLAImpl.__new__(MLAImpl)  # its prefill needs a whole model's config
    vars(impl).update(kv_lora_rank=64, scale=args.scale, decode_sliding_window=None)
    batch = SimpleNamespace(causal=True, decode=SimpleNamespace(block_table=args.block_table, seq_lens=args.seq_lens))
    result, lse = impl.forward_mqa(args.q.flatten(0, 1).split([64, 32], -1), args.k[:, :, 0], batch, None)
    expected, expected_lse = (each.flatten(0, 1) for each in reference(problem.geometry(), args))
    correctness.check(result, Expected(expected, 0.01))
    torch.testing.assert_close(lse, expected_lse, rtol=0, atol=2e-3)
