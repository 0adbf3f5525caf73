"""`autotune gemm`, and what the other commands need to know of the dense block-fp8 kernel."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from autotune.device import Device
from autotune.engines.engine import Engine
from autotune.engines.kernel import EngineKernel, Named
from autotune.engines.names import BLOCK, COUNT, DEVICE, matched
from autotune.engines.sglang.engine import SGLANG
from autotune.engines.vllm.engine import VLLM
from autotune.errors import InputError
from autotune.models.files import Model
from autotune.models.quantisation import half_dtype, linear_block
from autotune.models.split import Sizes, Split
from autotune.parsing import parse_sizes

if TYPE_CHECKING:
    from autotune.gemm.target import GemmTarget

_NAME = rf"N=(?P<n>{COUNT}),K=(?P<k>{COUNT}),{DEVICE},dtype=(?P<dtype>\w+)(?:,{BLOCK})?\.json"


@dataclass(frozen=True)
class Flags:
    """Tune an engine's Triton kernel for dense block-fp8 layers: one shape, or each of those in --model."""

    n: Annotated[int | None, Option("--n", "--N", help="The layer's outputs on one GPU.")] = None
    k: Annotated[int | None, Option("--k", "--K", help="Its inputs on one GPU.")] = None
    block_shape: Annotated[str | None, Option(metavar="NxK", help="Weights under one scale.  [default: 128x128]")] = (
        None
    )
    dtype: Annotated[str | None, Option(help="Of the result: bf16 or fp16.  [default: bf16]")] = None
    max_tokens: Annotated[int | None, Option(help="The largest bucket.  [default: 4096]")] = None


def _fuses_shared_experts(engine: Engine, model: Model, split: Split, device: Device) -> bool:
    from autotune.moe.model import has_experts, whole_layers

    layers = (each for each in whole_layers(model, {}) if isinstance(each, dict)) if has_experts(model) else ()
    return any(engine.on_each_gpu(each, model, split, device)[0]["shared_experts"] for each in layers)


class Gemm(EngineKernel):
    name, layer_name, prefix = "gemm", "dense block-fp8", "N="
    warning = "Using default W8A8 Block FP8 kernel config"
    engines, flags, unit = (VLLM, SGLANG), Flags, "tokens"

    def layers(self, model: Model | None, given: Sizes, split: Split, engine: Engine, device: Device) -> list[Sizes]:
        from autotune.gemm.model import dense_layers

        if "block_shape" in given:
            given = {**given, "block_shape": tuple(parse_sizes("--block-shape", given["block_shape"], "128x128"))}
        if model is None or {"n", "k"} & set(given):
            if not {"n", "k"} <= set(given):
                raise InputError("The layer's shape is not known. Supply --n N and --k K, or --model, or --from-log.")
            if split.gpus > 1:
                raise InputError("--n and --k are one GPU's, and only a model says which is divided. Drop --tp.")
            return [given]
        if not linear_block(model):
            return []
        with_shared_experts = not _fuses_shared_experts(engine, model, split, device)
        return [{**layer, **given} for layer in dense_layers(model, split, with_shared_experts)]

    def named(self, file_name: str) -> Named:
        example = "N=5120,K=2048,device_name=NVIDIA_L4,dtype=fp8_w8a8,block_shape=[128,128].json"
        found = matched(_NAME, file_name, example)
        if found["dtype"] != "fp8_w8a8" or not found["rows"]:
            raise InputError(f"{file_name} is for another kernel than the block-fp8 one, which autotune cannot run.")
        sizes = {"n": int(found["n"]), "k": int(found["k"]), "block_shape": (int(found["rows"]), int(found["columns"]))}
        return Named(SGLANG if found["space"] else VLLM, sizes, found["device"])

    def named_layer(self, named: Named, model: Model | None, given: Sizes, split: Split) -> Sizes:
        return {**({"dtype": half_dtype(model)} if model else {}), **given, **named.sizes}

    def target(self, engine: Engine, sizes: Sizes) -> "GemmTarget":
        from autotune.gemm.problem import SglangGemm, VllmGemm
        from autotune.gemm.target import GemmTarget

        return GemmTarget((VllmGemm if engine is VLLM else SglangGemm)(**sizes))
