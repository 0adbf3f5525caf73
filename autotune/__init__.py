"""Fast Triton kernels for language models, and a search that tunes and checks them on your GPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from autotune.errors import AutotuneError, InputError
    from autotune.kernels.moe.problem import MoEProblem
    from autotune.ops.moe import fused_moe
    from autotune.ops.serving import lookup, reload
    from autotune.search.tune import tune
    from autotune.targets.moe import MoETarget

# Loaded on first use: the command line must start without torch, and serving without Optuna.
_HOMES = {
    "AutotuneError": "errors",
    "InputError": "errors",
    "MoEProblem": "kernels.moe.problem",
    "MoETarget": "targets.moe",
    "fused_moe": "ops.moe",
    "lookup": "ops.serving",
    "reload": "ops.serving",
    "tune": "search.tune",
}
__all__ = ["AutotuneError", "InputError", "MoEProblem", "MoETarget", "fused_moe", "lookup", "reload", "tune"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autotune' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"autotune.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
