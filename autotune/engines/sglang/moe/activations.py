"""Turns SGLang's description of an activation into ours, and back. It tells most kinds by a layer's constants."""

from typing import Any

from autotune.engines.fallback import require_none
from autotune.moe.activations import Activation
from autotune.moe.problem import MoEProblem


def activation_of(config: Any) -> Activation:
    name, factor, limit = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    require_none({f"its activation is {name}": config.is_gated == (name == "relu2") or config.gemm1_beta is not None})
    if name == "situ":
        return Activation(name, constants=tuple(filter(None, (factor, limit))))
    if factor is not None:
        require_none({"its gate and up rows are interleaved": config.gate_up_interleaved})
        return Activation("swigluoai", limit, (factor,))
    return Activation(name, config.swiglu_limit) if limit is None else Activation("swiglustep", limit)


def activation_fields(p: MoEProblem) -> dict[str, Any]:
    """Returns our activation as arguments of SGLang's runner."""
    ours = p.activation_function
    first, second, *_ = *(ours.constants or ()), None, None
    if ours.name == "situ":
        return {"activation": "situ", "gemm1_alpha": first, "gemm1_limit": second}
    if ours.name in ("swigluoai", "swiglustep"):
        return {"activation": "silu", "gemm1_alpha": first, "gemm1_limit": ours.limit, "gate_up_interleaved": False}
    return {"activation": ours.name, "swiglu_limit": ours.limit}
