"""e4m3 weights with a scale for each block, channel or tensor. The activations are rounded to fp8 too."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from autotune.device import Device
from autotune.errors import InputError, printable
from autotune.moe.arguments import MoEArguments, Quantised
from autotune.moe.formats.base import Block, WeightFormat, finer, normal_weights, staggered_scales
from autotune.moe.shape import MoELayer, MoEShape
from autotune.problem import cdiv
from autotune.runtime.checks import FLOATS, FP8, require, require_fp8
from autotune.target import Site

_USUAL_BLOCK = (128, 128)
_DEVIATION = 32.0


class Fp8(WeightFormat):
    quantises_rows: ClassVar[bool] = True

    @property
    def engine_name(self) -> str:
        return "fp8_w8a8"

    def settle(self, problem: MoEShape) -> dict[str, Any]:
        if problem.group_size or problem.zero_points:
            raise InputError("--dtype fp8 has no groups. Drop --group-size and --zero-points, or use --block-shape.")
        if problem.scales is not None:
            if problem.block_shape is not None:
                raise InputError(f"--scales {problem.scales} has no blocks. Drop it, or drop --block-shape.")
            return {}
        if (block := _block(problem.block_shape or _USUAL_BLOCK)) is None:
            raise InputError(
                f"--block-shape {printable(problem.block_shape)} cannot run: it needs two sizes, the second a multiple "
                "of 32. Use, for example, --block-shape 128x128."
            )
        return {"block_shape": block}

    def on_shard(self, layer: MoELayer) -> MoELayer:
        block = layer.block_shape or _USUAL_BLOCK
        if layer.scales or len(block) != 2 or layer.intermediate % math.lcm(*block) == 0:
            return layer
        side = finer("scale blocks", math.gcd(*block), layer.intermediate, layer.hidden)
        return replace(layer, block_shape=(side, side))

    def refusal(self, device: Device) -> str | None:
        if device.arch.fp8_dtype is not None:
            return None
        return f"--dtype fp8 needs fp8 tensor cores, which {device.name} ({device.arch.name}) lacks. Use --dtype bf16."

    def takes(self, w1: Tensor, x: Tensor) -> bool:
        return w1.dtype in FP8

    def check_call(
        self, args: MoEArguments, block_shape: Sequence[int] | None, parts: int, device: Device
    ) -> tuple[MoEArguments, dict[str, Any]]:
        require_fp8("w1", args.w1, device)
        if (block := _block(block_shape)) is None and block_shape is not None:
            raise InputError(
                f"block_shape is {printable(block_shape)}. It must be two sizes, the second a multiple of 32."
            )
        w1_scale = _scale_grid("w1", args.w1, args.w1_scale, block, parts)
        w2_scale = _scale_grid("w2", args.w2, args.w2_scale, block, 1)
        _require_static_scales(args.a1_scale, args.a2_scale)
        scales = None if block else "channel" if w1_scale.shape[1] > parts or w2_scale.shape[1] > 1 else "tensor"
        options = {"block_shape": block, "scales": scales, "static_scales": args.a1_scale is not None}
        return args._replace(w1_scale=w1_scale, w2_scale=w2_scale), options

    def quantised_rows(self, problem: MoEShape, w: Tensor, group: int) -> Quantised:
        return Quantised(group, problem.static_scales, torch.finfo(w.dtype).max)

    def seeded(
        self, problem: MoEShape, shape: tuple[int, int, int], block: Block, site: Site, label: str
    ) -> tuple[Tensor, Tensor]:
        generator, dtype = site.generator(label), getattr(torch, site.device.arch.fp8_dtype or "float8_e4m3fn")
        w = normal_weights(shape, dtype, _DEVIATION, 6.0, site, generator)
        block = block or (1 if problem.scales == "channel" else shape[1], shape[2])
        return w, staggered_scales(shape, block, _DEVIATION, site, generator)

    def for_engine(self, problem: MoEShape, w: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return w, scale.flatten() if scale is not None and problem.scales == "tensor" else scale


def _block(given: object) -> Block:
    """None unless the kernels can take it."""
    match given:
        case [int(rows), int(columns)] if (
            min(rows, columns) > 0 and max(rows, columns) <= 1 << 20 and columns % 32 == 0
        ):
            return rows, columns
    return None


def _scale_grid(name: str, w: Tensor, scale: Tensor | None, block: tuple[int, int] | None, parts: int) -> Tensor:
    """Returns a view of any kind of weight scale as [experts, row blocks, column blocks]."""
    if scale is None:
        raise InputError(f"{name} is fp8, so {name}_scale is needed.")
    require(f"{name}_scale", scale, None, FLOATS)
    experts, rows, columns = w.shape
    if block is not None:
        if scale.shape != (experts, parts * cdiv(rows // parts, block[0]), cdiv(columns, block[1])):
            require(f"{name}_scale", scale, (experts, cdiv(rows, block[0]), cdiv(columns, block[1])), FLOATS)
        return scale
    if scale.numel() == 1:
        return scale.reshape(1, 1, 1).expand(experts, 1, 1)
    shape = (*scale.shape, 1, 1)[: max(3, scale.ndim)]
    if shape not in ((experts, 1, 1), (experts, parts, 1), (experts, rows, 1)):
        raise InputError(
            f"{name}_scale has shape {list(scale.shape)}. It must be [{experts}] or [{experts}, {rows}]; "
            "for block scales, give block_shape too."
        )
    return scale.view(shape)


def _require_static_scales(a1_scale: Tensor | None, a2_scale: Tensor | None) -> None:
    if (a1_scale is None) != (a2_scale is None):
        raise InputError("Give both a1_scale and a2_scale, or neither.")
    for name, scale in (("a1_scale", a1_scale), ("a2_scale", a2_scale)):
        if scale is not None:
            require(name, scale, None, FLOATS)
            if scale.numel() != 1:
                raise InputError(f"{name} has {scale.numel()} elements. Give one, such as {name}.max().")
