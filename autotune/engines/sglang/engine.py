"""How SGLang names its MoE files, and how it spreads a layer over GPUs."""

from __future__ import annotations

from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from autotune.device import Device
from autotune.engines.engine import Engine, as_words
from autotune.engines.host import Server
from autotune.engines.names import Name, file_stem
from autotune.engines.sglang.shared_experts import fused_shared_experts
from autotune.errors import UnsupportedError
from autotune.models.files import Model
from autotune.models.split import Sizes, Split, share
from autotune.operation import Operation

if TYPE_CHECKING:
    from autotune.engines.config import Entry
    from autotune.engines.problem import EngineProblem


def _as_it_counts(split: Split) -> Split:
    """Its --tp counts all the GPUs of an MoE layer; its --dp makes replicas, or divides only attention."""
    return replace(split, ep=split.tp) if split.dp > 1 and split.ep == split.tp * split.dp else split


class Sglang(Engine):
    name, title, oldest, variable = "sglang", "SGLang", "1.0", "SGLANG_MOE_CONFIG_DIR"
    switch, plugged = "AUTOTUNE_SGLANG", ("moe",)
    largest: ClassVar = {"tokens": 8192}
    dtypes_asked = (None, "fp8_w8a8", "int8_w8a8", "int8_w8a16", "int4_w4a16", "float32")
    log_signs = r"MoEkernelconfig|DownMoE|/srt/|/ops/gemm/|triton_\d+_\d+_\d+/|per_channel_quant"
    packs_width = names_channels = True

    @property
    def problem(self) -> type[EngineProblem]:
        from autotune.engines.sglang.backend import SglangProblem

        return SglangProblem

    def device_slug(self, device_name: str) -> str:
        return device_name.replace(" ", "_")

    def file_paths(self, problem: EngineProblem, device_name: str) -> list[Path]:
        stem = file_stem(
            problem.experts, problem.weight_shapes[1][2], self.device_slug(device_name), problem.dtype_name
        )
        stem += f",block_shape={list(problem.block_shape)}" if problem.block_shape else ""
        stem += ",per_channel_quant=True" if problem.scales == "channel" else ""
        folder = Path("configs", "triton_" + metadata.version("triton").split("+")[0].replace(".", "_"))
        return [folder / f"{stem}.json", folder / f"{stem}_down.json"]

    def on_each_gpu(self, whole: Sizes, model: Model | None, split: Split, device: Device) -> list[Sizes]:
        from autotune.moe.model import on_each_gpu

        split = replace(_as_it_counts(split), dp=1)
        share("the number of experts", whole["experts"] + split.redundant, split.ep)
        if "shared_experts" not in whole and model is not None:
            whole = {**whole, "shared_experts": fused_shared_experts(model, whole, split, device)}
        layers = on_each_gpu(whole, split)
        for layer in layers:
            if layer.get("block_shape") != whole.get("block_shape"):  # it refines only the side that the shard cuts
                layer["block_shape"] = layer["block_shape"][0], (whole.get("block_shape") or (128, 128))[1]
        return layers

    def asks_for(self, operation: Operation, layer: Sizes, server: Server) -> list[tuple[str, Sizes]]:
        from autotune.moe.formats import FORMATS

        if operation.name != "moe":
            raise UnsupportedError(operation.layer_name, "SGLang keeps its own kernel, and reads no tuned file for it.")
        if layer["dtype"] in FORMATS and FORMATS[layer["dtype"]].bits == 4:
            raise UnsupportedError(f"our kernel for {layer['dtype']} experts", "SGLang keeps its own for 4 bits.")
        asked = self.moe_asked(operation, layer, server)
        if any(len(set(sizes.get("block_shape") or ())) > 1 for _, sizes in asked):
            raise UnsupportedError("our MoE kernel", "SGLang gives this shard's two GEMMs unlike blocks of scales.")
        return asked

    def serve_command(self, server: Server) -> list[str]:
        split, given = _as_it_counts(server.split), server.given
        flags = {
            "--tp-size": max(split.tp, split.ep) > 1 and max(split.tp, split.ep),
            "--dp-size": split.dp > 1 and split.dp,
            "--ep-size": split.ep > 1 and split.ep,
            "--ep-num-redundant-experts": split.redundant,
            "--disable-shared-experts-fusion": given.get("disable_shared_experts_fusion"),
            "--chunked-prefill-size": given.get("max_tokens"),
            "--max-running-requests": given.get("max_requests"),
        }
        return ["python", "-m", "sglang.launch_server", "--model-path", server.model.to_load, *as_words(flags)]

    def name_fault(self, name: Name) -> str | None:
        if name.block_shape and name.dtype not in ("fp8_w8a8", "int8_w8a8"):
            return "never asks for a block_shape with this dtype"
        return super().name_fault(name)

    def entry_fault(self, entry: Entry, name: Name) -> str | None:
        if "SPLIT_K" in entry:
            return "SPLIT_K is a key of vLLM's kernel, and would crash SGLang"
        if name.block_shape and entry.get("BLOCK_SIZE_K", 0) > name.block_shape[1]:
            return (
                f"BLOCK_SIZE_K {entry['BLOCK_SIZE_K']} is longer than a scale's {name.block_shape[1]} inputs, so "
                "SGLang would silently give wrong numbers"
            )
        return super().entry_fault(entry, name)


SGLANG = Sglang()
