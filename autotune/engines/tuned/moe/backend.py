"""An engine's own Triton MoE kernel as a back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune.backend import Backend
from autotune.device import Device
from autotune.engines.tuned.moe.problem import EngineProblem
from autotune.moe.arguments import MoEArguments
from autotune.moe.reference import Numerics, through_fp8
from autotune.problem import Config, ceil_power_of_two
from autotune.target import Site


class EngineInputs(NamedTuple):
    plain: MoEArguments  # for the reference
    packed: MoEArguments
    layer: Any


@dataclass(frozen=True)
class EngineMoE(Backend):
    problem: EngineProblem

    def refusal(self, device: Device) -> str | None:
        return self.problem.refusal(device)

    def trait(self, device: Device) -> Callable[[Config], float] | None:
        return self.problem.trait(device)

    def feasible(self, config: Any, bucket: int, device: Device) -> bool:
        p = self.problem
        if not p.is_right_with(config) or p.least_shared_bytes(config) > device.arch.shared_bytes:
            return False
        for entry in config.to_entries():
            block_m, block_n, block_k = (entry.get(f"BLOCK_SIZE_{axis}", 32) for axis in "MNK")
            if block_m * block_n * (2 if p.block_shape else 1) > 255 * 32 * entry.get("num_warps", 4):  # registers
                return False
            is_wide = device.arch.has_wide_mma and block_m >= 64 and p.format.is_multiplied_as_stored
            stages = entry.get("num_stages", 2) if is_wide else 0  # such instructions keep every stage in shared memory
            if stages * (block_m + block_n) * block_k * p.weight_bytes > device.arch.shared_bytes:
                return False
            if block_k > ceil_power_of_two(max(p.hidden, p.intermediate)):
                return False
            if p.block_shape and block_k > max(64, p.block_shape[1]):  # vLLM would clamp it
                return False
            if entry.get("USE_TMA") and not device.arch.has_tma:
                return False
        return True

    def numerics(self, config: Config) -> Numerics:
        p = self.problem
        if not p.format.quantises_rows or p.static_scales or p.scales == "tensor":
            return Numerics(rounds_between=True, rounds_weights=bool(p.group_size))
        if p.block_shape is None or p.down_block_shape is None:
            return Numerics(p.hidden, p.intermediate, True)
        return Numerics(p.block_shape[1], p.down_block_shape[1], True, p.adapter().has_power_of_two_scales())

    def load(self, args: MoEArguments, site: Site) -> EngineInputs:
        p = self.problem
        if p.scales == "tensor" and not p.static_scales:  # the GEMMs are the same, and no row's result hangs on others
            scales = torch.tensor([0.03, 0.11], device=site.tensors)
            args = args._replace(a1_scale=scales[:1].clone(), a2_scale=scales[1:].clone())
        if p.format.quantises_rows and site.has_values:
            args = args._replace(x=self._off_ties(args, site))
        if self not in site.kept:
            w1, w1_scale = p.format.for_engine(p, args.w1, args.w1_scale)
            w2, w2_scale = p.format.for_engine(p, args.w2, args.w2_scale)
            weights: dict[str, Any] = {"w1": w1, "w1_scale": w1_scale, "w2": w2, "w2_scale": w2_scale}
            site.kept[self] = weights, p.adapter().Layer(p, args._replace(**weights))
        weights, layer = site.kept[self]
        return EngineInputs(args, args._replace(**weights), layer)

    def _off_ties(self, args: MoEArguments, site: Site) -> Tensor:
        """Returns rows that fp8 holds exactly. Others land on ties, which each quantiser breaks its own way."""
        source, x = site.kept.get("fp8 rows", (None, None))
        if source is not args.x:
            group = self.numerics(Config()).input_group
            x = through_fp8(args.x.float(), group, args.a1_scale, args.w1.dtype).to(args.x.dtype).contiguous()
            site.kept["fp8 rows"] = args.x, x
        return x

    def plain(self, loaded: EngineInputs) -> MoEArguments:
        return loaded.plain

    def launch(self, loaded: EngineInputs, config: Config, device: Device) -> Tensor:
        return loaded.layer(loaded.packed, config)
