"""vLLM's names, its command line, and its integrations."""

import re
from typing import ClassVar

from autotune.engines.engine import Engine, as_words
from autotune.engines.line_flags import THEIR_HALVES
from autotune.engines.status import is_on
from autotune.engines.vllm import activation, attention, delta, mla, moe, norm, projection, rotary, routing, sparse_mla
from autotune.engines.vllm import line as lines
from autotune.engines.vllm.needs import CENSUS, REPORTING
from autotune.planning.server import Server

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
    name = "vllm"
    title = "vLLM"
    oldest = "0.35"
    switch = "AUTOTUNE_VLLM"
    variable = "VLLM_TUNED_CONFIG_FOLDER"
    log_signs = r"/model_executor/"
    quiet: ClassVar = {"VLLM_LOGGING_LEVEL": "ERROR"}  # It logs to stdout, where our results go.
    usual_limits: ClassVar = {"tokens": 8192, "requests": 512}  # Its steps reach twice these, as a bucket does.
    slow_to_build = ("DEEPGEMM", "FLASHINFER", "FLEX_ATTENTION", "HUMMING")
    whole = "autotune.engines.vllm.whole"
    modules = lines.MODULES
    libraries = ("flashinfer-python", "deep-gemm", "humming-kernels")
    read = staticmethod(lines.read)
    integrations = (
        moe.INTEGRATION,
        attention.INTEGRATION,
        mla.INTEGRATION,
        sparse_mla.INTEGRATION,
        projection.INTEGRATION,
        norm.INTEGRATION,
        rotary.INTEGRATION,
        routing.INTEGRATION,
        activation.INTEGRATION,
        delta.INTEGRATION,
    )
    common_hooks = (CENSUS, REPORTING)

    def device_slug(self, device_name: str) -> str:
        slug = re.sub(r"[\s/]+", "_", device_name)
        if "H200" in slug.split("_"):
            return "NVIDIA_H200"
        return next((name for words, name in _AMD_NAMES.items() if re.search(rf"(^|_){words}(_|$)", slug)), slug)

    def plugin_obstacle(self) -> str | None:
        if is_on("VLLM_BATCH_INVARIANT"):
            return "VLLM_BATCH_INVARIANT is set, and with our kernels a token's bits may depend on its batch"
        from vllm.platforms import current_platform

        return None if current_platform.is_cuda() else "this is no NVIDIA GPU"

    def serve_command(self, server: Server) -> list[str]:
        split = server.split
        flags = {
            "--tensor-parallel-size": split.tp > 1 and split.tp,
            "--data-parallel-size": split.replicas > 1 and split.replicas,
            "--enable-expert-parallel": split.ep > 1,
            "--enable-eplb": split.redundant > 0,
            "--eplb-config.num_redundant_experts": split.redundant,
            "--dtype": THEIR_HALVES.get(server.dtype or ""),
            "--quantization": server.quantization,
            "--block-size": server.page_size,
            "--kv-cache-dtype": server.kv_dtype == "fp8" and "fp8",
            "--max-num-batched-tokens": server.max_tokens,
            "--max-num-seqs": server.max_requests,
            "--speculative-config": server.speculative_config,
        }
        return ["vllm", "serve", server.model.to_load, *as_words(flags)]


VLLM = Vllm()
