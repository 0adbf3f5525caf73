"""Builds vLLM's own models on the meta device, each from a small config that is written here for its architecture.

Call `stand_in_for_cuda` before importing this.
"""

import json
import re
import sys
import tempfile
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from itertools import filterfalse
from pathlib import Path
from unittest.mock import MagicMock

import torch
import transformers
import vllm
from transformers.models.auto import modeling_auto
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.transformers_utils.config import _CONFIG_REGISTRY
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

# What an architecture gets for a field that its config class lacks. The sizes differ, so that a mix-up shows.
FILLERS = {
    r"(n|num)_(routed_|local_|moe_)?experts|moe_num_experts": 32,
    r"(num_)?experts_per_tok(en)?|moe_top_?k|top_k_experts|moe_k": 4,
    r"moe_intermediate_size|expert_ffn_hidden_size": 384,
    r"intermediate_size|ffn_hidden_size": 640,
    r".*share.*(size|dim)": 256,
    r"(n|num)_shared_experts|n_group|topk_group|first_k_dense_replace|moe_layer_freq|decoder_sparse_step": 1,
    r"hidden_size": 1024,
    r"num_(hidden_)?layers": 4,
    r"num_attention_heads": 16,
    r"num_key_value_heads": 4,
    r"head_dim|v_head_dim|qk_nope_head_dim": 128,
    r"qk_rope_head_dim|rotary_dim": 64,
    r"kv_lora_rank": 512,
    r"q_lora_rank": 256,
    r"vocab_size|max_position_embeddings": 1024,
    r".*eps(ilon)?": 1e-6,
    r"hidden_act": "silu",
    r"score_func(tion)?|scoring_func": "sigmoid",
    r"topk_method": "noaux_tc",
    r"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    r".*(scale|factor|theta|_base)(_.*)?": 1.0,
    r".*": False,
}
GENERIC = {"model_type": "generic", "hidden_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 16}
GENERIC |= {"vocab_size": 1024, "max_position_embeddings": 1024, "tie_word_embeddings": False}

_MLA = {"kv_lora_rank": 512, "q_lora_rank": 256, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_ROUTED = {"n_routed_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 384, "first_k_dense_replace": 1}
_MIMO = {"hybrid_layer_pattern": [0, 1, 1, 0] * 12, "moe_layer_freq": [0, 1, 1, 1] * 12, "sliding_window_size": 128}
_MIMO |= {"head_dim": 192, "swa_head_dim": 192, "swa_v_head_dim": 128, **_ROUTED}
_MIMO |= {"swa_num_attention_heads": 16, "swa_num_key_value_heads": 8}
# What these architectures need beside their defaults, to be built with experts.
SEEDS = {
    "BailingMoeV2_5ForCausalLM": {**_MLA, "layer_group_size": 2},
    "BailingMoeV3ForCausalLM": {**_MLA, "layer_group_size": 2, "no_kda_lora": True, "short_conv_kernel_size": 4},
    "DeepseekV2ForCausalLM": {"num_experts_per_tok": 4},
    "Gemma4ForCausalLM": {
        "enable_moe_block": True,
        "num_experts": 32,
        "top_k_experts": 4,
        "moe_intermediate_size": 384,
    },
    "Glm5NextForCausalLM": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "HYV3ForCausalLM": {"first_k_dense_replace": 1, "expert_hidden_dim": 1536},
    "K2HorizonForCausalLM": {"layernorm_num_groups": 1, "num_experts": 32},
    "Lfm2MoeForCausalLM": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "MiMoV2FlashForCausalLM": _MIMO,
    "MiMoV2ForCausalLM": _MIMO,
    "NemotronHPuzzleForCausalLM": {"hybrid_override_pattern": "E*E*", "mlp_hidden_act": "relu2"},
    "PanguProMoEV2ForCausalLM": _ROUTED,
    "PanguUltraMoEForCausalLM": {**_ROUTED, **_MLA},
    "Step3TextForCausalLM": {"moe_layers_enum": "1,2,3"},
    "Step3p5ForCausalLM": {"use_moe_router_bias": True, "need_fp32_gate": True},
}


class GenericConfig(transformers.PretrainedConfig):
    """It stands for the config class that comes with a checkpoint's remote code."""

    model_type = "generic"


class Absent:
    """Makes blank modules for the libraries that models import, and that only a GPU or an image needs."""

    names = frozenset(filterfalse(find_spec, ("torchvision", "cutlass", "flashinfer", "quack", "cuda", "cv2")))

    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in self.names else None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def _source(architecture):
    path = Path(vllm.__file__).parents[1] / registry.ModelRegistry.models[architecture].module_name.replace(".", "/")
    return "".join(each.read_text() for each in (path.rglob("*.py") if path.is_dir() else [path.with_suffix(".py")]))


def with_experts():
    """Returns the architectures in vLLM's registry whose code speaks of experts."""
    known = {**registry._TEXT_GENERATION_MODELS, **registry._MULTIMODAL_MODELS}
    return [name for name in known if re.search(r"FusedMoE|MoE\b|Moe|MixtureOfExperts", _source(name))]


def _default_config(architecture):
    """Returns what its config class saves by default, be that transformers' or vLLM's."""
    tables = (table for name, table in vars(modeling_auto).items() if re.fullmatch("MODEL_FOR.*_NAMES", name))
    types = [kind for table in tables for kind, name in table.items() if name == architecture]
    stem = re.sub("For[A-Z].*|[_-]", "", architecture).lower()
    types += [kind for kind in (*_CONFIG_REGISTRY, *transformers.CONFIG_MAPPING) if re.sub("[_-]", "", kind) == stem]
    if not types:
        return {**GENERIC, "architectures": [architecture]}
    config = (_CONFIG_REGISTRY[types[0]] if types[0] in _CONFIG_REGISTRY else transformers.CONFIG_MAPPING[types[0]])()
    if architecture in registry._TEXT_GENERATION_MODELS and "ForCausalLM" in architecture:
        config = config.get_text_config()
    return {**json.loads(config.to_json_string(use_diff=False)), "architectures": [architecture]}


def small_config(architecture):
    document = _default_config(architecture)
    (document.get("text_config") or document).update(SEEDS.get(architecture, {}))
    return document


@cache
def _prepare():
    transformers.AutoConfig.register("generic", GenericConfig)
    sys.meta_path.append(Absent())
    # vLLM would import each model in a process of its own first.
    registry._LazyRegisteredModel.inspect_model_cls = lambda self: registry._ModelInfo.from_model_cls(
        self.load_model_cls()
    )
    torch.cuda.Event = torch.cuda.Stream = MagicMock


@cache
def join_groups():
    init_distributed_environment(1, 0, Path(tempfile.mkdtemp(), "rendezvous").as_uri(), 0, "gloo")
    with set_current_vllm_config(VllmConfig()):  # With no model, vLLM makes the experts' group too.
        initialize_model_parallel()
    init_workspace_manager(torch.device("cpu"))


def build(folder, **flags):
    """Returns the engine's settings and its model, for the config in this folder."""
    _prepare()
    usual = {"dtype": "bfloat16", "max_model_len": 1024, "enforce_eager": True, "enable_prefix_caching": False}
    usual |= {"skip_tokenizer_init": True, "load_format": "dummy", "language_model_only": True}
    config = EngineArgs(
        str(folder), compilation_config={"custom_ops": ["none"]}, **usual | flags
    ).create_engine_config()
    join_groups()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.device("meta"):
        return config, initialize_model(config)


def build_filling_in(folder, document):
    """Writes the config into the folder, and adds each field that the model then asks for in vain."""
    text = document.get("text_config") or document
    while True:
        (folder / "config.json").write_text(json.dumps(document))
        try:
            return build(folder)
        except AttributeError as error:
            if not (asked := re.match(r"'\w*Config' object has no attribute '(\w+)'", str(error))) or asked[1] in text:
                raise
            text[asked[1]] = next(value for names, value in FILLERS.items() if re.fullmatch(names, asked[1]))
