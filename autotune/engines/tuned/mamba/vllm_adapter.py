"""vLLM's Mamba state update, called as its Mamba2 layer calls it."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.ops import mamba_ssm
from vllm.platforms import current_platform

from autotune.problem import Config

FILES, HIDDEN_BY_EXPORT = "*.json", None  # as for the MoE kernel, whose folder it shares


def forget_files() -> None:
    mamba_ssm.get_ssm_configs.cache_clear()
    mamba_ssm._try_get_optimal_ssm_config_cached.cache_clear()


def default_launch(state: int) -> tuple[int, int]:
    return mamba_ssm._get_default_ssm_launch_config(state, current_platform.is_device_capability_family(100))


def served_configs(p: Any, buckets: Sequence[int]) -> dict[int, Config]:
    table = mamba_ssm.get_ssm_configs(p.head_dim, p.state, p.cache_name) or {}
    is_blackwell = current_platform.is_device_capability_family(100)
    return {
        states: p.structures[0](
            *mamba_ssm.try_get_optimal_ssm_config(p.head_dim, p.state, states, 1, p.cache_name, is_blackwell)
        )
        for states in {*buckets, *table}
    }


def update(step: Any, launch: tuple[int, int]) -> Tensor:
    """What is alike within a head comes with a stride of 0, for which the kernel has a path of its own."""
    if step.x.is_meta:  # in the compile pool, which must not open a GPU
        vars(torch.accelerator)["device_index"] = nullcontext
    out, rows = step.x.new_empty(step.x.shape), step.cache.shape[1:3]
    with mamba_ssm.override_ssm_config(launch):
        mamba_ssm.selective_state_update(
            state=step.cache,
            x=step.x,
            dt=step.dt[..., None].expand_as(step.x),
            A=step.a[:, None, None].expand(step.cache.shape[1:]),
            B=step.b,
            C=step.c,
            D=step.d[:, None].expand(rows),
            dt_bias=step.dt_bias[:, None].expand(rows),
            dt_softplus=True,
            state_batch_indices=step.slots,
            out=out,
        )
    return out
