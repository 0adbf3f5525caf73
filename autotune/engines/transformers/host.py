"""The problems that our plugin for transformers asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from autotune.attention.layers import AttentionLayer
from autotune.attention.operation import DECODE, MLA, VARLEN, Attention
from autotune.engines.integration import Integration, Library
from autotune.errors import UnsupportedError
from autotune.models.split import SplitError
from autotune.moe.operation import MOE, MoE
from autotune.moe.shape import MoELayer
from autotune.operation import Operation
from autotune.planning.server import Server
from autotune.problem import Problem


def _experts(operation: MoE, layer: MoELayer, server: Server) -> Sequence[Problem]:
    if layer.dtype not in ("bf16", "fp16", "fp8", "mxfp4"):
        raise UnsupportedError(
            f"our kernel for {layer.dtype} experts", "transformers does not keep them packed for us."
        )
    return operation.problems(layer, server.split)


def _attention(operation: Attention, layer: AttentionLayer, server: Server) -> Sequence[Problem]:
    """Its cache is dense, of the model's own type, and holds latent attention's keys expanded."""
    dense = replace(layer, page_size=1, kv_dtype=None, queries=None, skips_cache=False)
    if operation is VARLEN:
        return VARLEN.problems(dense, server.split)
    # The block table that we make for a decode step lists only the keys that are seen, so it needs no window.
    return DECODE.problems(replace(dense, window=None), server.split)


class Transformers(Library):
    name = title = "transformers"
    integrations = (Integration([MOE], _experts), Integration([DECODE, MLA, VARLEN], _attention))

    def asks_for(self, operation: Operation[Any, Any], layer: Any, server: Server) -> Sequence[Problem]:
        if server.split.gpus > 1:
            raise SplitError("transformers keeps its own kernels for layers that are split over GPUs")
        return super().asks_for(operation, layer, server)

    def how_to_start(self, server: Server, environment: Mapping[str, str], flags: Sequence[str]) -> str:
        settings = [f"os.environ[{name!r}] = {value!r}" for name, value in environment.items()]
        ours = 'experts_implementation="autotune", attn_implementation="autotune"'
        load = f'model = AutoModelForCausalLM.from_pretrained({server.model.to_load!r}, device_map="cuda", {ours})'
        return "; ".join([*settings, "autotune.enable_transformers()", load])


TRANSFORMERS = Transformers()
