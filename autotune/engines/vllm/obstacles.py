"""The settings of a server under which a hook may act. It takes only those that a test covers."""

import traceback
from typing import Any

from vllm.model_executor.model_loader.utils import get_model_architecture

from autotune.engines.fallback import require_none
from autotune.engines.plugin import Plugin

# These deliver weights as a checkpoint has them. Others deliver them as another process laid them out for its kernels.
PLAIN_LOAD_FORMATS = (
    "auto",
    "autotune_random",
    "dummy",
    "fastsafetensors",
    "hf",
    "instanttensor",
    "mistral",
    "npcache",
    "pt",
    "runai_streamer",
    "safetensors",
)
# The code of these models leaves the experts' weights to the layer's back end. Other models read them themselves.
PLAIN_MODELS = (
    "vllm.model_executor.models.",
    "vllm.models.deepseek_v32.",
    "vllm.models.deepseek_v4.",
    "vllm.models.glm5next.",
    "vllm.models.kimi_k3.",
    "vllm.models.minimax_m3.",
    "vllm.models.mistral.",
    "vllm.models.nemotron_h.",
    "vllm.models.qwen3_5.",
    "vllm.models.qwen4_exp.",
)


def require_usual_server(config: Any) -> None:
    """Raises for what keeps every layer from us."""
    require_none({"--monokernel gives the model kernels of its own": config.kernel_config.monokernel})


def require_resident_weights(config: Any) -> None:
    require_usual_server(config)
    offload = config.offload_config
    is_offloaded = offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0
    require_none({"its weights may be offloaded, and ours was timed on the GPU's memory": is_offloaded})


def has_graphs(config: Any) -> bool:
    return config.compilation_config.cudagraph_mode.name != "NONE"


def require_plain_steps(config: Any, plugin: Plugin, op: str) -> None:
    """Raises for what keeps the short launches of a decode step from us."""
    require_resident_weights(config)
    is_graphed = has_graphs(config) or op in plugin.switch.forced
    require_none(
        {
            "the server has LoRA": config.lora_config,
            "its steps run as two halves at once": config.parallel_config.use_ubatching,
            "it runs without CUDA graphs, and ours was timed in one": not is_graphed,
        }
    )


def require_free_layout(config: Any) -> None:
    """Raises unless only the layer's back end depends on how its weights or its cache are laid out."""
    load_format = config.load_config.load_format
    model = get_model_architecture(config.model_config)[0]
    is_daemon = any("/vllm/preload/" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    require_none(
        {
            f"--load-format {load_format} may deliver weights that are laid out already": load_format
            not in PLAIN_LOAD_FORMATS,
            "its weights are loaded for other processes": is_daemon,
            f"{model.__name__} may depend on its back end": not f"{model.__module__}.".startswith(PLAIN_MODELS),
            "ranks may join later (elastic EP)": config.parallel_config.enable_elastic_ep,
        }
    )
