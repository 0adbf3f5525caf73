"""int8 and int4 weights with 16-bit activations, and a scale for each group of columns. Only the engines run them."""

from typing import Any

import torch
from torch import Tensor

from autotune.errors import InputError
from autotune.moe.formats.base import Block, WeightFormat, normal_weights, staggered_scales, with_finer_groups
from autotune.moe.shape import MoELayer, MoEShape
from autotune.target import Site


class Integer(WeightFormat):
    def settle(self, problem: MoEShape) -> dict[str, Any]:
        if problem.block_shape or problem.scales or problem.static_scales:
            raise InputError(
                f"--dtype {self.name} has its scales in groups. Use --group-size, and drop the scale flags."
            )
        group = problem.group_size or (128 if self.bits == 4 else None)
        if group and (problem.hidden % group or problem.intermediate % group):
            raise InputError(
                f"--group-size {group} must divide --hidden {problem.hidden} and --intermediate "
                f"{problem.intermediate}. Use a smaller group."
            )
        return {"group_size": group}

    def on_shard(self, layer: MoELayer) -> MoELayer:
        return with_finer_groups(layer, layer.group_size) if layer.group_size else layer

    def blocks(self, problem: MoEShape) -> tuple[Block, Block]:
        block = (1, group) if (group := problem.group_size) else None
        return block, block

    def seeded(
        self, problem: MoEShape, shape: tuple[int, int, int], block: Block, site: Site, label: str
    ) -> tuple[Tensor, Tensor]:
        generator, deviation = site.generator(label), 2.5 if self.bits == 4 else 40.0
        w = normal_weights(shape, torch.int8, deviation, 3.0, site, generator)
        scale = staggered_scales(shape, block or (1, shape[2]), deviation, site, generator)
        return w, scale.to(self.input_dtype(problem)) if block else scale

    def for_engine(self, problem: MoEShape, w: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """In groups they are offset to be unsigned, and int4 is two a byte."""
        assert scale is not None
        if not problem.group_size:
            return w, scale[..., 0].contiguous()
        if self.bits == 8:
            return w.view(torch.uint8) ^ 128, scale
        return (w[..., ::2] + 8).view(torch.uint8) | (w[..., 1::2] + 8).view(torch.uint8) << 4, scale
