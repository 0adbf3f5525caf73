"""SGLang's Triton MoE runner, in the context of a server of one GPU with default settings."""

import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from sglang.srt.layers.moe.moe_runner import triton_utils
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe_triton_config as loader
from sglang.srt.runtime_context import get_context, get_exec
from torch import Tensor

from autotune.engines.sglang.moe.activations import activation_fields
from autotune.engines.tuned.moe.problem import EngineProblem
from autotune.engines.tuned.moe.sglang import SglangConfig
from autotune.moe.arguments import MoEArguments
from autotune.problem import Config

FILES = "configs/**/*.json"  # those that it reads, within the folder that its variable names
HIDDEN_BY_EXPORT = Path(loader.__file__).parent
forget_files = loader.get_moe_configs.cache_clear
_runner: Any = import_module(f"{triton_utils.__name__}.fused_moe")  # its package has a function of the same name


def _settings() -> Any:
    """Outside a server there are none, and making them would import every model's code in each of our processes."""
    if get_context().is_config_namespace_published("exec"):
        return get_exec()
    return SimpleNamespace(
        moe=SimpleNamespace(enable_fused_moe_sum_all_reduce=False),
        deterministic=SimpleNamespace(enable_deterministic_inference=False),
    )


loader.get_exec = _runner.get_exec = _settings


def has_power_of_two_scales() -> bool:
    return False


def _config(up: Any, down: Any) -> Config:
    """With no entry for the down GEMM, SGLang runs it with the other's, less TMA."""
    return SglangConfig.from_entries(up, down or {**up, "USE_TMA": False})


def default_config(p: EngineProblem, tokens: int) -> Config:
    w1, w2 = p.weight_shapes
    entry = loader.get_default_config(tokens, p.experts, w2[2], w1[2], p.topk, p.dtype_name, False, p.engine_block)
    return _config(entry, None)


def served_configs(p: EngineProblem, buckets: Sequence[int]) -> dict[int, Config]:
    by_channel, configs = p.scales == "channel", {}
    name = p.experts, p.weight_shapes[1][2], p.dtype_name, *(p.engine_block or (0, 0)), by_channel
    tables = (loader.get_moe_configs(*name, is_down) or {} for is_down in (False, True))
    for tokens in set(buckets).union(*tables):
        up, (down, _) = loader.try_get_optimal_moe_config(
            *p.weight_shapes, p.topk, p.dtype_name, tokens, False, p.engine_block, by_channel, True
        )
        configs[tokens] = _config(up, down)
    return configs


class _Idle:
    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None


def _skip_cuda_kernels() -> None:
    """This is for the compile pool, which wants only the Triton kernels.

    SGLang builds its others with nvcc, at first use.
    """
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang.") and "load_jit" in vars(module):
            vars(module)["load_jit"] = lambda *args, **kwargs: _Idle()


class Layer:
    def __init__(self, p: EngineProblem, sample: MoEArguments) -> None:
        if sample.x.is_meta:
            _skip_cuda_kernels()
        is_refined = p.down_block_shape != p.block_shape
        self._options = {
            **activation_fields(p),
            "b1": sample.w1_bias,
            "b2": sample.w2_bias,
            "is_gated": not p.ungated,
            "filter_expert": bool(p.global_experts),
            "per_channel_quant": p.scales == "channel",
            "block_shape": p.engine_block,
            "w2_block_shape": list(p.down_block_shape or ()) if is_refined else None,
            **({f"use_{p.dtype_name}": True} if p.dtype_name else {}),
            **{name: getattr(sample, name) for name in ("w1_scale", "w2_scale", "a1_scale", "a2_scale")},
        }

    def __call__(self, args: MoEArguments, config: Any = None) -> Tensor:
        """With no config, it runs as SGLang would serve it."""
        ids = args.topk_ids if args.expert_map is None else args.expert_map[args.topk_ids]  # as its dispatcher does
        with triton_utils.override_config(*(config.to_entries() if config else (None,))):
            # In place, as a server runs it, but on a copy: the rows are used again.
            return _runner.fused_experts_impl(
                args.x.clone(), args.w1, args.w2, args.topk_weights, ids, inplace=True, **self._options
            )
