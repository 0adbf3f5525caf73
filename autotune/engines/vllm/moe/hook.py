"""Lets vLLM choose its own method for an MoE layer, and then puts our kernel into that method where it wins."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import wrapt
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from autotune.engines.choosing import takes_layer
from autotune.engines.fallback import falling_back, require_none
from autotune.engines.plugin import Plugin
from autotune.engines.steps import Part, starts
from autotune.engines.vllm import registries
from autotune.engines.vllm.agreement import all_agree
from autotune.engines.vllm.moe import packed
from autotune.engines.vllm.moe.experts import (
    ExpertSteps,
    gathers_rows,
    graph_scratch_bytes,
    shared_layout,
    taking_turns,
)
from autotune.engines.vllm.moe.problem import backend_of, problem_of
from autotune.engines.vllm.obstacles import require_free_layout, require_resident_weights
from autotune.moe.problem import MoEProblem

_SEND_16_BITS = ("MARLIN", "HUMMING", "TRITON")  # how the names of such back ends for 4-bit weights begin


def _share_experts(plugin: Plugin, method: Any, part: Part, moe_config: Any, layout: str) -> None:
    method.experts_cls = taking_turns(method.experts_cls, plugin, part, graph_scratch_bytes(part, moe_config), layout)


def _require_replaceable(config: Any, moe_config: Any, problem: MoEProblem, default: str) -> None:
    require_free_layout(config)
    sends_more = gathers_rows(moe_config) and problem.format.is_packed and not default.startswith(_SEND_16_BITS)
    may_fuse_its_sum = "TRTLLM" in default and config.parallel_config.tensor_parallel_size > 1
    require_none(
        {
            f"ours would send wider rows between GPUs than {default}": sends_more,
            f"{default} may fuse its sum with the all-reduce, which no comparison times": may_fuse_its_sum,
        }
    )


def _with_ours(plugin: Plugin, name: str, method: Any, moe_config: Any, on_triton: Callable[[], Any]) -> Any:
    """Returns the method that is to serve the layer. `on_triton` makes the one for vLLM's Triton back end."""
    config = get_current_vllm_config()
    require_resident_weights(config)
    problem = problem_of(moe_config, method)
    default = backend_of(method)
    largest = moe_config.max_num_tokens * moe_config.moe_parallel_config.dp_size
    part = Part(plugin.choice(problem, default), largest)
    if layout := shared_layout(problem, default):
        part.choice.announce(largest)
        if part.choice.ever_wins(largest):
            _share_experts(plugin, method, part, moe_config, layout)
        return method

    _require_replaceable(config, moe_config, problem, default)
    if not takes_layer([part]):
        return method
    whole = Part(plugin.choice(problem, default, is_forced=True), largest)
    whole.choice.keep_quiet()
    if not problem.format.is_packed:
        method = on_triton()
        _share_experts(plugin, method, whole, moe_config, "plain")
    elif not starts(plugin, whole, partial(packed.warm_up, problem, moe_config)):
        return method
    require_none({"another rank does not take ours for it": not all_agree(name, True)})
    if problem.format.is_packed:
        packed.take(method, whole, moe_config)
    registries.compile_apart(plugin, name, default)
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
            try:
                return _with_ours(self.autotune_plugin, prefix, method, moe_config, on_triton)
            finally:
                all_agree(prefix, False)  # If this rank has not voted, the others need not wait for it.
        settings.update(for_theirs)
        return method


def install(plugin: Plugin) -> None:
    def extend_gpt_oss(module: Any) -> None:
        with falling_back("gpt-oss's MoE layer", "vLLM"):
            registries.extend_layer(module.GptOssRoutedExperts, _Experts, plugin)

    registries.extend_layer(RoutedExperts, _Experts, plugin)
    # gpt-oss has a class of its own, to load its weights. Importing a model here could start CUDA too early.
    wrapt.register_post_import_hook(extend_gpt_oss, "vllm.model_executor.models.gpt_oss")
