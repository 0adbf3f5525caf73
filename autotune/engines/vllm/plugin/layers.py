"""What the plugin's kinds of layer share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm import envs

from autotune import device as devices
from autotune.attention.problem import MOST_QUERIES
from autotune.engines.choosing import Choice, choice_for
from autotune.engines.vllm.engine import VLLM
from autotune.moe.kernels.launch import most_scratch_bytes
from autotune.moe.problem import MoEProblem
from autotune.problem import Problem
from autotune.version import __version__

NAMED = "you named its back end"
CACHES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3")


def choice(problem: Problem, default: str, is_forced: bool) -> Choice:
    return choice_for(VLLM, problem, devices.select(), default, is_forced)


def graph_scratch_bytes(choice: Choice, moe_config: Any) -> int:
    """What our experts take of vLLM's workspace, so that they allocate no scratch while a CUDA graph is captured.

    All graphs share one pool, which never shrinks, and a block of ours changes where vLLM's own blocks land in it.
    With DeepSeek-V3, 68 MB of ours made FlashAttention's buffer of 4 GB be reserved twice.
    """
    tokens = (moe_config.max_capture_size or 0) * moe_config.moe_parallel_config.dp_size
    assert isinstance(choice.problem, MoEProblem)
    return most_scratch_bytes(choice.problem, tokens) if choice.ever_wins(tokens) else 0


def compile_apart() -> None:
    """Another back end may compile to another graph. vLLM caches graphs by these variables, and trusts them."""
    envs.environment_variables[VLLM.switch] = lambda: __version__


def typed(cache: Tensor) -> Tensor:
    """vLLM may hold an fp8 cache as bytes."""
    return cache.view(torch.float8_e4m3fn) if cache.dtype == torch.uint8 else cache


def widened(q: Tensor, layer: Any, scale: float) -> tuple[Tensor, float]:
    """Beside an fp8 cache, vLLM rounds the queries to fp8 too. Their scale then goes into that of the scores."""
    return (q.to(layer.act_dtype), scale * layer._q_scale_float) if q.element_size() == 1 else (q, scale)


def decode_queries(config: Any) -> list[int]:
    """What a request has in this server's decode steps."""
    return [count for count in sorted({1, 1 + config.num_speculative_tokens}) if count <= MOST_QUERIES]


def has_true_counts(config: Any) -> bool:
    """False if a graph that was captured on even queries may be replayed on others."""
    is_adaptive = getattr(config.speculative_config, "enable_adaptive_verification", False)
    return not is_adaptive and config.compilation_config.cudagraph_mode.mixed_mode().name != "FULL"
