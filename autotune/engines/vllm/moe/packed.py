"""Our kernel as the experts of one of vLLM's 4-bit methods. All of its back ends repack, so ours takes a whole layer.

The method still makes the parameters and loads them, and our repacked weights go back into those parameters. vLLM's own
kernel object then dispatches each step. So reloading and the exchange between GPUs work as with any of its back ends.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.utils import replace_parameter

from autotune import device as devices
from autotune.engines.steps import Part
from autotune.engines.vllm.moe import layouts, summing
from autotune.engines.vllm.moe.experts import graph_scratch_bytes, router_weights
from autotune.moe.experts import Experts, experts_of, mix_prepared
from autotune.moe.inputs import make_inputs
from autotune.moe.problem import MoEProblem
from autotune.runtime.launching import Lending
from autotune.runtime.warmup import warm_sizes
from autotune.target import Case, Site


def _is_settled(*asked: Any) -> bool:
    """vLLM asks its own classes what they support, to choose among them. Ours has been chosen already."""
    return True


class PackedExperts(FusedMoEExpertsModular):
    autotune_part: ClassVar[Part]
    scratch_bytes: ClassVar[int]
    expects_unquantized_inputs = True
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = staticmethod(_is_settled)
    _supports_activation = _supports_parallel_config = staticmethod(_is_settled)

    def __init__(self, moe_config: Any, quant_config: Any, layer: Any, form: str, names: dict[str, str]) -> None:
        super().__init__(moe_config, quant_config)
        self._layer = layer
        self._form = form
        self._names = names

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def moe_problem_size(self, a1: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor) -> tuple[int, ...]:
        return len(w1), len(a1), 0, a1.shape[1], topk_ids.shape[1]

    def workspace_shapes(self, M: int, N: int, K: int, *others: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (self.scratch_bytes // 2,), (M, K)  # The workspace holds 16-bit values.

    def apply(self, **step: Any) -> None:
        # The parameters are looked up at each step, since a reload puts other objects under their names for a while.
        held = {ours: self._layer._parameters[theirs] for ours, theirs in self._names.items()}
        rows = step["hidden_states"], router_weights(step), step["topk_ids"], step["expert_map"]
        with Lending(step["workspace2"]), summing.finishing(step["output"]) as terms:
            mix_prepared(self._form, held, *rows, step["output"], **terms)


class _Method(FusedMoEMethodBase):
    """A mixin for one of vLLM's 4-bit methods. It overrides only what depends on the back end."""

    experts_cls: type[PackedExperts]
    is_monolithic = skip_forward_padding = has_unpadded_output = supports_pre_processed_weights = False

    def maybe_roundup_sizes(self: Any, hidden: int, intermediate: int, *others: Any) -> tuple[int, int]:
        """Only gpt-oss's loader needs padding: it gives each GPU whole groups."""
        problem = self.experts_cls.autotune_part.choice.problem
        return hidden, problem.intermediate if layouts.is_interleaved(self.moe) else intermediate

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return FUSED_MOE_UNQUANTIZED_CONFIG  # This tells vLLM to leave the rows in 16 bits.

    def process_weights_after_loading(self: Any, layer: Any) -> None:
        layout = layouts.LAYOUTS[type(self).__name__]
        problem = self.experts_cls.autotune_part.choice.problem
        form, repacked = Experts(
            **layouts.loaded_arguments(layer, layout, problem),
            dtype=layout.dtype,
            activation=problem.activation_function,
            activation_dtype=problem.activation_dtype,
            interleaved=layouts.is_interleaved(self.moe),
        ).prepared()
        names = {ours: theirs for ours, theirs in layouts.parameter_names(layout).items() if ours in repacked}
        for ours, theirs in names.items():
            replace_parameter(layer, theirs, repacked[ours])
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        self.moe_kernel = make_moe_kernel(
            self.moe_quant_config,
            self.moe,
            self.experts_cls,
            layer._expert_routing_tables(),
            experts_kwargs={"layer": layer, "form": form, "names": names},
        )
        self._weight_names = names["w1"], names["w2"]

    def apply(
        self: Any,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Any,
    ) -> Tensor:
        return self.moe_kernel.apply(
            x,
            *(layer._parameters[name] for name in self._weight_names),
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )


@cache
def _with_our_back_end(theirs: type) -> type:
    """The subclass keeps vLLM's name, by which its loader knows how to load."""
    return type(theirs.__name__, (_Method, theirs), {})


def warm_up(problem: MoEProblem, moe_config: Any, sizes: Sequence[int]) -> None:
    """Runs ours on blank weights. Once the parameters have our sizes, there is no way back to vLLM's back end."""
    device = devices.select()
    shapes = make_inputs(problem, Case(1, "uniform"), Site(device, torch.device("meta")))
    args = tree_map_only(Tensor, lambda meta: torch.zeros_like(meta, device=device.torch_name), shapes)
    step = {name: getattr(args, name) for name in ("x", "topk_weights", "topk_ids", "expert_map")}
    warm_sizes(experts_of(problem, args, interleaved=layouts.is_interleaved(moe_config)), sizes, step)


def take(method: Any, part: Part, moe_config: Any) -> None:
    theirs: type = type(method)
    members = {"autotune_part": part, "scratch_bytes": graph_scratch_bytes(part, moe_config)}
    method.__class__ = _with_our_back_end(theirs)
    method.experts_cls = type("AutotunedPackedExperts", (PackedExperts,), members)
