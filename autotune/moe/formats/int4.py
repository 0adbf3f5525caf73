"""4-bit integers, with a 16-bit scale and perhaps a zero point for each group of a row."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from autotune.errors import InputError
from autotune.moe.arguments import Scales
from autotune.moe.formats.base import with_finer_groups
from autotune.moe.formats.packed import WIDTH_UNIT, Packed, require_absent
from autotune.moe.shape import MoELayer, MoEShape
from autotune.runtime.checks import HALVES, require
from autotune.target import Site

USUAL_ZERO, LARGEST_ZERO = 8, 16  # GPTQ stores one less
_USUAL_GROUP = 128
_DEVIATION = 4.64  # of all codes alike


class Int4(Packed):
    largest_for_fp8: ClassVar[float] = 1.0

    def settle(self, problem: MoEShape) -> dict[str, Any]:
        super().settle(problem)
        group = problem.group_size or _USUAL_GROUP
        if group % WIDTH_UNIT or problem.hidden % group or problem.intermediate % group:
            raise InputError(
                f"--group-size {group} must be a multiple of {WIDTH_UNIT} that divides --hidden {problem.hidden} and "
                f"--intermediate {problem.intermediate}. Use a smaller group."
            )
        return {"group_size": group}

    def on_shard(self, layer: MoELayer) -> MoELayer:
        return with_finer_groups(layer, layer.group_size or _USUAL_GROUP)

    def checked(self, name: str, scales: Scales, shape: tuple[int, int, int], parts: int) -> Scales:
        require_absent(name, self.name, global_scale=scales.overall)
        require(f"{name}_scale", scales.groups, (*shape[:2], "columns / group"), HALVES)
        count = scales.groups.shape[2]
        if not count or shape[2] % (count * WIDTH_UNIT):
            raise InputError(
                f"{name}_scale has {count} groups for {shape[2]} columns. A group must be a whole multiple of "
                f"{WIDTH_UNIT} columns."
            )
        if (zeros := scales.zeros) is not None:
            require(f"{name}_zero", zeros, scales.groups.shape, (torch.uint8,))
            if not zeros.is_meta and int(zeros.max()) > LARGEST_ZERO:
                raise InputError(f"{name}_zero has values above {LARGEST_ZERO}. Give one zero point in each byte.")
        return scales

    def _rebased(self, scales: Scales, parts: int) -> Scales:
        return scales

    def _seeded_scales(self, problem: MoEShape, wanted: Tensor, parts: int, site: Site, generator: Any) -> Scales:
        zeros = torch.empty_like(wanted, dtype=torch.uint8).random_(3, 13, generator=generator)
        return Scales(
            wanted.div_(_DEVIATION).to(self.input_dtype(problem)), None, zeros if problem.zero_points else None
        )

    def _values(self, codes: Tensor, groups: Tensor, zeros: Tensor | None) -> Tensor:
        return codes.float().sub_(USUAL_ZERO if zeros is None else zeros).mul_(groups)
