"""The config that the MoE layer runs with untuned."""

from dataclasses import replace

from autotune.device import Device
from autotune.moe import limits
from autotune.moe.config import DirectConfig, HopperConfig, HopperFp8Config, TiledConfig
from autotune.moe.formats import format_of
from autotune.moe.shape import MoEShape
from autotune.problem import Config, cdiv, ceil_power_of_two

_LEAST_ROUNDED = 25  # rows of an expert, from which fp8 activations are faster; half as many for a wide one
_HELD_WIDTH = 512  # of a 4-bit expert whose rows the down GEMM can keep in shared memory


def default_config(shape: MoEShape, size: int, device: Device) -> Config:
    """Rules drawn from the tuned files of the benchmark shapes. A tuning run shows how near they come."""
    rows = shape.rows_per_expert(size)
    if shape.activation_dtype and device.is_interpreter:  # It has no speed to go by, so it shows the rounding.
        return replace(default_tiled(shape, size, device), rounds=True)
    pays = rows * (2 if shape.intermediate > _HELD_WIDTH else 1) >= _LEAST_ROUNDED
    if pays and limits.obstacle(shape, HopperFp8Config(), device) is None:
        return HopperFp8Config()
    if size <= 8 and rows <= 0.25 and shape.topk <= 16:
        if not format_of(shape).is_packed and _direct_bytes(shape, size) <= 256 << 20:
            return _direct(shape, size, device)
        if format_of(shape).is_packed and (size == 1 or _direct_bytes(shape, size) <= 56 << 20):
            return _packed_direct(shape, size, device)
    # `hopper` gains by loading the next item during this one's end, which counts for little in a wide expert.
    least_rows = 40 if format_of(shape).quantises_rows and shape.intermediate >= 512 else 64
    if rows >= least_rows and shape.intermediate <= 2048:
        group = 4 if rows > HopperConfig.block_m else 1
        hopper = HopperConfig(up_group=group, down_group=group)
        if limits.obstacle(shape, hopper, device) is None:
            return hopper
    return default_tiled(shape, size, device)


