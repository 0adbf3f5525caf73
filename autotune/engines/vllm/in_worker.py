"""What `autotune bench` and `autotune profile` need inside vLLM's workers, which import this before the model."""

from functools import partial
from typing import Any

from vllm.model_executor.layers.fused_moe import GateLinear
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from autotune.engines.vllm.step_costs import step_costs
from autotune.engines.watching import Watcher
from autotune.engines.whole import listen, randomise
from autotune.runtime.checks import FP8

LOAD_FORMAT = "autotune_random"
_ROUTER_GAIN = 3.0
_said = listen()


def _sharpen_routers(model: Any) -> None:
    """They choose the same experts, but give the last ones, which rounding often changes, a small share.

    That is for a softmax only. A sigmoid's best scores would all round to 1.
    """
    if all(getattr(each, "scoring_func", "softmax") == "softmax" for each in model.modules()):
        for each in model.modules():
            if isinstance(each, GateLinear) and each.weight.dtype not in FP8:
                each.weight.data.mul_(_ROUTER_GAIN)


@register_model_loader(LOAD_FORMAT)
class RandomWeights(DummyModelLoader):
    def load_weights(self, model: Any, model_config: Any) -> None:
        randomise(model, partial(super().load_weights, model, model_config))
        if model_config.is_hybrid:  # recurrent layers amplify a changed expert until right kernels disagree
            _sharpen_routers(model)


class Extension:
    """Its methods become the worker's."""

    def autotune_room_tokens(self: Any) -> int:
        return self.cache_config.num_gpu_blocks * self.cache_config.block_size

    def autotune_said(self) -> list[str]:
        return _said()

    def autotune_watch(self: Any, method: str, *args: Any) -> Any:
        if not hasattr(self, "_autotune_watcher"):
            self._autotune_watcher = Watcher(partial(step_costs, self.get_model()))
        return getattr(self._autotune_watcher, method)(*args)
