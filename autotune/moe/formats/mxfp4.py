"""e2m1 weights, with a power of two for each 32 of a row."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from autotune.moe.arguments import Scales
from autotune.moe.formats.packed import E2M1_DEVIATION, Packed, e2m1_values, require_absent
from autotune.moe.shape import MoEShape
from autotune.runtime.checks import require
from autotune.target import Site

_BIAS, _NAN = 127, 255


def _power(exponents: Tensor) -> Tensor:
    return torch.exp2(exponents.float() - _BIAS).masked_fill_(exponents == _NAN, torch.nan)


class MXFP4(Packed):
    group: ClassVar[int] = 32
    has_scaled_dot: ClassVar[bool] = True

    def checked(self, name: str, scales: Scales, shape: tuple[int, int, int], parts: int) -> Scales:
        require_absent(name, self.name, global_scale=scales.overall, zero=scales.zeros)
        grid = *shape[:2], shape[2] // self.group
        require(f"{name}_scale", scales.groups, grid, (torch.uint8, torch.float8_e8m0fnu))
        return Scales(scales.groups.view(torch.uint8))

    def _rebased(self, scales: Scales, parts: int) -> Scales:
        """An expert's largest scale becomes 2, and the overall scale makes up for it. One NaN spoils the expert."""
        by_part = scales.groups.unflatten(1, (parts, -1))
        largest = by_part.amax((2, 3))
        lowered = by_part.short().sub_(largest[..., None, None]).add_(_BIAS + 1).clamp_(min=0)
        return Scales(lowered.byte().flatten(1, 2), _power(largest) / 2)

    def _seeded_scales(self, problem: MoEShape, wanted: Tensor, parts: int, site: Site, generator: Any) -> Scales:
        return Scales(wanted.div_(E2M1_DEVIATION).log2_().round_().add_(_BIAS).byte())

    def _values(self, codes: Tensor, groups: Tensor, zeros: Tensor | None) -> Tensor:
        return e2m1_values(codes).mul_(_power(groups))
