"""`experts_implementation="autotune"`."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from autotune.engines.fallback import cannot_take, reason_of, say_once
from autotune.errors import InputError
from autotune.moe.activations import KINDS, Activation
from autotune.moe.experts import Experts
from autotune.moe.formats.packed import PACKED
from autotune.moe.op import fused_moe
from autotune.runtime.checks import FP8

Gate = tuple[str, float | None, tuple[float, ...] | None, bool]  # `Activation`'s arguments, and if rows interleave
_judged: WeakKeyDictionary[Any, tuple[object, tuple[Gate | None, str | None]]] = WeakKeyDictionary()


def _number(module: Any, *names: str) -> float | None:
    return next(
        (value for name in names if isinstance(value := getattr(module, name, None), int | float) and value), None
    )


def _candidates(module: Any) -> Iterator[Activation]:
    """Yields the activations that it could have, with the constants that the module keeps."""
    limit, alpha = _number(module, "limit", "swiglu_limit"), _number(module, "alpha", "swiglu_alpha")
    for name, kind in KINDS.items():
        for its_limit in (None, limit) if kind.is_gated == module.has_gate else ():
            with suppress(InputError):
                yield Activation(name, its_limit, (alpha,) if alpha and name == "swigluoai" else None)


def _gate(module: Any, width: int) -> Gate | None:
    """Found by trying the module's gate: an override that clamps, or reorders its columns, sets no flag."""
    values = torch.randn(16, width, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    values *= 2.0 ** torch.arange(-2, 14, device="cpu")[:, None]
    try:
        with torch.no_grad():
            theirs = (module._apply_gate if module.has_gate else module.act_fn)(values.clone())
        for interleaved, each in product((False, True), _candidates(module)):
            rows = torch.cat([values[:, ::2], values[:, 1::2]], 1) if interleaved else values
            if torch.allclose(theirs, each.reference(rows), rtol=1e-4, atol=1e-4):
                return each.name, each.limit, each.constants, interleaved
    except (RuntimeError, TypeError):  # it has weights of its own, or takes more arguments
        pass
    return None


def _obstacle(module: Any) -> str | None:
    # Any flag, not only those of today: each stands for a step that we would drop.
    for flag, value in vars(module).items():
        if flag.startswith("has_") and flag not in ("has_gate", "has_bias") and value is True:
            return f"it has a {flag.removeprefix('has_').replace('_', ' ')}"
    if getattr(module, "activation_scheme", None) == "static":
        return "each expert has its own activation scale"
    return None


@torch.compiler.assume_constant_result
def _judge(module: Any) -> tuple[Gate | None, str | None]:
    """Returns the module's gate function in our terms, and the reason why we cannot run the module, if any."""
    seen = getattr(module._apply_gate, "__func__", None) or id(module._apply_gate), id(getattr(module, "act_fn", None))
    if module not in _judged or _judged[module][0] != seen:
        gate = _gate(module, _weights(module)["w1"].shape[1])
        _judged[module] = seen, (gate, _obstacle(module) or (None if gate else "of its gate function"))
    return _judged[module][1]


def _weights(module: Any) -> dict[str, Any]:
    """Returns the weights as `fused_moe` and `Experts` take them."""
    found = {}
    for ours, theirs in (("w1", "gate_up_proj" if module.has_gate else "up_proj"), ("w2", "down_proj")):
        if (w := getattr(module, theirs, None)) is None:
            found[ours] = getattr(module, f"{theirs}_blocks").flatten(2)
            found[f"{ours}_scale"] = getattr(module, f"{theirs}_scales")
        else:
            found[ours] = w.mT if module.is_transposed else w
            if w.itemsize == 1:
                found[f"{ours}_scale"] = getattr(module, f"{theirs}_scale_inv")
        if module.has_bias:
            found[f"{ours}_bias"] = getattr(module, f"{theirs}_bias")
    return {**found, "block_shape": module.block_size} if found["w1"].dtype in FP8 else found


@torch.compiler.assume_constant_result
def _prepare(module: Any, gate: Gate) -> None:
    """`Experts` copies scales and biases, so it is made again when a parameter has changed. It is no submodule."""
    seen = gate, [(each.data_ptr(), each.is_inference() or each._version) for each in module.parameters()]
    if vars(module).get("_autotune_seen") != seen:
        with torch.no_grad():
            given: dict[str, Any] = {
                name: each.detach() if isinstance(each, Tensor) else each for name, each in _weights(module).items()
            }
            dtype = "mxfp4" if given["w1"].dtype in PACKED else None
            made = Experts(**given, dtype=dtype, activation=Activation(*gate[:3]), interleaved=gate[3], repack=False)
        vars(module).update(_autotune_seen=seen, _autotune_experts=made)


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    gate, reason = _judge(module)
    reason = reason or cannot_take(hidden_states, top_k_weights, *module.parameters())
    if gate and not reason:
        try:
            if gate[3] or not hasattr(module, "down_proj") or module.down_proj.dtype in PACKED:
                _prepare(module, gate)
                return module._autotune_experts(hidden_states, top_k_weights, top_k_index)
            step: dict[str, Any] = {"x": hidden_states, "topk_weights": top_k_weights, "topk_ids": top_k_index}
            activation = Activation(*gate[:3]) if gate[2] else gate[0]
            return fused_moe(**step, **_weights(module), activation=activation, swiglu_limit=gate[1])
        except InputError as error:
            reason = reason_of(error)
    if not hasattr(module, "down_proj"):
        raise InputError(
            f"Packed MXFP4 experts cannot run, because {reason}. Or load the model with Mxfp4Config(dequantize=True)."
        )
    say_once(type(module).__name__, "transformers", reason)
    is_quantised = hasattr(module, "down_proj_scale_inv")  # of those, only the eager code takes every kind
    theirs = inspect.unwrap(type(module).forward) if is_quantised else ALL_EXPERTS_FUNCTIONS["grouped_mm"]
    return theirs(module, hidden_states, top_k_index, top_k_weights)
