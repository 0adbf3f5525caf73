"""Our Triton kernels as a back end of the MoE layer, and which of their configs are worth compiling."""

import operator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from torch import Tensor

from autotune.backend import Backend
from autotune.device import Device
from autotune.moe import limits
from autotune.moe.arguments import MoEArguments
from autotune.moe.config import DirectConfig, HopperConfig, HopperFp8Config, TiledConfig
from autotune.moe.formats.packed import Packed
from autotune.moe.kernels.launch import launch
from autotune.moe.problem import MoEProblem
from autotune.moe.reference import Numerics
from autotune.problem import Config, ceil_power_of_two
from autotune.store.folders import shipped
from autotune.target import Site

_REGISTERS = 255  # of a thread
_BLOCK_REGISTERS = 65_536
_MATRICES = "w1", "w2", "w1_scale", "w2_scale"


class Loaded(NamedTuple):
    """A call on packed weights, as a checkpoint has them, and as the kernels do."""

    plain: MoEArguments
    for_kernel: MoEArguments


@dataclass(frozen=True)
class TritonMoE(Backend):
    problem: MoEProblem
    is_foreign: ClassVar[bool] = False
    is_repeatable: ClassVar[bool] = True

    @property
    def space_file(self) -> Path:
        return shipped("search_spaces") / ("moe-4bit.toml" if self.problem.format.is_packed else "moe.toml")

    def refusal(self, device: Device) -> str | None:
        return self.problem.refusal(device)

    def load(self, args: MoEArguments, site: Site) -> MoEArguments | Loaded:
        p = self.problem
        if not isinstance(p.format, Packed):
            return args
        given = [getattr(args, name) for name in _MATRICES]
        if self not in site.kept or not all(map(operator.is_, site.kept[self][0], given)):
            prepared = p.format.for_kernel(args, p.parts, p.format.group_of(p), for_fp8=bool(p.activation_dtype))
            site.kept[self] = given, {name: getattr(prepared, name) for name in _MATRICES}
        return Loaded(args, args._replace(**site.kept[self][1]))

    def plain(self, loaded: MoEArguments | Loaded) -> MoEArguments:
        return loaded.plain if isinstance(loaded, Loaded) else loaded

    def launch(self, loaded: MoEArguments | Loaded, config: Config, device: Device) -> Tensor:
        args = loaded.for_kernel if isinstance(loaded, Loaded) else loaded
        out = args.x.new_empty(args.x.shape)
        launch(self.problem, args, config, out, device)
        return out

    def feasible(self, config: Config, bucket: int, device: Device) -> bool:
        if isinstance(config, DirectConfig):
            return self._direct_feasible(config, bucket, device)
        if isinstance(config, HopperConfig):
            rows = self.problem.rows_per_expert(bucket)
            return rows >= (4 if config.rounds else 32) and (
                rows > config.block_m or config.up_group == config.down_group == 1
            )
        assert isinstance(config, TiledConfig)
        if (
            self.problem.format.is_packed
            and config.unpack == "plain"
            and limits.can_unpack(self.problem, "ptx", device)
        ):
            return False  # which does the same in under half of the instructions
        if config.rounds and not limits.obstacle(self.problem, HopperFp8Config(), device):
            return False  # The kernel in Gluon does that much faster.
        return self._suits_load(config, bucket, device) and self._fits(config, device)

    def _direct_feasible(self, config: DirectConfig, tokens: int, device: Device) -> bool:
        p = self.problem
        if tokens > 1 and (tokens > 32 or p.rows_per_expert(tokens) > 0.5):  # it reads an expert once for each row
            return False
        if config.together and tokens == 1:
            return False
        if device.is_interpreter:  # which pays by the program
            return min(config.up_block_n, config.down_block_n) >= 16
        for gemm, k, blocks in (("up", p.hidden, 2), ("down", p.intermediate, p.topk)):
            block_n, block_k, warps, given = (
                getattr(config, f"{gemm}_{name}") for name in ("block_n", "block_k", "warps", "registers")
            )
            if p.format.is_packed:
                rows = block_n * block_k / (32 * 32 * warps)  # of a thread
                registers, has_a_run_a_thread = 64 + 6 * blocks * rows, rows >= 1 and block_k <= 32 * 32 * warps
            else:
                registers = blocks * block_k * (block_n * p.weight_bytes + 1) / (4 * 32 * warps)
                has_a_run_a_thread = warps == 1 or block_k >= 8 * 32 * warps
            if block_k > ceil_power_of_two(k, 256) or not has_a_run_a_thread:
                return False
            if registers > (0.8 * given or 200) or 32 * warps * given > _BLOCK_REGISTERS:
                return False
        return True

    def _suits_load(self, config: TiledConfig, tokens: int, device: Device) -> bool:
        rows, pairs = self.problem.rows_per_expert(tokens), tokens * self.problem.topk
        busy = rows * (1 if self.timed_kinds == ("uniform",) else 4)
        return (
            min(rows / 3, 64) <= config.block_m <= max(16, 6 * busy)
            and (config.sort_programs == 1 or pairs > 512)
            and (config.sort_programs > 1 or pairs <= 8192)
            and (max(config.up_tail, config.down_tail) == 0 or 2 * busy > config.block_m)
            and (config.block_m >= 64 or not config.up_paired)
            and (max(config.up_group, config.down_group) == 1 or 3 * busy > config.block_m)
        )

    def _fits(self, config: TiledConfig, device: Device) -> bool:
        p = self.problem
        if limits.shared_bytes(p, config, device) > device.arch.shared_bytes:
            return False
        if config.down_walk > 1 and config.down_walk * config.down_block_n > ceil_power_of_two(p.hidden):
            return False
        if config.up_paired and p.ungated:
            return False
        scaled = p.format.quantises_rows  # each product is then held beside the sums, to be scaled
        for gemm, n, k, sums in (("up", p.intermediate, p.hidden, p.parts), ("down", p.hidden, p.intermediate, 1)):
            block_n, block_k, warps, swap = (
                getattr(config, f"{gemm}_{name}") for name in ("block_n", "block_k", "warps", "swap")
            )
            products = scaled * (sums if config.up_paired else 1)
            registers = (sums + products) * config.block_m * block_n / (32 * warps)
            if p.format.is_packed:
                if device.arch.has_wide_mma and sums * block_n < 16 * warps:  # each warp has 16 rows of a product
                    return False
                registers += sums * block_n * 128 / (2 * 32 * warps)  # the unpacked weights of a step
            if registers > min(_REGISTERS, _BLOCK_REGISTERS / (32 * warps)) - 48:
                return False
            if block_n > ceil_power_of_two(n, 64) or block_k > ceil_power_of_two(k, 128 if p.format.is_packed else 64):
                return False
            if config.block_m * block_n < 128 * warps or (device.arch.has_wide_mma and swap and block_n < 64):
                return False
        return True

    def numerics(self, config: Config) -> Numerics:
        if getattr(config, "rounds", False):
            return Numerics(self.problem.hidden, self.problem.intermediate, rounds_between=True, weights_in_fp8=True)
        if (
            not self.problem.format.quantises_rows
            or self.problem.static_scales
            or not isinstance(config, TiledConfig | HopperConfig)
        ):
            return Numerics()
        return Numerics(self.problem.input_group, self.problem.inner_group(config))
