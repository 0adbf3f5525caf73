"""`experts_implementation="autotune"`."""

from __future__ import annotations

import ctypes
import inspect
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from autotune.engines.declining import as_reason, cannot_take, say_once
from autotune.errors import InputError
from autotune.moe.op import fused_moe
from autotune.runtime.checks import FP8

_GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda values: functional.gelu(values, approximate="tanh"),
}
_judged: WeakKeyDictionary[Any, tuple[object, tuple[str | None, str | None]]] = WeakKeyDictionary()


def _activation(module: Any) -> str | None:
    """Found by trying the module's gate: an override that clamps, or reorders its columns, sets no flag."""
    width = module.down_proj.shape[1 if module.is_transposed else 2]
    values = torch.randn(16, 2 * width, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    values *= 2.0 ** torch.arange(-2, 14, device="cpu")[:, None]
    gate, up = values.chunk(2, 1)
    ours = {name: act(gate) * up for name, act in _GATES.items()} if module.has_gate else {"relu2": gate.relu() ** 2}
    try:
        with torch.no_grad():
            theirs = module._apply_gate(values.clone()) if module.has_gate else module.act_fn(gate.clone())
        return next((name for name in ours if torch.allclose(theirs, ours[name], rtol=1e-4, atol=1e-4)), None)
    except (RuntimeError, TypeError):  # it has weights of its own, or takes more arguments
        return None


def _obstacle(module: Any) -> str | None:
    # Any flag, not only those of today: each stands for a step that we would drop.
    for flag, value in vars(module).items():
        if flag.startswith("has_") and flag != "has_gate" and value is True:
            return f"it has a {flag.removeprefix('has_').replace('_', ' ')}"
    if getattr(module, "activation_scheme", None) == "static":
        return "each expert has its own activation scale"
    return None


@torch.compiler.assume_constant_result
def _judge(module_id: int) -> tuple[str | None, str | None]:
    """Our name for its activation, and what stops us. By id, since torch 2.11 takes no module for a constant."""
    module = ctypes.cast(module_id, ctypes.py_object).value
    gate = getattr(module._apply_gate, "__func__", None) or id(module._apply_gate), id(getattr(module, "act_fn", None))
    if module not in _judged or _judged[module][0] != gate:
        activation = _activation(module)
        _judged[module] = gate, (activation, _obstacle(module) or (None if activation else "of its gate function"))
    return _judged[module][1]


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    w1, w2 = getattr(module, first), module.down_proj
    activation, reason = _judge(id(module))
    reason = reason or cannot_take(hidden_states, top_k_weights, w1, w2)
    if activation and not reason:
        scales: dict[str, Any] = {}
        if w1.dtype in FP8:
            w1_scale, w2_scale = getattr(module, f"{first}_scale_inv"), module.down_proj_scale_inv
            scales = {"w1_scale": w1_scale, "w2_scale": w2_scale, "block_shape": module.block_size}
        if module.is_transposed:
            w1, w2 = w1.mT, w2.mT
        try:
            return fused_moe(hidden_states, w1, w2, top_k_weights, top_k_index, activation=activation, **scales)
        except InputError as error:
            reason = as_reason(error)
    say_once(type(module).__name__, "transformers", reason)
    is_quantised = hasattr(module, "down_proj_scale_inv")  # of those, only the eager code takes every kind
    theirs = inspect.unwrap(type(module).forward) if is_quantised else ALL_EXPERTS_FUNCTIONS["grouped_mm"]
    return theirs(module, hidden_states, top_k_index, top_k_weights)
