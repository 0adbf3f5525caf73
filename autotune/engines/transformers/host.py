"""The problems that our plugin for transformers asks for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from autotune.attention.model import on_one_gpu
from autotune.engines.host import Host, Server
from autotune.errors import UnsupportedError
from autotune.models.split import Sizes, SplitError
from autotune.operation import Operation


class Transformers(Host):
    name = title = "transformers"

    def asks_for(self, operation: Operation, layer: Sizes, server: Server) -> list[tuple[str, Sizes]]:
        if server.split.gpus > 1:
            raise SplitError("transformers keeps its own kernels for layers that are split over GPUs")
        if operation.name == "moe":
            if layer["dtype"] not in ("bf16", "fp16", "fp8", "mxfp4"):
                raise UnsupportedError(
                    f"our kernel for {layer['dtype']} experts", "transformers does not keep them packed for us."
                )
            return [("moe", sizes) for sizes in operation.on_each_gpu(layer, server.split)]
        if operation.name == "sparse-mla":
            raise UnsupportedError("sparse attention", "transformers keeps its own kernel for it.")
        # Its cache is dense, of the model's own type, and holds latent attention's keys expanded.
        sizes = {**on_one_gpu(layer, server.split), "page_size": 1, "kv_dtype": None, "queries": None}
        if operation.name == "varlen":
            return [("varlen", sizes)]
        return [("decode", {**sizes, "window": None})]  # its block table lists only the keys that are seen

    def how_to_start(self, server: Server, environment: Mapping[str, str], flags: Sequence[str]) -> str:
        settings = [f"os.environ[{name!r}] = {value!r}" for name, value in environment.items()]
        ours = 'experts_implementation="autotune", attn_implementation="autotune"'
        load = f'model = AutoModelForCausalLM.from_pretrained({server.model.to_load!r}, device_map="cuda", {ours})'
        return "; ".join([*settings, "autotune.enable_transformers()", load])


TRANSFORMERS = Transformers()
