"""`autotune.Experts`."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune.device import INTERPRETER
from autotune.errors import InputError, printable
from autotune.moe.activations import Activation
from autotune.moe.arguments import MoEArguments, Scales
from autotune.moe.checks import check_step, check_weights, named_tensors
from autotune.moe.formats import ALIASES, FORMATS, INT4_NAMES, WeightFormat
from autotune.moe.formats.checkpoints import CONVERTERS
from autotune.moe.formats.packed import PACKED, Packed, require_absent, with_padding
from autotune.moe.op import checked_layer, like_x
from autotune.moe.problem import MoEProblem
from autotune.problem import suggest
from autotune.runtime import serving
from autotune.runtime.calling import Checked, wrap
from autotune.runtime.checks import (
    FLOATS,
    FP8,
    HALVES,
    as_arguments,
    require,
    require_fp8,
    require_output,
    require_together,
)
from autotune.runtime.warmup import warmable


class _Call(NamedTuple):
    x: Tensor
    topk_weights: Tensor
    topk_ids: Tensor
    expert_map: Tensor | None
    addend: Tensor | None
    scale: float | None
    form: str  # the problem's fields, as JSON
    w1_scale: Tensor | None
    w1_global_scale: Tensor | None
    w1_zero: Tensor | None
    w2_scale: Tensor | None
    w2_global_scale: Tensor | None
    w2_zero: Tensor | None
    w1: Tensor
    w2: Tensor
    a1_scale: Tensor | None
    a2_scale: Tensor | None
    w1_bias: Tensor | None
    w2_bias: Tensor | None


_HELD = _Call._fields[_Call._fields.index("w1_scale") :]  # the module's buffers
_GATES_FIRST = "_gates_first"  # ends the name of a buffer whose rows are no longer in the caller's order
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


@warmable(MoEProblem, "x", "topk_weights", "topk_ids", "out")
class Experts(torch.nn.Module):
    """One layer's experts in any format, checked and prepared once. Calling it is like calling `fused_moe`.

    16-bit and fp8 weights are used where they lie. 4-bit ones and their scales are repacked, so the caller should free
    its own. docs/api.md has each format's layout.

    Args:
        w1, w2: As for `fused_moe`. For 4 bits, [experts, rows, columns / 2], with the even column in the low nibble.
        dtype: For 4 bits: mxfp4, nvfp4, int4, or gptq or awq for int4 in their layouts. Else that of w1.
        w1_scale, w2_scale: For 4 bits, [experts, rows, groups]. For fp8, as for `fused_moe`.
        w1_global_scale, w2_global_scale: For nvfp4: [experts], and for w1 also [experts, 2]. They multiply.
        w1_zero, w2_zero: For int4: uint8, of the scales' shape. Without them, zero is 8.
        interleaved: The rows of w1 are gate, up, gate, up, as in gpt-oss. Its scales and its bias follow them.
        weight_on_input: The router's weight multiplies an expert's input, as in Llama 4, and not its output.
        repack: False reads 4-bit weights where they lie, for a caller that must keep them. That is slower.
        activation_dtype: "fp8" lets 4-bit weights multiply on the fp8 tensor cores, at sizes where that is faster.
            The rows and the scaled weights are then rounded to fp8, which moves a result by a few percent.

    The other arguments are those of `fused_moe`.
    """

    _buffer_names: Sequence[str] = _HELD  # in the order of a call's fields
    _hidden_padding = 0

    @torch.no_grad()
    def __init__(
        self,
        w1: Tensor,
        w2: Tensor,
        *,
        dtype: str | None = None,
        w1_scale: Tensor | None = None,
        w2_scale: Tensor | None = None,
        block_shape: Sequence[int] | None = None,
        w1_global_scale: Tensor | None = None,
        w2_global_scale: Tensor | None = None,
        w1_zero: Tensor | None = None,
        w2_zero: Tensor | None = None,
        a1_scale: Tensor | None = None,
        a2_scale: Tensor | None = None,
        w1_bias: Tensor | None = None,
        w2_bias: Tensor | None = None,
        activation: str | Activation = "silu",
        swiglu_limit: float | None = None,
        interleaved: bool = False,
        weight_on_input: bool = False,
        repack: bool = True,
        activation_dtype: str | None = None,
    ) -> None:
        super().__init__()
        weight_format = _format(dtype, w1)
        w1, first = _matrix("w1", w1, (w1_scale, w1_global_scale, w1_zero), dtype, weight_format)
        w2, second = _matrix("w2", w2, (w2_scale, w2_global_scale, w2_zero), dtype, weight_format)
        no_step: Any = None
        args = MoEArguments(no_step, w1, w2, no_step, no_step, first, second, a1_scale, a2_scale)
        args = args._replace(activation=activation, swiglu_limit=swiglu_limit, w1_bias=w1_bias, w2_bias=w2_bias)
        args, fields = check_weights(args, weight_format, block_shape, INTERPRETER)  # the device is known at a call
        require_together(**named_tensors(args))
        if activation_dtype is not None:
            fields["activation_dtype"] = activation_dtype
            with as_arguments():
                MoEProblem(dtype=weight_format.name, activation_dtype=activation_dtype)
        if isinstance(weight_format, Packed):
            hidden = fields["hidden"]
            args, fields = with_padding(args, fields, bool(interleaved))
            self._hidden_padding = fields["hidden"] - hidden
        in_callers_order = named_tensors(args)
        if interleaved:
            args = _gates_first(args, fields)
        moved = {name for name, tensor in named_tensors(args).items() if tensor is not in_callers_order[name]}
        if isinstance(weight_format, Packed):
            args = weight_format.for_kernel(
                args, 2 - fields["ungated"], fields["group_size"], repack, bool(interleaved), bool(activation_dtype)
            )
            interleaved = interleaved and not repack
            moved &= {"w1_bias"}  # Repacked scales have a shape that no checkpoint's fit.
        tensors = named_tensors(args)
        self._buffer_names = [name + _GATES_FIRST * (name in moved) for name in _HELD]
        for name, buffer_name in zip(_HELD, self._buffer_names, strict=True):
            self.register_buffer(buffer_name, tensors.get(name))
        self.dtype = weight_format.name
        self.weight_on_input = bool(weight_on_input)
        self._form = json.dumps({**fields, "interleaved": bool(interleaved)})  # a custom op takes only plain values

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any, **named: Any) -> None:
        for name, buffer_name in zip(_HELD, self._buffer_names, strict=True):
            if name != buffer_name and prefix + name in state_dict:
                raise InputError(
                    f"{prefix}{name} cannot be loaded, since interleaved Experts hold it with the gate's rows first, "
                    f"as {buffer_name}. Build new Experts from the checkpoint's tensors."
                )
        super()._load_from_state_dict(state_dict, prefix, *others, **named)

    def prepared(self) -> tuple[str, dict[str, Tensor]]:
        """Returns what `mix_prepared` takes, for an engine that holds the tensors itself."""
        held = {name: self._buffers[each] for name, each in zip(_HELD, self._buffer_names, strict=True)}
        return self._form, {name: tensor for name, tensor in held.items() if tensor is not None}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in json.loads(self._form).items() if value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Experts:
        """A model's `.half()` or `.to(dtype)` must leave quantised weights and their scales as they are."""

        def keeping_type(tensor: Tensor) -> Tensor:
            return fn(tensor.view(_INTEGERS[tensor.element_size()])).view(tensor.dtype)

        return super()._apply(fn if self.dtype in HALVES.values() else keeping_type, recurse)

    def forward(
        self,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None = None,
        config: serving.GivenConfig = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """These arguments and the result are those of `fused_moe`."""
        if not self.weight_on_input:
            return self._mix(x, topk_weights, topk_ids, expert_map, config, out)
        require("x", x, ("tokens", "hidden"), HALVES)
        require("topk_weights", topk_weights, (x.shape[0], "topk"), FLOATS)
        require("topk_ids", topk_ids, topk_weights.shape, (torch.int32, torch.int64))
        require_together(x=x, topk_weights=topk_weights)
        # Each choice has an input of its own, so it is a token with one choice.
        rows, ids = (x[:, None] * topk_weights[..., None]).to(x.dtype).flatten(0, 1), topk_ids.reshape(-1, 1)
        ones = torch.ones_like(ids, dtype=torch.float32)
        if topk_ids.shape[1] == 1:
            return self._mix(rows, ones, ids, expert_map, config, out)
        if out is not None:
            require_output(out, x.shape, x.dtype, x.device)
        total = self._mix(rows, ones, ids, expert_map, config, None).unflatten(0, topk_ids.shape).sum(1)
        return total if out is None else out.copy_(total)

    def _mix(
        self,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        config: serving.GivenConfig,
        out: Tensor | None,
    ) -> Tensor:
        held: list[Any] = [self._buffers[name] for name in self._buffer_names]
        if not self._hidden_padding:
            return _run(_Call(x, topk_weights, topk_ids, expert_map, None, None, self._form, *held), config, out)[0]
        hidden = self._buffers["w1"].shape[-1] * 2 - self._hidden_padding  # type: ignore[union-attr]
        require("x", x, ("tokens", hidden), HALVES)
        if out is not None:
            require_output(out, x.shape, x.dtype, x.device)
        padded = torch.nn.functional.pad(x, (0, self._hidden_padding))
        result = _run(_Call(padded, topk_weights, topk_ids, expert_map, None, None, self._form, *held), config, None)[0]
        return result[:, :hidden].contiguous() if out is None else out.copy_(result[:, :hidden])


def mix_prepared(
    form: str,
    held: Mapping[str, Tensor],
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    out: Tensor,
    addend: Tensor | None = None,
    scale: float | None = None,
) -> None:
    """Runs the layer on tensors that `Experts.prepared` gave, wherever they lie now."""
    tensors: list[Any] = [held.get(name) for name in _HELD]
    _run(_Call(x, topk_weights, topk_ids, expert_map, addend, scale, form, *tensors), None, out)


def experts_of(problem: MoEProblem, args: MoEArguments, **options: Any) -> Experts:
    """Returns the module for a target's seeded weights."""
    named: dict[str, Any] = {name: each for name, each in named_tensors(args).items() if name in _HELD}
    return Experts(
        **named,
        dtype=problem.dtype,
        block_shape=problem.block_shape,
        activation=problem.activation_function,
        activation_dtype=problem.activation_dtype,
        **options,
    )


def _format(dtype: str | None, w1: Tensor) -> WeightFormat:
    require("w1", w1, ("experts", "rows", "columns"), (*HALVES, *FP8, *PACKED))
    if dtype is None and w1.dtype in PACKED:
        raise InputError(f"w1 is {w1.dtype}, so dtype is needed: mxfp4, nvfp4, int4, gptq or awq.")
    own = HALVES.get(w1.dtype, "fp8")
    spellings = {**{name: name for name in MoEProblem.dtypes}, **dict.fromkeys((*CONVERTERS, *INT4_NAMES), "int4")}
    if not isinstance(given := dtype or own, str) or (name := spellings.get(ALIASES.get(given, given))) is None:
        raise InputError(f"dtype {printable(dtype)} is not supported. {suggest(dtype, spellings)}")
    if not FORMATS[name].is_packed and (name != own or w1.dtype in PACKED):
        raise InputError(f"w1 is {w1.dtype}, but dtype is {dtype}. Convert it, or change dtype.")
    return FORMATS[name]


def _matrix(name: str, w: Tensor, given: Any, dtype: str | None, weight_format: WeightFormat) -> tuple[Tensor, Any]:
    """Returns the weights and their scales, as `MoEArguments` holds them."""
    scales = Scales(*given)
    if not weight_format.is_packed:
        require_absent(name, weight_format.name, global_scale=scales.overall, zero=scales.zeros)
        return w, scales.groups
    if dtype in CONVERTERS:
        w, scales = CONVERTERS[dtype](name, w, scales)
    require(name, w, ("experts", "rows", "columns / 2"), PACKED)
    w = (w if w.stride(2) == 1 else w.contiguous()).view(torch.uint8)
    is_aligned = not any(size % 16 for size in (w.data_ptr(), *w.stride()[:2]))  # a thread reads 16 bytes at once
    return w if is_aligned else w.clone(memory_format=torch.contiguous_format), scales


def _gates_first(args: MoEArguments, fields: dict[str, Any]) -> MoEArguments:
    """Reorders the small tensors that have an entry for each row of w1. The kernels step over the weights' rows."""
    if fields["ungated"]:
        raise InputError("interleaved is for gate and up rows, but this activation has no gate. Drop it.")
    block_rows, rows = (fields.get("block_shape") or (1,))[0], args.w1.shape[1]
    if block_rows > 1 and (block_rows % 2 or args.w1_scale.shape[1] != -(-rows // block_rows)):
        raise InputError("With interleaved rows, each block of w1_scale must cover an even number of them, in order.")

    def reordered(values: Any) -> Any:
        is_by_row = values is not None and values.shape[1] == rows
        return torch.cat([values[:, ::2], values[:, 1::2]], 1) if is_by_row else values

    scale = args.w1_scale
    if isinstance(scale, Scales):
        groups = reordered(scale.groups.view(torch.uint8)).view(scale.groups.dtype)
        scale = Scales(groups, scale.overall, reordered(scale.zeros))
    else:
        scale = reordered(scale)
    return args._replace(w1_scale=scale, w1_bias=reordered(args.w1_bias))


@cache
def _read(form: str) -> tuple[dict[str, Any], bool]:
    fields = {name: tuple(value) if isinstance(value, list) else value for name, value in json.loads(form).items()}
    return fields, bool(fields.pop("interleaved"))


def _check(call: _Call) -> Checked:
    fields, interleaved = _read(call.form)
    named = {name: value for name, value in call._asdict().items() if name in MoEArguments._fields}
    if FORMATS[fields["dtype"]].is_packed:
        assert call.w1_scale is not None and call.w2_scale is not None
        named["w1_scale"] = Scales(call.w1_scale, call.w1_global_scale, call.w1_zero)
        named["w2_scale"] = Scales(call.w2_scale, call.w2_global_scale, call.w2_zero)
    weights = call.w1.dtype
    if fields["dtype"] in HALVES.values():  # The module may have been converted since it was made.
        require("w1", call.w1, None, HALVES)
        fields = {**fields, "dtype": HALVES[weights]}
    require("x", call.x, ("tokens", fields["hidden"]), (weights,) if weights in HALVES else HALVES)
    device = serving.device_of("x", call.x)
    if weights in FP8:
        require_fp8("w1", call.w1, device)
    problem, args = check_step(MoEArguments(**named), fields)
    if problem.activation_dtype and (refusal := problem.refusal(device)):
        with as_arguments():
            raise InputError(refusal)
    return checked_layer(problem, args, device, interleaved=interleaved)


_run = wrap("experts", _Call, _check, like_x)
