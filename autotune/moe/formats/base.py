"""What the problem, the kernels, the reference, the inputs and the cost ask of a weight format."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from autotune.device import Device
from autotune.errors import InputError
from autotune.models.split import SplitError
from autotune.moe.arguments import MoEArguments, Quantised
from autotune.moe.shape import MoELayer, MoEShape
from autotune.problem import cdiv
from autotune.runtime.checks import DTYPES
from autotune.target import Site

Block = tuple[int, int] | None  # the rows and the columns under one scale
SPREAD_BITS = 4.5  # seeded scales and rows differ by up to 2 to this power, so that a wrong one shows
_CHUNK_ELEMENTS = 1 << 25


@dataclass(frozen=True)
class WeightFormat(ABC):
    """A format holds no sizes: its options, such as a block shape, are fields of the problem."""

    name: str  # as `--dtype` takes it
    bits: int  # of one weight
    quantises_rows: ClassVar[bool] = False  # the activations are rounded to this format too
    is_packed: ClassVar[bool] = False  # see packed.py
    has_scaled_dot: ClassVar[bool] = False  # `tl.dot_scaled` takes it

    @property
    def stored_bytes(self) -> float:
        """Of one weight as `seeded` makes it."""
        return cdiv(self.bits, 8)

    def moved_bits(self, problem: MoEShape) -> float:
        """Returns the bits of one weight, with its share of the scales where that counts."""
        return self.bits

    @property
    def per_byte(self) -> int:
        """How many weights are packed into one element."""
        return cdiv(8, self.bits)

    @property
    def is_multiplied_as_stored(self) -> bool:
        """Tells whether the tensor cores take it. If not, a kernel widens it to x's type first."""
        return self.quantises_rows or self.bits == 16

    @property
    def engine_name(self) -> str | None:
        """As the engines' file names have it."""
        return self.name

    @property
    def tolerance(self) -> float:
        """A right kernel's relative error: three roundings to x's type, and with fp8 the tensor cores' short sums."""
        return 0.01

    def settle(self, problem: MoEShape) -> dict[str, Any]:
        """Checks the problem's options, and returns those that it fills in."""
        if problem.block_shape or problem.scales or problem.static_scales:
            raise InputError(f"--dtype {self.name} has no scales. Use --dtype fp8, or drop the scale flags.")
        if problem.group_size or problem.zero_points:
            raise InputError(f"--dtype {self.name} has no groups. Drop --group-size and --zero-points.")
        return {}

    def on_shard(self, layer: MoELayer) -> MoELayer:
        """Takes a layer whose experts were cut to its width, and returns it with the options that the cut changes."""
        return layer

    def refusal(self, device: Device) -> str | None:
        return None

    def input_dtype(self, problem: MoEShape) -> torch.dtype:
        return DTYPES[problem.input_dtype or "bf16"]

    def blocks(self, problem: MoEShape) -> tuple[Block, Block]:
        """Returns the blocks of w1 and of w2, or None if scales are not in blocks."""
        return problem.block_shape, problem.down_block_shape

    def takes(self, w1: Tensor, x: Tensor) -> bool:
        """Tells whether a call of `fused_moe` with these tensors is in this format."""
        return False

    def check_call(
        self, args: MoEArguments, block_shape: Sequence[int] | None, parts: int, device: Device
    ) -> tuple[MoEArguments, dict[str, Any]]:
        """Checks a call's scales. Returns its arguments as the kernels take them, and the problem's options."""
        if any(each is not None for each in (args.w1_scale, args.w2_scale, args.a1_scale, args.a2_scale, block_shape)):
            raise InputError(
                f"w1_scale, w2_scale, a1_scale, a2_scale and block_shape are for fp8, but w1 is {args.w1.dtype}."
            )
        return args, {}

    def quantised_rows(self, problem: MoEShape, w: Tensor, group: int) -> Quantised:
        """Tells a kernel how to round its input rows, in groups of this many."""
        return Quantised()

    @abstractmethod
    def seeded(
        self, problem: MoEShape, shape: tuple[int, int, int], block: Block, site: Site, label: str
    ) -> tuple[Tensor, Any]:
        """Weights that keep a row's size, and their scales as [experts, row blocks, column blocks]."""

    def dequantise(self, w: Tensor, scale: Any, experts: Tensor, block: Block) -> Tensor:
        """These experts' weights in float32."""
        if scale is None:
            return w[experts].float()
        _, rows, columns = w.shape
        values = w.view(torch.uint8)[experts].view(w.dtype).float()
        block_rows, block_columns = block or (rows // scale.shape[1], columns)
        row = torch.arange(rows, device=w.device)
        if scale.shape[1] == cdiv(rows, block_rows):
            scale_row = row // block_rows
        else:  # gate and up were quantised apart
            scale_row = row % (rows // 2) // block_rows + row // (rows // 2) * (scale.shape[1] // 2)
        scale = scale[experts][:, scale_row].float()
        if columns % block_columns:
            return values.mul_(scale.repeat_interleave(block_columns, 2)[..., :columns])
        return values.unflatten(2, (-1, block_columns)).mul_(scale[..., None]).flatten(2)

    def for_engine(self, problem: MoEShape, w: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Seeded weights and scales as the engines hold them."""
        return w, scale


def normal_weights(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    deviation: float,
    most: float,
    site: Site,
    generator: torch.Generator | None,
) -> Tensor:
    """Cut off at `most` deviations, and made in chunks, since all of them in float32 might not fit."""
    w = torch.empty(shape, dtype=dtype, device=site.tensors)
    if site.has_values:
        for chunk in w.view(-1).split(_CHUNK_ELEMENTS):
            values = torch.randn(chunk.shape, device=site.tensors, generator=generator)
            chunk.copy_(values.clamp_(-most, most).mul_(deviation))
    return w


def staggered_scales(
    shape: tuple[int, int, int], block: tuple[int, int], deviation: float, site: Site, generator: torch.Generator | None
) -> Tensor:
    """Neighbours along any axis differ by over a half, so that no near miss of an index is lucky."""
    grid = shape[0], cdiv(shape[1], block[0]), cdiv(shape[2], block[1])
    if not site.has_values:
        return torch.empty(grid, device=site.tensors)
    expert, row, column = torch.meshgrid(*(torch.arange(size, device=site.tensors) for size in grid), indexing="ij")
    jitter = 0.2 * torch.rand(grid, device=site.tensors, generator=generator)
    factors = 2.5 * torch.exp2(-SPREAD_BITS * ((0.382 * (expert + row) + 0.45 * column + jitter) % 1))
    return factors / (deviation * shape[2] ** 0.5)


def finer(what: str, block: int, *sizes: int) -> int:
    """A shard that ends within a scale's block gets finer blocks, as the engines give it."""
    if (common := math.gcd(block, *sizes)) < 32:
        raise SplitError(f"an expert's shard, {sizes[0]} wide, would cut the {what} of {block} into parts under 32")
    return common


def with_finer_groups(layer: MoELayer, group: int) -> MoELayer:
    if layer.intermediate % group == 0:
        return layer
    return replace(layer, group_size=finer("scale groups", group, layer.intermediate, layer.hidden))
