"""How vLLM names its MoE files, and how it spreads a layer over GPUs."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from autotune.device import Device
from autotune.engines.engine import Engine, as_words
from autotune.engines.host import Server
from autotune.engines.names import Name, file_stem
from autotune.engines.vllm.pages import page_size
from autotune.errors import InputError, UnsupportedError
from autotune.models.files import Model
from autotune.models.split import Sizes, Split, SplitError
from autotune.operation import Operation

if TYPE_CHECKING:
    from autotune.engines.config import Entry
    from autotune.engines.problem import EngineProblem

# vLLM names these AMD GPUs by their device id, so several of torch's names are one of its own.
_AMD_NAMES = {
    r"MI300X_HF": "AMD_Instinct_MI300X_HF",
    r"MI300X": "AMD_Instinct_MI300X",
    r"MI300A": "AMD_Instinct_MI300A",
    r"MI308X": "AMD_Instinct_MI308X",
    r"MI325X": "AMD_Instinct_MI325X",
    r"RX_?7900_?XTX": "AMD_Radeon_RX7900XTX",
    r"890M": "AMD_Radeon_890M",
    r"8060S": "AMD_Radeon_8060S",
    r"RX_?9070_?XT": "AMD_Radeon_RX9070XT",
    r"R9700": "AMD_Radeon_R9700",
}


class Vllm(Engine):
    name, title, oldest, variable = "vllm", "vLLM", "0.35", "VLLM_TUNED_CONFIG_FOLDER"
    switch, plugged = "AUTOTUNE_VLLM", ("moe", "decode", "mla", "sparse-mla", "varlen")
    largest: ClassVar = {"tokens": 8192, "requests": 512}  # its steps reach twice these, as a bucket does
    dtypes_asked = (None, "fp8_w8a8", "fp8_w8a16", "int8_w8a16", "int4_w4a16", "float32")
    other_keys = ("triton_version",)
    splits_unevenly = gathers_replicas = can_bench = True
    log_signs = r"/model_executor/"

    @property
    def problem(self) -> type[EngineProblem]:
        from autotune.engines.vllm.backend import VllmProblem

        return VllmProblem

    def device_slug(self, device_name: str) -> str:
        slug = re.sub(r"[\s/]+", "_", device_name)
        if "H200" in slug.split("_"):
            return "NVIDIA_H200"
        return next((name for words, name in _AMD_NAMES.items() if re.search(rf"(^|_){words}(_|$)", slug)), slug)

    def file_paths(self, problem: EngineProblem, device_name: str) -> list[Path]:
        stem = file_stem(problem.experts, problem.intermediate, self.device_slug(device_name), problem.dtype_name)
        block = ",block_shape=[{},{}]".format(*problem.block_shape) if problem.block_shape else ""
        return [Path(f"{stem}{block}.json")]

    def on_each_gpu(self, whole: Sizes, model: Model | None, split: Split, device: Device) -> list[Sizes]:
        from autotune.moe.model import on_each_gpu

        if split.ep > 1 and split.expert_tp > 1:
            raise SplitError("vLLM either slices every expert or gives each GPU whole ones, and never mixes the two")
        return on_each_gpu(whole, split)

    def asks_for(self, operation: Operation, layer: Sizes, server: Server) -> list[tuple[str, Sizes]]:
        if operation.name == "moe":
            return self.moe_asked(operation, layer, server)
        if layer.get("is_tower"):
            raise UnsupportedError("the vision tower", "vLLM keeps its own kernel for it.")
        if "latent" in layer and operation.name == "varlen":
            raise UnsupportedError("MLA's prompts", "vLLM keeps its own kernel for them.")
        if "latent" not in layer and layer.get("value_dim") not in (None, layer["head_dim"]):
            raise UnsupportedError("attention with narrower values", "vLLM keeps its own kernel for it.")
        cached = {**layer, "kv_dtype": layer.get("cache_dtype", layer["kv_dtype"])}  # its prompts read the cache too
        paged = {**cached, "page_size": page_size(cached, server)}
        # A draft model's steps, and those without a draft, have one query.
        counts = [1] if operation.name in ("varlen", "sparse-mla") else sorted({1, server.queries})
        shares = (operation.on_each_gpu({**paged, "queries": count}, server.split) for count in counts)
        return [(operation.name, sizes) for share in shares for sizes in share]

    def serve_command(self, server: Server) -> list[str]:
        split, given = server.split, server.given
        replicas = split.gpus // split.tp
        flags = {
            "--tensor-parallel-size": split.tp > 1 and split.tp,
            "--data-parallel-size": replicas > 1 and replicas,
            "--enable-expert-parallel": split.ep > 1,
            "--enable-eplb": split.redundant > 0,
            "--eplb-config.num_redundant_experts": split.redundant,
            "--dtype": {"bf16": "bfloat16", "fp16": "float16"}.get(given.get("dtype", "")),
            "--block-size": given.get("page_size"),
            "--kv-cache-dtype": given.get("kv_dtype") == "fp8" and "fp8",
            "--max-num-batched-tokens": given.get("max_tokens"),
            "--max-num-seqs": given.get("max_requests"),
            "--speculative-config": given.get("speculative_config"),
        }
        return ["vllm", "serve", server.model.to_load, *as_words(flags)]

    def name_fault(self, name: Name) -> str | None:
        if name.dtype == "nvfp4_emulation":
            raise InputError("vLLM reads this file for its emulation of NVFP4 on gfx950, a kernel that we cannot run.")
        if name.is_down and not (name.dtype == "fp8_w8a8" and name.block_shape):
            return "asks for a _down file only for block fp8"
        return super().name_fault(name)

    def entry_fault(self, entry: Entry, name: Name) -> str | None:
        if name.dtype not in ("int4_w4a16", "int8_w8a16"):
            return super().entry_fault(entry, name)
        # For grouped integers it fills in the tile's sizes, and launches another kernel.
        return (
            "USE_TMA is no key of its int4 kernel, and would crash the engine"
            if "USE_TMA" in entry and "4" in name.dtype
            else None
        )


VLLM = Vllm()
