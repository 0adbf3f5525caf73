"""What the 4-bit formats share: two weights in a byte, the even column in the low nibble.

Scales are rearranged once, by `for_kernel`. The kernels read weights where they lie, or faster once repacked.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from autotune.device import Device
from autotune.errors import InputError
from autotune.moe.arguments import MoEArguments, Scales
from autotune.moe.formats.base import Block, WeightFormat, staggered_scales
from autotune.moe.packing import STEP, word_span
from autotune.moe.shape import MoELayer, MoEShape
from autotune.problem import cdiv
from autotune.target import Site

WIDTH_UNIT = 32  # In the kernels, both of an expert's sizes are multiples of this.
PACKED = torch.uint8, torch.int8, torch.int32  # as checkpoints hold the same bytes
_BAND = 8  # rows
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_DEVIATION = 2.93  # of all codes alike


def e2m1_values(codes: Tensor) -> Tensor:
    return torch.tensor([*E2M1, *(-value for value in E2M1)], device=codes.device)[codes.int()]


def _repacked(w: Tensor, interleaved: bool = False) -> Tensor:
    """Lays the weights out as `kernels.unpack.step_offset` reads them, with gate's rows first.

    The last two dimensions only give sizes.
    In a checkpoint's layout a step takes 64 bytes from each of many rows, for which the GPU's memory is slower.
    """
    experts, rows, width = w.shape
    parts, whole = 1 + interleaved, width - width % (STEP // 2)
    bands = w.unflatten(1, (-1, _BAND, parts)).permute(0, 3, 1, 2, 4)  # expert, part, band, row, byte
    result = w.new_empty((*bands.shape[:3], _BAND * width))
    steps = bands[..., :whole].unflatten(4, (whole // (STEP // 2), STEP // 2)).transpose(3, 4)
    result[..., : _BAND * whole].view(steps.shape).copy_(steps)
    result[..., _BAND * whole :].view(bands[..., whole:].shape).copy_(bands[..., whole:])
    return result.view(experts, rows // _BAND, _BAND, width)


def _in_blocks(values: Tensor, group: int) -> Tensor:
    """Lays the values out as `kernels.unpack.load_words` reads them."""
    per_word = 4 // values.element_size()
    values = values.repeat_interleave(group * per_word // word_span(32 // per_word, group), 2)
    whole = torch.nn.functional.pad(values, (0, -values.shape[2] % per_word))
    return whole.unflatten(2, (-1, per_word)).unflatten(1, (-1, 16)).transpose(2, 3).contiguous()


class Packed(WeightFormat):
    is_packed: ClassVar[bool] = True
    group: ClassVar[int | None] = None  # columns under one scale, where the format fixes that
    largest_for_fp8: ClassVar[float | None] = None  # of the groups' scales; None if `_rebased` sees to that

    @property
    def stored_bytes(self) -> float:
        return 0.5

    def group_of(self, problem: MoEShape) -> int:
        group = self.group or problem.group_size
        assert group is not None
        return group

    def moved_bits(self, problem: MoEShape) -> float:
        """Counts the bits as the checkpoint has them."""
        return 4 + ((8 if self.group else 16) + 4 * problem.zero_points) / self.group_of(problem)

    def settle(self, problem: MoEShape) -> dict[str, Any]:
        if problem.block_shape or problem.scales or problem.static_scales:
            raise InputError(f"--dtype {self.name} has its scales in groups. Drop the flags for fp8's scales.")
        if problem.hidden % WIDTH_UNIT or problem.intermediate % WIDTH_UNIT:
            raise InputError(
                f"--dtype {self.name} needs a --hidden and an --intermediate that are multiples of {WIDTH_UNIT}, not "
                f"{problem.hidden} and {problem.intermediate}. Pad the weights with zeros."
            )
        if self.group and (problem.group_size not in (None, self.group) or problem.zero_points):
            raise InputError(
                f"--dtype {self.name} has groups of {self.group}, and no zero points. Drop --group-size and "
                "--zero-points."
            )
        return {"group_size": None}

    def on_shard(self, layer: MoELayer) -> MoELayer:
        """A shard is padded with zeros, as `Experts` and gpt-oss's loaders pad it."""
        return replace(layer, intermediate=cdiv(layer.intermediate, WIDTH_UNIT) * WIDTH_UNIT)

    def blocks(self, problem: MoEShape) -> tuple[Block, Block]:
        return (1, self.group_of(problem)), (1, self.group_of(problem))

    def check_call(
        self, args: MoEArguments, block_shape: Sequence[int] | None, parts: int, device: Device
    ) -> tuple[MoEArguments, dict[str, Any]]:
        """Checks uint8 weights, with their `Scales` as a checkpoint has them."""
        for name, given in (("a1_scale", args.a1_scale), ("a2_scale", args.a2_scale), ("block_shape", block_shape)):
            if given is not None:
                raise InputError(f"{name} is for fp8 weights, but {self.name} has its scales in groups. Drop it.")
        (experts, rows, _), hidden = args.w1.shape, args.w2.shape[1]
        unit = self.group or WIDTH_UNIT
        if hidden % unit or rows % (parts * unit):
            raise InputError(
                f"w1 has {rows} rows of {hidden} weights. An expert's two sizes must be multiples of {unit}: "
                "pad them with zeros."
            )
        first = self.checked("w1", args.w1_scale, (experts, rows, hidden), parts)
        second = self.checked("w2", args.w2_scale, (experts, hidden, rows // parts), 1)
        group, second_group = hidden // first.groups.shape[2], rows // parts // second.groups.shape[2]
        if group != second_group:
            raise InputError(f"w2_scale has groups of {second_group}, but w1_scale of {group}. They must be alike.")
        if (first.zeros is None) != (second.zeros is None):
            raise InputError("Give both w1_zero and w2_zero, or neither.")
        options = {"group_size": group, "zero_points": first.zeros is not None}
        return args._replace(w1_scale=first, w2_scale=second), options

    @abstractmethod
    def checked(self, name: str, scales: Scales, shape: tuple[int, int, int], parts: int) -> Scales:
        """Returns a caller's scales for the matrix `name` of this shape, with an overall scale for each part if any."""

    @abstractmethod
    def _rebased(self, scales: Scales, parts: int) -> Scales:
        """Returns the same weights, from scales that suit `kernels.unpack.multiplier`."""

    def _filling_fp8(self, scales: Scales, parts: int) -> Scales:
        """Returns the same weights, from scales whose largest suits `kernels.unpack.STRETCH`, and an overall scale."""
        assert self.largest_for_fp8 is not None
        by_part = scales.groups.unflatten(1, (parts, -1)).float()
        peak = by_part.abs().amax((2, 3)).nan_to_num(0, 0).clamp(min=1e-30)
        unit = (peak / self.largest_for_fp8).log2().ceil().exp2()  # A power of two changes no weight.
        groups = by_part.div_(unit[..., None, None]).flatten(1, 2).to(scales.groups.dtype)
        return Scales(groups, unit if scales.overall is None else unit * scales.overall, scales.zeros)

    def for_kernel(
        self,
        args: MoEArguments,
        parts: int,
        group: int,
        repack: bool = True,
        interleaved: bool = False,
        for_fp8: bool = False,
    ) -> MoEArguments:
        """Repacks, given scales that have gate's rows before up's. Once repacked, w1 has them so too."""
        if repack:
            args = args._replace(w1=_repacked(args.w1, interleaved), w2=_repacked(args.w2))
        first = self._arranged(args.w1_scale, parts, group, for_fp8)
        return args._replace(w1_scale=first, w2_scale=self._arranged(args.w2_scale, 1, group, for_fp8))

    def _arranged(self, scales: Scales, parts: int, group: int, for_fp8: bool) -> Scales:
        if for_fp8 and self.largest_for_fp8:
            scales = self._filling_fp8(scales, parts)
        groups, overall, zeros = self._rebased(scales, parts)
        overall = None if overall is None else overall.contiguous()
        return Scales(_in_blocks(groups, group), overall, None if zeros is None else _in_blocks(zeros, group))

    @abstractmethod
    def _seeded_scales(self, problem: MoEShape, wanted: Tensor, parts: int, site: Site, generator: Any) -> Scales:
        """Scales that give the groups about these deviations."""

    def seeded(
        self, problem: MoEShape, shape: tuple[int, int, int], block: Block, site: Site, label: str
    ) -> tuple[Tensor, Scales]:
        assert block is not None
        generator, (experts, rows, columns) = site.generator(label), shape
        w = torch.empty((experts, rows, columns // 2), dtype=torch.uint8, device=site.tensors)
        parts, wanted = problem.parts if label == "w1" else 1, staggered_scales(shape, block, 1.0, site, generator)
        return w.random_(generator=generator), self._seeded_scales(problem, wanted, parts, site, generator)

    @abstractmethod
    def _values(self, codes: Tensor, groups: Tensor, zeros: Tensor | None) -> Tensor:
        """Returns the weights in float32, from codes [..., groups, columns of one] and the groups' scales [..., groups,
        1].
        """

    def dequantise(self, w: Tensor, scale: Scales, experts: Tensor, block: Block, through_fp8: bool = False) -> Tensor:
        """Works from the checkpoint's own layout, with nothing of the kernels."""
        chosen, groups = w[experts], scale.groups.view(torch.uint8)[experts].view(scale.groups.dtype)
        codes = torch.stack([chosen & 15, chosen >> 4], -1).view(*groups.shape, -1)
        values = self._values(
            codes, groups[..., None], None if scale.zeros is None else scale.zeros[experts, ..., None]
        )
        if through_fp8:  # by way of fp16, and under a power of two that leaves room for the largest
            unit = values.abs().amax((1, 2, 3), keepdim=True).clamp_(min=1e-30).log2_().ceil_().sub_(8).exp2_()
            values = values.div_(unit).half().to(torch.float8_e4m3fn).float().mul_(unit)
        if scale.overall is not None:
            values.view(len(experts), scale.overall.shape[1], -1).mul_(scale.overall[experts, :, None])
        return values.flatten(2)


def with_padding(args: MoEArguments, fields: dict[str, Any], interleaved: bool) -> tuple[MoEArguments, dict[str, Any]]:
    """Pads checked weights with zeros, where a format's groups allow sizes that the kernels do not."""
    more_hidden, more_inner = (-fields[size] % WIDTH_UNIT for size in ("hidden", "intermediate"))
    if not (more_hidden or more_inner):
        return args, fields
    parts, group = 2 - fields["ungated"], fields["group_size"]

    def padded(values: Tensor, runs: int, more_rows: int, more_columns: int) -> Tensor:
        """The rows come in `runs`, and each is padded at its end."""
        by_run = values.view(torch.uint8) if values.element_size() == 1 else values
        by_run = torch.nn.functional.pad(by_run.unflatten(1, (runs, -1)), (0, more_columns, 0, more_rows))
        return by_run.flatten(1, 2).view(values.dtype)

    runs = 1 if interleaved else parts
    changes: dict[str, Any] = {}
    for name, rows, more_columns in (
        ("w1", (runs, more_inner * parts // runs), more_hidden),
        ("w2", (1, more_hidden), more_inner),
    ):
        scales, bias = getattr(args, f"{name}_scale"), getattr(args, f"{name}_bias")
        changes[name] = padded(getattr(args, name), *rows, more_columns // 2)
        changes[f"{name}_scale"] = scales._replace(groups=padded(scales.groups, *rows, more_columns // group))
        changes[f"{name}_bias"] = None if bias is None else padded(bias[..., None], *rows, 0)[..., 0]
    sizes = {"hidden": fields["hidden"] + more_hidden, "intermediate": fields["intermediate"] + more_inner}
    return args._replace(**changes), fields | sizes


def require_absent(name: str, dtype: str, **given: Tensor | None) -> None:
    for suffix, tensor in given.items():
        if tensor is not None:
            raise InputError(f"{name}_{suffix} was given, but {dtype} has none. Drop it, or change dtype.")
