"""Sets up the settings and the process groups that a vLLM layer expects around it, outside a server."""

import json
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from vllm.config import get_current_vllm_config, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.usage.usage_lib import UsageContext
from vllm.utils import flashinfer
from vllm.v1.worker.workspace import init_workspace_manager

from autotune import device as devices
from autotune.attention.inputs import CAPACITY
from autotune.engines import baseline
from autotune.engines.baseline import Candidates
from autotune.runtime.warmup import resized

_COMPILED_AT = 8192
_folder = tempfile.TemporaryDirectory(prefix="autotune-")
_current = ExitStack()


def here() -> torch.device:
    return torch.device(devices.select().torch_name)


@cache
def _join_groups() -> None:
    init_distributed_environment(1, 0, Path(_folder.name, "rendezvous").as_uri(), 0, "gloo")
    initialize_model_parallel()
    init_workspace_manager(here())


def start(
    dtype: torch.dtype, fields: dict[str, Any] | None = None, tokens: int = 1, requests: int = 1, **flags: Any
) -> Any:
    """Makes vLLM's default settings the current ones, for a model with these fields and a server with these flags.

    Some back ends size their buffers by the server's limits, so those allow a step of `tokens` and `requests`.
    """
    model = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "max_position_embeddings": CAPACITY,
        **(fields or {}),
    }
    folder = Path(tempfile.mkdtemp(dir=_folder.name))
    (folder / "config.json").write_text(json.dumps(model), encoding="utf-8")
    flags = {**baseline.settings_of_line(), **flags}
    arguments = EngineArgs(str(folder), dtype=dtype, skip_tokenizer_init=True, load_format="dummy", **flags)
    arguments.max_num_batched_tokens, arguments.max_num_seqs = max(tokens, 8192), max(requests, 1024)
    _current.close()
    config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    _current.enter_context(set_current_vllm_config(config))
    _join_groups()
    _current.enter_context(set_forward_context(None, config))
    return config


def autotune_flashinfer(step: Callable[[], object], tokens: int) -> None:
    """As a server does at its start, lets FlashInfer choose its kernels for all sizes within one largest step."""
    is_wanted = get_current_vllm_config().kernel_config.enable_flashinfer_autotune
    if is_wanted and torch.cuda.is_available() and flashinfer.has_flashinfer():
        buckets = flashinfer.flashinfer_get_hybrid_num_tokens_buckets(tokens)
        with flashinfer.autotune(tuning_buckets=buckets, round_up=True):
            step()


def largest_graphed(config: Any) -> int:
    """Returns the most tokens of a step that vLLM captures in a CUDA graph."""
    return config.compilation_config.max_cudagraph_capture_size or 0


def building(config: Any) -> AbstractContextManager[None]:
    """A layer of the same name may have been built before."""
    config.compilation_config.static_forward_context.clear()
    return baseline.building(config.model_config.dtype, here())


def compiled(function: Any, *by_token: torch.Tensor) -> Callable[..., Any]:
    """Compiles a function of tensors as vLLM compiles a model: once, at a large size, for any number of tokens."""
    # Dynamo keeps what it compiles by the function's code, and with no guards it would serve that to any closure.
    apart = FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    options: Any = {"guard_filter_fn": lambda guards: [False] * len(guards), "combo_kernels": True}
    once = torch.compile(apart, fullgraph=True, dynamic=False, options=options)
    samples = [resized(each, _COMPILED_AT) for each in by_token]
    for sample in samples:
        torch._dynamo.mark_dynamic(sample, 0)
    once(*samples)
    return once


def only(name: str, dtype: torch.dtype) -> Candidates:
    """Returns the candidates of a layer for which vLLM has one way, which no flag selects."""
    return Candidates(name, {name: ""}, {}, [name], largest_graphed(start(dtype)))