def default_tiled(shape: MoEShape, size: int, device: Device) -> TiledConfig:
    rows = shape.rows_per_expert(size)
    config = (_packed_tiled if format_of(shape).is_packed else _tiled)(shape, size, rows, device)
    while limits.shared_bytes(shape, config, device) > 0.85 * device.arch.shared_bytes:
        if config.up_stages > 2:
            stages = config.up_stages - 1
            config = replace(config, up_stages=stages, down_stages=min(stages, config.down_stages))
        elif format_of(shape).is_packed and config.up_block_k == 128:
            config = replace(config, block_m=config.block_m // 2, down_block_k=128)
        else:
            config = replace(config, up_block_k=config.up_block_k // 2, down_block_k=config.up_block_k // 2)
    return config


def _direct_bytes(shape: MoEShape, tokens: int) -> float:
    return tokens * shape.topk * shape.expert_elements * format_of(shape).stored_bytes


def _direct(shape: MoEShape, tokens: int, device: Device) -> DirectConfig:
    is_fp8 = format_of(shape).quantises_rows
    # In fp8, the down programs that start early are in the way of a long first launch.
    is_brief = tokens == 1 or not is_fp8 or _direct_bytes(shape, tokens) <= 64 << 20
    overlap = device.arch.has_dependent_launch and is_brief
    up_block_k = ceil_power_of_two(shape.hidden, 32, 1024 if overlap else 512)
    down_block_k = ceil_power_of_two(shape.intermediate, 256, 512 if tokens == 1 or is_fp8 else 256)
    return DirectConfig(
        overlap=overlap,
        up_block_n=32 if device.is_interpreter else 2,  # the interpreter pays by the program
        up_block_k=up_block_k,
        up_warps=cdiv(up_block_k, 512),
        up_registers=0 if device.arch.is_amd else 64,
        down_block_n=64 if device.is_interpreter else 4,
        down_block_k=down_block_k,
        down_warps=down_block_k // 256,
        down_registers=0 if device.arch.is_amd or tokens > 1 else 255,
        together=tokens > 4,
    )


def _tiled(shape: MoEShape, tokens: int, rows: float, device: Device) -> TiledConfig:
    is_fp8, wide = format_of(shape).quantises_rows, device.arch.has_wide_mma
    if wide and not is_fp8:  # up to 32 rows, a larger tile is free, and a second one reads the weights again
        block_m = ceil_power_of_two(max(1.3 * rows, min(3 * rows, 32)), 16, 128)
    else:
        block_m = ceil_power_of_two(1.3 * rows, 16, 32 if is_fp8 and rows < 32 else 64)
    is_large = block_m >= 64
    is_deep = wide and not is_fp8 and not is_large  # there may be few programs, so each keeps more in flight
    block_k = 128 if is_fp8 or is_deep else 64
    has_long_steps = is_fp8 and block_m == 16 and device.arch.has_warpgroup_mma  # 256 bytes of a row read fastest
    up_block_n = ceil_power_of_two(shape.intermediate, 32, 128 if (is_fp8 or is_large) and not has_long_steps else 64)
    down_block_n = ceil_power_of_two(shape.hidden, 32, 4 * block_m if is_deep else 256 if block_m == 128 else 128)
    walk = ceil_power_of_two(cdiv((32 if is_large else 8) * block_k, shape.intermediate), 1, 8) if rows >= 1 else 1
    spills = is_large and 2 * rows > block_m  # some experts will need a second tile
    group = 16 if rows >= 2 * block_m else 4 if 3 * rows > block_m else 1  # a popular one needs it sooner
    tail = block_m // 4 if spills and device.arch.has_tails and min(up_block_n, down_block_n) >= 64 else 0
    is_few = tokens * shape.topk <= 1024
    return TiledConfig(
        block_m=block_m,
        overlap=device.arch.has_dependent_launch,
        sort_programs=1 if is_few else 32,
        prefetch_mb=8 if is_few and device.arch.has_warpgroup_mma and not device.is_interpreter else 0,
        up_block_n=up_block_n,
        up_block_k=256 if has_long_steps else block_k,
        up_group=group,
        up_warps=8 if block_m * up_block_n >= 64 * 128 else 4,
        up_stages=4 if is_large or (is_deep and block_m == 32) else 3,
        up_swap=wide and not is_large,
        up_tma=wide and (is_large or is_fp8),
        down_block_n=down_block_n,
        down_block_k=block_k,
        down_walk=min(walk, ceil_power_of_two(shape.hidden / down_block_n)),
        down_group=group,
        down_warps=8 if block_m == 128 else 4,
        down_stages=4 if is_large or not is_fp8 else 3,
        down_swap=wide and not is_large,
        down_tma=wide,
        up_paired=is_large and device.arch.has_tails and not shape.ungated,
        up_tail=tail,
        down_tail=tail,
    )


def _packed_direct(shape: MoEShape, tokens: int, device: Device) -> DirectConfig:
    # A step should leave no lane idle, and a narrow expert has so few programs that each must take a whole row.
    is_narrow = shape.topk * shape.intermediate <= 40 * device.processors
    up_block_k = ceil_power_of_two(shape.hidden, 256, 4096 if is_narrow else 1024)
    down_block_k = ceil_power_of_two(shape.intermediate, 256, 1024)
    up_warps, down_warps = 4 if is_narrow else 1, 4 if down_block_k == 512 else 1
    down_rows = 2 if down_block_k == 1024 and shape.topk <= 8 else 1
    return DirectConfig(
        overlap=device.arch.has_dependent_launch,
        up_block_n=32 if device.is_interpreter else min(64, 2 * up_warps * 1024 // up_block_k),
        up_block_k=up_block_k,
        up_warps=up_warps,
        down_block_n=64 if device.is_interpreter else down_rows * down_warps * 1024 // down_block_k,
        down_block_k=down_block_k,
        down_warps=down_warps,
    )


def _packed_tiled(shape: MoEShape, tokens: int, rows: float, device: Device) -> TiledConfig:
    block_m = ceil_power_of_two(1.3 * rows, 16, 128 if device.arch.has_wide_mma else 64)
    config = _packed_with(block_m, shape, tokens, rows, device)
    if block_m < 128:
        return config
    # Two narrower programs are faster where both fit, since one unpacks while the other multiplies.
    narrow = replace(config, up_block_n=128 // shape.parts, up_warps=4, up_stages=3, down_warps=4, down_walk=1)
    if 2 * limits.shared_bytes(shape, narrow, device) < device.arch.shared_bytes:
        return narrow
    return _packed_with(64, shape, tokens, rows, device) if shape.intermediate <= _HELD_WIDTH else config


def _packed_with(block_m: int, shape: MoEShape, tokens: int, rows: float, device: Device) -> TiledConfig:
    is_large = block_m >= 64
    has_few_tiles = rows < 0.5 and device.arch.has_wide_mma
    width = 256 if block_m == 128 else 64 if has_few_tiles else 128  # of a product
    group = 16 if rows >= 2 * block_m else 4 if 3 * rows > block_m else 1
    tail = block_m // 2 if is_large and device.arch.has_tails else 0
    walk = ceil_power_of_two(cdiv(2048 if block_m > 16 else 1024, shape.intermediate), 1, 8)
    config = TiledConfig(
        block_m=block_m,
        overlap=device.arch.has_dependent_launch,
        sort_programs=1 if tokens * shape.topk <= 1024 else 32,
        unpack="ptx" if limits.can_unpack(shape, "ptx", device) else "plain",
        up_block_n=width // shape.parts,
        up_block_k=256 if has_few_tiles else 128,
        up_group=group,
        up_warps=8 if block_m == 128 else 4,
        up_stages=3 if has_few_tiles else 4,
        up_tail=tail,
        down_block_n=64 if has_few_tiles else 128,
        down_block_k=256 if block_m == 16 else 128,
        down_walk=min(walk, ceil_power_of_two(shape.hidden / 128)),
        down_group=group,
        down_warps=8 if block_m == 128 else 4,
        down_stages=3,
        down_tail=tail,
    )
    if block_m not in (32, 64) or shape.intermediate > _HELD_WIDTH or not device.arch.has_warpgroup_mma:
        return config
    whole, walk = ceil_power_of_two(shape.intermediate, 128), ceil_power_of_two(shape.hidden / 64, 1, 16)
    return replace(config, down_block_n=64, down_block_k=whole, down_walk=walk)
