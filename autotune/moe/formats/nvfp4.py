"""e2m1 weights, with an e4m3 scale for each 16 of a row, and a global one for each of an expert's matrices."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from autotune.errors import InputError
from autotune.moe.arguments import Scales
from autotune.moe.formats.packed import E2M1_DEVIATION, Packed, e2m1_values, require_absent
from autotune.moe.shape import MoEShape
from autotune.runtime.checks import FLOATS, require
from autotune.target import Site

_NAN, _SIGN = 0x7F, 0x80


class NVFP4(Packed):
    group: ClassVar[int] = 16
    largest_for_fp8: ClassVar[float] = 448.0

    def checked(self, name: str, scales: Scales, shape: tuple[int, int, int], parts: int) -> Scales:
        require_absent(name, self.name, zero=scales.zeros)
        require(f"{name}_scale", scales.groups, (*shape[:2], shape[2] // self.group), (torch.float8_e4m3fn,))
        if not scales.groups.is_meta and bool(scales.groups.view(torch.uint8).max() > _SIGN):
            raise InputError(f"{name}_scale has negative values, which nvfp4 does not allow. Check how it was loaded.")
        if (overall := scales.overall) is None:
            raise InputError(f"{name} is nvfp4, so {name}_global_scale is needed.")
        require(f"{name}_global_scale", overall, None, FLOATS)
        if overall.shape not in ((shape[0], 1), (shape[0], parts)):
            require(f"{name}_global_scale", overall, (shape[0],), FLOATS)
        return Scales(scales.groups, overall.float().reshape(shape[0], -1).expand(-1, parts))

    def _rebased(self, scales: Scales, parts: int) -> Scales:
        """The kernels read a scale as 2^-7 of itself, and its NaN as a number. So one NaN spoils the expert."""
        assert scales.overall is not None
        bits = scales.groups.view(torch.uint8) & _NAN
        has_nan = bits.unflatten(1, (parts, -1)).amax((2, 3)) == _NAN
        return Scales(bits.clamp_(max=_NAN - 1), (scales.overall * 2**7).masked_fill_(has_nan, torch.nan))

    def _seeded_scales(self, problem: MoEShape, wanted: Tensor, parts: int, site: Site, generator: Any) -> Scales:
        """Global scales differ by over a half between neighbouring experts, and between gate and up."""
        expert, part = (torch.arange(size, device=site.tensors) for size in (len(wanted), parts))
        usual = (wanted.shape[2] * self.group) ** -0.5 / E2M1_DEVIATION / 32
        overall = usual * torch.exp2((expert[:, None] + part) % 3 * 0.9)
        groups = wanted.unflatten(1, (parts, -1)).div_(overall[..., None, None] * E2M1_DEVIATION).flatten(1, 2)
        return Scales(groups.to(torch.float8_e4m3fn), overall)

    def _values(self, codes: Tensor, groups: Tensor, zeros: Tensor | None) -> Tensor:
        return e2m1_values(codes).mul_(groups.float())
