"""vLLM's or SGLang's own Triton MoE kernel as a target."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from autotune.device import Architecture, Device
from autotune.engines.config import to_entries
from autotune.engines.problem import INTEGER_DTYPES, EngineProblem
from autotune.engines.shelf import EngineShelf
from autotune.kernels.moe.layout import MoEArguments
from autotune.problem import Config, ceil_power_of_two
from autotune.store.places import shipped
from autotune.targets.base import Case, Cost, Expected, Site
from autotune.targets.moe import MoETarget
from autotune.targets.moe_reference import Numerics, reference, through_fp8


class EngineInputs(NamedTuple):
    plain: MoEArguments  # for the reference
    packed: MoEArguments
    layer: Any


def _pack(problem: EngineProblem, w: Tensor, scale: Tensor, half: torch.dtype) -> tuple[Tensor, Tensor]:
    """Integer weights as the engines hold them: in groups they are offset to be unsigned, and int4 is two a byte."""
    if not problem.group_size:
        return w, scale[..., 0].contiguous()
    if problem.dtype == "int8_w8a16":
        return w.view(torch.uint8) ^ 128, scale.to(half)
    return (w[..., ::2] + 8).view(torch.uint8) | (w[..., 1::2] + 8).view(torch.uint8) << 4, scale.to(half)


def _bytes_in_flight(weight_bytes: float, arch: Architecture, config: Config) -> float:
    """Roughly, the weights that one multiprocessor has on their way from memory, over all the blocks that fit it."""
    (entry,) = to_entries(config)
    rows, columns, depth = (entry.get(f"BLOCK_SIZE_{axis}", 32) for axis in "MNK")
    stages, threads = entry.get("num_stages", 2), 32 * entry.get("num_warps", 4)
    ahead = max(1, stages - 1)
    shared = (rows + columns) * depth * weight_bytes * (stages if arch.has_warpgroup_mma and rows >= 64 else ahead)
    registers = min(255, rows * columns * (2 if weight_bytes == 1 else 1) / threads + 48)
    blocks = min((arch.shared_bytes + 1024) // (shared + 1024), 65536 // (registers * threads), 2048 // threads)
    return max(1, blocks) * ahead * columns * depth * weight_bytes


@dataclass(frozen=True)
class EngineTarget(MoETarget):
    problem: EngineProblem
    is_foreign: ClassVar[bool] = True
    is_repeatable: ClassVar[bool] = False

    @property
    def hard_kinds(self) -> Sequence[str]:
        return ("crowded",)

    @property
    def space_file(self) -> Path:
        return shipped("search_spaces") / f"moe-{self.problem.engine}.toml"

    @property
    def kernel_name(self) -> str:
        coarse = self.problem.block_shape and self.problem.adapter().has_power_of_two_scales()
        return f"{self.problem.engine} {self.problem.version()}" + (", E8M0 scales" if coarse else "")

    def shelf(self, device: Device, out: Path | None) -> EngineShelf:
        return EngineShelf(self.problem, device, out)

    def prepare(self) -> None:
        self.problem.adapter()

    def usual_trials(self, buckets: int) -> int:
        return (20 + 4 * buckets) * (1 if self.problem.engine == "vllm" else 2)

    def unready(self, device: Device) -> str | None:
        self.problem.version()
        if device.is_interpreter:
            return f"{self.problem.title}'s kernel needs a GPU, and none is in use. Add --dry-run to see the plan."
        return None

    def cautions(self, device: Device) -> Sequence[str]:
        p, arch = self.problem, device.arch.name
        if p.engine == "vllm":
            is_hopper_block = arch == "sm_90" and p.block_shape is not None and not p.global_experts
            picks = is_hopper_block or p.block_shape not in (None, (128, 128))
            rivals = "Marlin" if p.dtype in INTEGER_DTYPES else "FlashInfer, DeepGEMM or CUTLASS"
            flag = "--moe-backend triton"
        else:
            picks = not p.group_size and not (arch in ("sm_100", "sm_103") and p.dtype == "fp8")
            rivals, flag = "Marlin" if p.group_size else "FlashInfer", "--moe-runner-backend triton"
        if picks or device.arch.is_amd or device.is_interpreter:
            return ()
        return (
            f"for this layer on {device.name}, {p.title} first tries {rivals}, which read no such file. It counts only "
            f"if your log shows the Triton back end or its warning. {flag} forces that, but may be slower.",
        )

    def memory_bytes(self, size: int) -> int:
        p = self.problem
        packed = p.experts * p.expert_elements * 2 if p.group_size else 0
        return super().memory_bytes(size) + packed + 2 * size * p.topk * max(p.hidden, 2 * p.intermediate)

    def feasible(self, config: Config, bucket: int, device: Device) -> bool:
        p, entries = self.problem, to_entries(config)
        if p.least_shared_bytes(config) > device.arch.shared_bytes:
            return False
        for entry in entries:
            block_m, block_n, block_k = (entry.get(f"BLOCK_SIZE_{axis}", 32) for axis in "MNK")
            if block_m * block_n * (2 if p.block_shape else 1) > 255 * 32 * entry.get("num_warps", 4):  # registers
                return False
            is_wide = device.arch.has_warpgroup_mma and block_m >= 64 and p.dtype not in INTEGER_DTYPES
            stages = entry.get("num_stages", 2) if is_wide else 0  # such instructions keep every stage in shared memory
            if stages * (block_m + block_n) * block_k * p.weight_bytes > device.arch.shared_bytes:
                return False
            if block_k > ceil_power_of_two(max(p.hidden, p.intermediate)):
                return False
            if p.block_shape and block_k > max(64, p.block_shape[1]):  # vLLM would clamp it
                return False
            if entry.get("USE_TMA") and not device.arch.has_tma:
                return False
        if p.engine == "sglang" and p.block_shape and p.down_block_shape:  # and SGLang would be wrong
            sides = p.block_shape[1], p.down_block_shape[1]
            return all(entry.get("BLOCK_SIZE_K", 32) <= side for entry, side in zip(entries, sides, strict=True))
        return True

    def trait(self, device: Device) -> Callable[[Config], float] | None:
        if self.problem.engine != "vllm":  # SGLang's configs have an entry for each GEMM
            return None
        return cache(partial(_bytes_in_flight, self.problem.weight_bytes, device.arch))

    def numerics(self, config: Config) -> Numerics:
        p = self.problem
        if p.dtype != "fp8" or p.static_scales or p.scales == "tensor":
            return Numerics(rounds_between=True, rounds_weights=bool(p.group_size))
        if p.block_shape is None or p.down_block_shape is None:
            return Numerics(p.hidden, p.intermediate, True)
        return Numerics(p.block_shape[1], p.down_block_shape[1], True, p.adapter().has_power_of_two_scales())

    def inputs(self, case: Case, site: Site) -> EngineInputs:  # type: ignore[override]
        p, plain = self.problem, super().inputs(case, site)
        if p.scales == "tensor" and not p.static_scales:  # the GEMMs are the same, and no row's result hangs on others
            scales = torch.tensor([0.03, 0.11], device=site.tensors)
            plain = plain._replace(a1_scale=scales[:1].clone(), a2_scale=scales[1:].clone())
        if p.dtype == "fp8" and site.has_values:
            plain = plain._replace(x=self._off_ties(plain, site))
        if self not in site.kept:
            weights = {}
            for name in ("w1", "w2"):
                w, scale = getattr(plain, name), getattr(plain, f"{name}_scale")
                if p.dtype in INTEGER_DTYPES:
                    w, scale = _pack(p, w, scale, plain.x.dtype)
                elif p.scales == "tensor":
                    scale = scale.flatten()
                weights.update({name: w, f"{name}_scale": scale})
            site.kept[self] = weights, p.adapter().Layer(p, plain._replace(**weights))
        weights, layer = site.kept[self]
        return EngineInputs(plain, plain._replace(**weights), layer)

    def _off_ties(self, args: MoEArguments, site: Site) -> Tensor:
        """Rows that are fp8 already. Else 16-bit values land on ties, which each quantiser breaks its own way."""
        source, x = site.kept.get("fp8 rows", (None, None))
        if source is not args.x:
            group = self.numerics(Config()).input_group
            x = through_fp8(args.x.float(), group, args.a1_scale, args.w1.dtype).to(args.x.dtype).contiguous()
            site.kept["fp8 rows"] = args.x, x
        return x

    def launch(self, inputs: EngineInputs, config: Config, device: Device) -> Tensor:  # type: ignore[override]
        return inputs.layer(inputs.packed, config)

    def reference(self, inputs: EngineInputs, config: Config) -> Expected:  # type: ignore[override]
        p, args = self.problem, inputs.plain
        blocks = p.block_shape, p.down_block_shape
        if p.group_size:
            args = args._replace(w1_scale=inputs.packed.w1_scale, w2_scale=inputs.packed.w2_scale)
            blocks = (1, p.group_size), (1, p.group_size)
        return reference(args, blocks[0], self.numerics(config), blocks[1])

    def cost(self, inputs: EngineInputs) -> Cost:  # type: ignore[override]
        cost, rows = super().cost(inputs.plain), 2 * inputs.plain.x.nbytes
        halved = self.problem.dtype == "int4_w4a16"
        return Cost((cost.bytes - rows) / 2 + rows, cost.operations) if halved else cost
