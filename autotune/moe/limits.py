"""Tells which configs of the MoE kernels can run a shape on a device."""

from autotune.device import Device
from autotune.machine import hopper_obstacle, triton_series
from autotune.moe.config import DirectConfig, HopperConfig, HopperFp8Config, TiledConfig
from autotune.moe.formats import format_of
from autotune.moe.shape import MoEShape
from autotune.problem import Config

_UNPACKS_WITH = {"ptx": "4-bit weights and an NVIDIA GPU", "scaled": "mxfp4, and a GPU that unpacks it in hardware"}


def _tail_obstacle(config: TiledConfig, gemm: str, device: Device) -> str | None:
    """Chance puts a row in a tail or in a whole tile, so both must round alike: both must use warpgroup products."""
    tail, block_n, warps = (getattr(config, f"{gemm}_{choice}") for choice in ("tail", "block_n", "warps"))
    if tail and not device.arch.has_tails:
        return f"{gemm}_tail needs Hopper's tensor cores, which {device.name} lacks"
    if tail and (tail >= config.block_m or min(config.block_m, block_n) < 64 or warps < 4):
        return f"{gemm}_tail must be below block_m, and needs 4 {gemm}_warps, and 64 of block_m and {gemm}_block_n"
    return None


def can_unpack(shape: MoEShape, way: str, device: Device) -> bool:
    if way == "ptx":
        return format_of(shape).is_packed and not (device.arch.is_amd or device.is_interpreter)
    return way == "plain" or (format_of(shape).has_scaled_dot and device.arch.unpacks_fp4)


def _hopper_obstacle(shape: MoEShape) -> str | None:
    if format_of(shape).is_packed or shape.ungated or shape.hidden % 256 or shape.intermediate % 128:
        return "the structure hopper needs gated 16-bit or fp8 experts, hidden in 256s and intermediate in 128s"
    if shape.static_scales or shape.scales == "channel" or any(side % 128 for side in shape.block_shape or ()):
        return "the structure hopper needs computed activation scales, and weight scales over 128 x 128 or more"
    return None


def _rounding_obstacle(shape: MoEShape, config: Config, device: Device) -> str | None:
    if shape.activation_dtype is None:
        return "this config rounds the rows to fp8, which needs 4-bit weights and activation_dtype fp8"
    if device.arch.fp8_dtype != "float8_e4m3fn":
        return f"rounds needs float8_e4m3fn, which {device.name} lacks"
    return "rounds needs unpack = ptx or plain" if getattr(config, "unpack", None) == "scaled" else None


def obstacle(shape: MoEShape, config: Config, device: Device) -> str | None:
    if getattr(config, "prefetch_mb", 0) and (device.is_interpreter or not device.arch.has_tma):
        return f"prefetch_mb needs TMA, which {device.name} lacks"
    if getattr(config, "rounds", False) and (reason := _rounding_obstacle(shape, config, device)):
        return reason
    if isinstance(config, HopperFp8Config):
        return hopper_obstacle(device)
    if isinstance(config, HopperConfig):
        return hopper_obstacle(device) or _hopper_obstacle(shape)
    assert isinstance(config, DirectConfig | TiledConfig)
    if config.overlap and not device.arch.has_dependent_launch:
        return f"overlap needs dependent launch, which {device.name} lacks"
    if isinstance(config, TiledConfig):
        if (config.up_tma or config.down_tma) and not device.arch.has_tma:
            return f"up_tma and down_tma need TMA, which {device.name} lacks"
        if format_of(shape).bits < 16 and config.up_block_n < 32:
            return f"{shape.dtype} needs an up_block_n of at least 32"
        if not can_unpack(shape, config.unpack, device):
            return f"unpack = {config.unpack} needs {_UNPACKS_WITH[config.unpack]}"
        return _tail_obstacle(config, "up", device) or _tail_obstacle(config, "down", device)
    if (config.up_registers or config.down_registers) and device.arch.is_amd:
        return "up_registers and down_registers need an NVIDIA GPU"
    return None


def shared_bytes(shape: MoEShape, config: Config, device: Device) -> int:
    """Estimates what the larger of the two GEMMs' pipelines holds. The compiler has the last word."""
    if isinstance(config, DirectConfig):
        return 0
    if isinstance(config, HopperFp8Config):  # The scales take up to a fifth of the room of the weights.
        return int((config.block_m + 1.2 * config.up_block_n) * config.step_bytes * config.stages)
    if isinstance(config, HopperConfig):
        return (config.block_m + 2 * config.up_block_n) * config.step_bytes * config.stages
    assert isinstance(config, TiledConfig)
    spare = 0 if device.arch.has_wide_mma else 1  # elsewhere, one stage is in registers
    # With the narrow matrix instruction, Triton 3.6 passes a step's unpacked weights through shared memory.
    is_staged = not (device.arch.has_wide_mma or device.arch.is_amd) and triton_series() == "3.6"
    needs = []
    for gemm, parts in (("up", shape.parts), ("down", 1)):
        block_n, block_k, stages = (getattr(config, f"{gemm}_{name}") for name in ("block_n", "block_k", "stages"))
        if format_of(shape).is_packed:  # the weights leave for the registers a step early
            tile = parts * block_n * format_of(shape).moved_bits(shape) / 8 * max(1, stages - 1)
            holds_rows = gemm == "down" and block_k >= shape.intermediate and config.down_walk > 1
            rows = config.block_m * (1 if holds_rows else max(1, stages - spare))
            needs.append(
                (tile + (2 - config.rounds) * rows) * max(block_k, 128) + is_staged * parts * block_n * 128 * 2
            )
        else:
            needs.append(
                (parts * block_n + config.block_m) * block_k * max(1, stages - spare) * format_of(shape).stored_bytes
            )
    return int(max(needs))
