"""Fast Triton kernels for language models, and a search that tunes and checks them on your GPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from autotune.analysis.trials import load_trials
    from autotune.device import Device
    from autotune.engines.problem import SglangProblem, VllmProblem
    from autotune.errors import AutotuneError, InputError
    from autotune.kernels.attention.problem import DecodeProblem, MLAProblem, VarlenProblem
    from autotune.kernels.moe.problem import MoEProblem
    from autotune.ops.attention import decode_attention, mla_decode, varlen_attention
    from autotune.ops.moe import fused_moe
    from autotune.ops.serving import lookup, reload
    from autotune.ops.warm import warmup
    from autotune.plugins.routing import record_routing
    from autotune.plugins.transformers import enable_transformers
    from autotune.problem import Config, Problem, one_of
    from autotune.search.tune import tune
    from autotune.targets.attention import AttentionTarget
    from autotune.targets.base import Case, Cost, Expected, Site, Target
    from autotune.targets.engine import EngineTarget
    from autotune.targets.moe import MoETarget

# Loaded on first use: the command line must start without torch, and serving without Optuna.
_MODULES = {
    "analysis.trials": ("load_trials",),
    "device": ("Device",),
    "engines.problem": ("SglangProblem", "VllmProblem"),
    "errors": ("AutotuneError", "InputError"),
    "kernels.attention.problem": ("DecodeProblem", "MLAProblem", "VarlenProblem"),
    "kernels.moe.problem": ("MoEProblem",),
    "ops.attention": ("decode_attention", "mla_decode", "varlen_attention"),
    "ops.moe": ("fused_moe",),
    "ops.serving": ("lookup", "reload"),
    "ops.warm": ("warmup",),
    "plugins.routing": ("record_routing",),
    "plugins.transformers": ("enable_transformers",),
    "problem": ("Config", "Problem", "one_of"),
    "search.tune": ("tune",),
    "targets.attention": ("AttentionTarget",),
    "targets.base": ("Case", "Cost", "Expected", "Site", "Target"),
    "targets.engine": ("EngineTarget",),
    "targets.moe": ("MoETarget",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autotune' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"autotune.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
