"""A plan has the layers that vLLM builds from the same config, or names what it left out."""

from tests.engines.vllm.on_cpu import stand_in_for_cuda

stand_in_for_cuda()

import json
from contextlib import suppress
from dataclasses import fields
from unittest.mock import MagicMock

import pytest
import torch
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.inc.schemes import inc_wna16_moe
from vllm.platforms import current_platform
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

from autotune import InputError, RouteProblem
from autotune.engines.plugin import Plugin, Switch
from autotune.engines.vllm.engine import VLLM
from autotune.engines.vllm.routing.hook import RouterSteps
from autotune.models.files import read_model
from autotune.models.quantisation import expert_format
from tests.engines.vllm import architectures
from tests.models.quantised import MODEL, QUANTISED

ARCHITECTURES = architectures.with_experts()
compared = set()


@pytest.fixture
def plan(run, tmp_path, capsys):
    def plan(flags=""):
        capsys.readouterr()  # vLLM logs to stdout.
        code, printed, said = run(
            f"model {tmp_path} --engine vllm --dry-run --json --device-name 'NVIDIA H200' {flags}"
        )
        assert code == 0, said
        return json.loads(printed)

    return plan


def of_type(model, kind):
    return [module for module in model.modules() if isinstance(module, kind)]


def built_experts(model):
    return {
        (each.num_experts, each.hidden_dim_unpadded, each.intermediate_size, each.experts_per_token, each.has_bias)
        for each in (layer.moe_config for layer in of_type(model, RoutedExperts))
    }


def built_attention(model):
    plain = (each for each in of_type(model, Attention) if type(each) is Attention and each.attn_type == "decoder")
    return {
        *((each.num_heads, each.num_kv_heads, each.head_size, each.head_size_v, each.sliding_window) for each in plain),
        *((each.num_heads, each.kv_lora_rank, each.qk_rope_head_dim) for each in of_type(model, MLAAttention)),
    }


def planned_experts(problems):
    return {
        (each["experts"], each["hidden"], each["intermediate"], each["topk"], each.get("bias", False))
        for each in problems
        if each["op"] == "moe"
    }


def planned_attention(problems):
    found = set()
    for each in problems:
        if each["op"] == "decode":
            value_dim = each.get("value_dim") or each["head_dim"]
            found.add((each["heads"], each["kv_heads"], each["head_dim"], value_dim, each.get("window")))
        elif each["op"] in ("mla", "sparse-mla"):
            found.add((each["heads"], each["latent"], each["rope"]))
    return found


def built_routers(model):
    """Returns the rules of those routers that our hook takes."""
    found = set()
    for runner in of_type(model, MoERunner):
        steps = RouterSteps(Plugin(VLLM, Switch(forced=frozenset({"route"}))), runner.router, 1)
        with suppress(InputError):
            found.add(steps.parts(torch.zeros(1, runner.moe_config.num_experts))[None].choice.problem)
    return found


def planned_routers(problems):
    names = [each.name for each in fields(RouteProblem)]
    return {
        RouteProblem(**{name: each[name] for name in names if name in each})
        for each in problems
        if each["op"] == "route"
    }


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture(architecture, tmp_path, plan):
    try:
        config, model = architectures.build_filling_in(tmp_path, architectures.small_config(architecture))
    except Exception as error:
        pytest.skip(f"vLLM does not build it from a small config on a CPU: {error!r:.100}")
    if not (experts := built_experts(model)):
        pytest.skip("It has none of vLLM's MoE layers.")
    planned = plan()
    left_out = " ".join(each["what"] for each in planned["left_out"])
    for theirs, ours, name in (
        (experts, planned_experts(planned["problems"]), "MoE"),
        (built_attention(model), planned_attention(planned["problems"]), "attention"),
    ):
        assert ours == theirs or (ours < theirs and name in left_out)
    if config.model_config.hf_text_config.model_type != "generic":  # A plan knows a rule by the family's name.
        assert planned_routers(planned["problems"]) == built_routers(model)
    compared.add(architecture)


def test_most_architectures_were_compared():
    assert len(compared) >= 50


def built_format(layer):
    """Returns the bits of a weight and the size of its group, as the shapes of vLLM's parameters tell them."""
    down = {name: each for name, each in layer.named_parameters() if name.startswith("w2_")}
    weights = down.get("w2_weight_packed", down.get("w2_qweight", down.get("w2_weight")))
    elements = layer.moe_config.num_experts * layer.moe_config.hidden_dim * layer.moe_config.intermediate_size
    scales = max((each.numel() for name, each in down.items() if "scale" in name and "input" not in name), default=0)
    return 8 * weights.nbytes // elements, elements // scales if scales else None


@pytest.mark.parametrize("name", QUANTISED)
def test_each_quantiser_by_layer(name, tmp_path, monkeypatch):
    if name == "compressed and stacked" and VLLM.version().startswith("0.35"):
        pytest.skip("vLLM 0.35 does not match a target that names stacked experts, and so cannot load such weights.")
    # A CPU has no kernels for the quantised dense layers.
    monkeypatch.setattr(linear, "resolve_quant_method", lambda *args, **kwargs: linear.UnquantizedLinearMethod())
    monkeypatch.setattr(modelopt, "init_nvfp4_linear_kernel", MagicMock())
    document = {**MODEL, "quantization_config": QUANTISED[name][0]}
    # On a CPU, vLLM would leave AutoRound's experts unquantised.
    monkeypatch.setattr(inc_wna16_moe, "current_platform", MagicMock(is_cpu=bool, is_xpu=bool))
    _, model = architectures.build_filling_in(tmp_path, document)
    sizes = {"bf16": (16, None), "mxfp4": (4, 32), "nvfp4": (4, 16)}
    for at, layer in enumerate(of_type(model, RoutedExperts)):
        ours = expert_format(read_model(str(tmp_path)), at)
        if ours.dtype == "fp8":
            expected = (8, 128 * 128)
        else:
            expected = sizes.get(ours.dtype) or (int(ours.dtype[3]), ours.group_size)
        assert built_format(layer) == expected, (at, ours)


HYBRIDS = ["GraniteMoeHybridForCausalLM", "NemotronHForCausalLM", "Qwen3NextForCausalLM", "Qwen3_5MoeForCausalLM"]


@pytest.mark.parametrize("architecture", [*HYBRIDS, "Lfm2MoeForCausalLM"])
@pytest.mark.parametrize("tokens", [16, 64])
def test_a_hybrids_page_holds_its_state(architecture, tokens, tmp_path, plan):
    document = architectures.small_config(architecture)
    if architecture.startswith("Granite"):
        document |= {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]}
    config, _ = architectures.build_filling_in(tmp_path, document)
    if "Nemotron" not in architecture:  # vLLM's CPU platform has set the state's type, as it would not on a GPU.
        config.cache_config.mamba_ssm_cache_dtype = "auto"
    config.cache_config.block_size, config.cache_config.user_specified_block_size = tokens, True
    current_platform._align_hybrid_block_size(config, TritonAttentionBackend)
    pages = {each["page_size"] for each in plan(f"--block-size {tokens}")["problems"] if each["op"] == "decode"}
    assert pages == {config.cache_config.block_size}
