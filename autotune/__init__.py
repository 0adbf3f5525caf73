"""Fast Triton kernels for language models, and a search that tunes and checks them on your GPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from autotune.analysis.trials import load_trials
    from autotune.attention.op import decode_attention, mla_decode, sparse_mla, varlen_attention
    from autotune.attention.problem import DecodeProblem, MLAProblem, SparseMLAProblem, VarlenProblem
    from autotune.attention.sparse import SparseMLATarget
    from autotune.attention.target import AttentionTarget
    from autotune.decorator.tuner import autotune
    from autotune.device import Device
    from autotune.engines.sglang.backend import SglangProblem
    from autotune.engines.target import EngineTarget
    from autotune.engines.transformers import enable_transformers
    from autotune.engines.transformers.routing import record_routing
    from autotune.engines.vllm.backend import VllmProblem
    from autotune.errors import AutotuneError, InputError
    from autotune.moe.activations import Activation
    from autotune.moe.experts import Experts
    from autotune.moe.op import fused_moe
    from autotune.moe.problem import MoEProblem
    from autotune.moe.target import MoETarget
    from autotune.problem import Config, Problem, one_of
    from autotune.runtime.serving import lookup, reload
    from autotune.runtime.warmup import warmup
    from autotune.search.tune import tune
    from autotune.target import Case, Cost, Expected, Site, Target

# Loaded on first use: the command line must start without torch, and serving without Optuna.
_MODULES = {
    "analysis.trials": ("load_trials",),
    "decorator.tuner": ("autotune",),
    "device": ("Device",),
    "attention.op": ("decode_attention", "mla_decode", "sparse_mla", "varlen_attention"),
    "attention.problem": ("DecodeProblem", "MLAProblem", "SparseMLAProblem", "VarlenProblem"),
    "attention.sparse": ("SparseMLATarget",),
    "attention.target": ("AttentionTarget",),
    "engines.sglang.backend": ("SglangProblem",),
    "engines.target": ("EngineTarget",),
    "engines.transformers": ("enable_transformers",),
    "engines.transformers.routing": ("record_routing",),
    "engines.vllm.backend": ("VllmProblem",),
    "errors": ("AutotuneError", "InputError"),
    "moe.activations": ("Activation",),
    "moe.experts": ("Experts",),
    "moe.op": ("fused_moe",),
    "moe.problem": ("MoEProblem",),
    "moe.target": ("MoETarget",),
    "problem": ("Config", "Problem", "one_of"),
    "runtime.serving": ("lookup", "reload"),
    "runtime.warmup": ("warmup",),
    "search.tune": ("tune",),
    "target": ("Case", "Cost", "Expected", "Site", "Target"),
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
