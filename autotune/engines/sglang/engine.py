"""SGLang's names, its command line, and its integrations."""

from typing import ClassVar

from autotune.engines.engine import Engine, as_words
from autotune.engines.line_flags import THEIR_HALVES
from autotune.engines.sglang import attention, moe, norm, projection, routing
from autotune.engines.sglang import line as lines
from autotune.engines.sglang.needs import REPORTING
from autotune.engines.sglang.split import as_it_counts
from autotune.planning.server import Server


class Sglang(Engine):
    name = "sglang"
    title = "SGLang"
    oldest = "1.0"
    switch = "AUTOTUNE_SGLANG"
    variable = "SGLANG_MOE_CONFIG_DIR"
    variable_hides_shipped = True
    log_signs = r"MoEkernelconfig|DownMoE|/srt/|/ops/gemm/|triton_\d+_\d+_\d+/|per_channel_quant"
    usual_limits: ClassVar = {"tokens": 8192}
    slow_to_build = ("DEEP_GEMM", "FLASHINFER", "HUMMING")
    whole = "autotune.engines.sglang.whole"
    modules = lines.MODULES
    libraries = ("flashinfer-python", "sglang-kernel", "sgl-deep-gemm")
    read = staticmethod(lines.read)
    integrations = (
        moe.INTEGRATION,
        attention.INTEGRATION,
        projection.INTEGRATION,
        norm.INTEGRATION,
        routing.INTEGRATION,
    )
    common_hooks = (REPORTING,)

    def device_slug(self, device_name: str) -> str:
        return device_name.replace(" ", "_")

    def plugin_obstacle(self) -> str | None:
        import torch

        return None if torch.version.cuda else "this is no NVIDIA GPU"

    def serve_command(self, server: Server) -> list[str]:
        split = as_it_counts(server.split)
        gpus = max(split.tp, split.ep)
        flags = {
            "--tp-size": gpus > 1 and gpus,
            "--dp-size": split.dp > 1 and split.dp,
            "--ep-size": split.ep > 1 and split.ep,
            "--ep-num-redundant-experts": split.redundant,
            "--disable-shared-experts-fusion": not server.fuses_shared_experts,
            "--dtype": THEIR_HALVES.get(server.dtype or ""),
            "--quantization": server.quantization,
            "--kv-cache-dtype": server.kv_dtype == "fp8" and "fp8_e4m3",
            "--page-size": server.page_size,
            "--chunked-prefill-size": server.max_tokens,
            "--max-running-requests": server.max_requests,
        }
        return ["python", "-m", "sglang.launch_server", "--model-path", server.model.to_load, *as_words(flags)]


SGLANG = Sglang()
