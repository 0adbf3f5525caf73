"""`autotune gemm`, and what the other commands need to know of the dense block-fp8 kernel."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from autotune.device import Device
from autotune.engines.engine import Engine
from autotune.engines.sglang.engine import SGLANG
from autotune.engines.tuned.gemm.layer import DenseLayer
from autotune.engines.tuned.kernel import TunedKernel
from autotune.engines.tuned.moe.kernel import shares
from autotune.engines.tuned.names import BLOCK, COUNT, DEVICE, FileName, matched
from autotune.engines.vllm.engine import VLLM
from autotune.errors import InputError
from autotune.models.experts import has_experts
from autotune.models.files import Model
from autotune.models.quantisation import half_dtype, linear_block
from autotune.models.split import Split
from autotune.moe.flags import MoEFlags
from autotune.moe.shape import MoELayer
from autotune.parsing import parse_sizes

if TYPE_CHECKING:
    from autotune.engines.tuned.gemm.target import GemmTarget

_NAME = rf"N=(?P<n>{COUNT}),K=(?P<k>{COUNT}),{DEVICE},dtype=(?P<dtype>\w+)(?:,{BLOCK})?\.json"


@dataclass(frozen=True)
class GemmFlags:
    """Tune an engine's Triton kernel for dense block-fp8 layers: one shape, or each of those in --model."""

    n: Annotated[int | None, Option("--n", "--N", help="The layer's outputs on one GPU.")] = None
    k: Annotated[int | None, Option("--k", "--K", help="Its inputs on one GPU.")] = None
    block_shape: Annotated[str | None, Option(metavar="NxK", help="Weights under one scale.  [default: 128x128]")] = (
        None
    )
    dtype: Annotated[str | None, Option(help="Of the result: bf16 or fp16.  [default: bf16]")] = None
    max_tokens: Annotated[int | None, Option(help="The largest bucket.  [default: 4096]")] = None


@dataclass(frozen=True)
class GemmName(FileName):
    layer: DenseLayer


def _fuses_shared_experts(engine: Engine, model: Model, split: Split, device: Device) -> bool:
    from autotune.moe.model import whole_layers

    layers = shares(engine, whole_layers(model, MoEFlags()), model, split, device) if has_experts(model) else ()
    return any(isinstance(each, MoELayer) and each.shared_experts for each in layers)


def _with_flags(layer: DenseLayer, flags: GemmFlags) -> DenseLayer:
    if flags.block_shape is not None:
        layer = replace(layer, block_shape=parse_sizes("--block-shape", flags.block_shape, "128x128"))
    return layer if flags.dtype is None else replace(layer, dtype=flags.dtype)


class TunedGemm(TunedKernel[GemmFlags, DenseLayer, GemmName]):
    name = "gemm"
    layer_name = "dense block-fp8"
    warning = "Using default W8A8 Block FP8 kernel config"
    name_start = r"N=\d{1,9},K=\d{1,9}"
    engines = (VLLM, SGLANG)
    flags = GemmFlags

    def layers(
        self, engine: Engine, model: Model | None, flags: GemmFlags, split: Split, device: Device
    ) -> list[DenseLayer]:
        from autotune.engines.tuned.gemm.layer import block_fp8_layers

        if model is None or flags.n is not None or flags.k is not None:
            if flags.n is None or flags.k is None:
                raise InputError("The layer's shape is not known. Supply --n N and --k K, or --model, or --from-log.")
            if split.gpus > 1:
                raise InputError("--n and --k are one GPU's, and only a model says which is divided. Drop --tp.")
            return [_with_flags(DenseLayer(flags.n, flags.k), flags)]
        if not linear_block(model):
            return []
        with_shared_experts = not _fuses_shared_experts(engine, model, split, device)
        return [_with_flags(layer, flags) for layer in block_fp8_layers(model, split, with_shared_experts)]

    def target(self, engine: Engine, layer: DenseLayer, flags: GemmFlags | None = None) -> "GemmTarget":
        from autotune.engines.tuned.gemm.problem import SglangGemm, VllmGemm
        from autotune.engines.tuned.gemm.target import GemmTarget

        return GemmTarget((VllmGemm if engine is VLLM else SglangGemm)(**vars(layer)))

    def parse_name(self, file_name: str) -> GemmName:
        example = "N=5120,K=2048,device_name=NVIDIA_L4,dtype=fp8_w8a8,block_shape=[128,128].json"
        found = matched(_NAME, file_name, example)
        if found["dtype"] != "fp8_w8a8" or not found["rows"]:
            raise InputError(f"{file_name} is for another kernel than the block-fp8 one, which autotune cannot run.")
        layer = DenseLayer(int(found["n"]), int(found["k"]), (int(found["rows"]), int(found["columns"])))
        return GemmName(SGLANG if found["space"] else VLLM, found["device"], layer)

    def named_layer(
        self, name: GemmName, engine: Engine, model: Model | None, flags: GemmFlags, split: Split
    ) -> DenseLayer:
        return replace(name.layer, dtype=flags.dtype or (half_dtype(model) if model else "bf16"))
