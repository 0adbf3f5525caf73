"""Lets vLLM choose its own method for an MoE layer, and then puts our kernel into that method where it wins."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import wrapt
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from autotune.engines.choosing import takes_layer
from autotune.engines.fallback import falling_back, require_none
from autotune.engines.plugin import Plugin
from autotune.engines.steps import Part
from autotune.engines.vllm import registries
from autotune.engines.vllm.moe import packed
from autotune.engines.vllm.moe.experts import ExpertSteps, graph_scratch_bytes, taking_turns
from autotune.engines.vllm.moe.problem import backend_of, problem_of

SAME_LAYOUT = ("TRITON", "VLLM_CUTLASS")  # The other back ends rearrange the weights or their scales.


def _share_experts(plugin: Plugin, method: Any, part: Part, moe_config: Any) -> None:
    method.experts_cls = taking_turns(method.experts_cls, plugin, part, graph_scratch_bytes(part, moe_config))


def _with_ours(plugin: Plugin, method: Any, moe_config: Any, on_triton: Callable[[], Any]) -> Any:
    """Returns the method that is to serve the layer. `on_triton` makes the one for vLLM's Triton back end."""
    require_none({"you named its back end": moe_config.moe_backend != "auto"})
    problem = problem_of(moe_config, method)
    default = backend_of(method)
    largest = moe_config.max_num_tokens * moe_config.moe_parallel_config.dp_size
    part = Part(plugin.choice(problem, default), largest)
    if default in SAME_LAYOUT and not problem.format.is_packed:
        part.choice.announce(largest)
        if part.choice.ever_wins(largest):
            _share_experts(plugin, method, part, moe_config)
    elif takes_layer([part]):
        whole = Part(plugin.choice(problem, default, is_forced=True), largest)
        whole.choice.keep_quiet()
        if problem.format.is_packed:
            packed.take(plugin, method, whole, moe_config)
        else:
            method = on_triton()
            _share_experts(plugin, method, whole, moe_config)
        registries.compile_apart(plugin)
    return method


class _Experts:
    """A mixin for vLLM's `RoutedExperts`."""

    autotune_plugin: ClassVar[Plugin]

    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        choose = partial(super()._get_quant_method, prefix, quant_config, moe_config)  # type: ignore[misc]
        settings = vars(moe_config)  # A method may change these as it is made.
        untouched = dict(settings)
        method = choose()
        for_theirs = dict(settings)

        def on_triton() -> Any:
            settings.update(untouched, moe_backend="triton")
            return choose()

        with falling_back(ExpertSteps.title, "vLLM"):
            return _with_ours(self.autotune_plugin, method, moe_config, on_triton)
        settings.update(for_theirs)
        return method


def install(plugin: Plugin) -> None:
    def extend_gpt_oss(module: Any) -> None:
        with falling_back("gpt-oss's MoE layer", "vLLM"):
            registries.extend_layer(module.GptOssRoutedExperts, _Experts, plugin)

    registries.extend_layer(RoutedExperts, _Experts, plugin)
    # gpt-oss has a class of its own, to load its weights. Importing a model here could start CUDA too early.
    wrapt.register_post_import_hook(extend_gpt_oss, "vllm.model_executor.models.gpt_oss")
