"""Our kernel in place of vLLM's for 4-bit experts. All of its back ends repack them, so ours takes a whole layer."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.v1.worker.workspace import current_workspace_manager

from autotune import device as devices
from autotune.engines.fallback import require_none
from autotune.engines.plugin import Plugin
from autotune.engines.steps import Part, starts
from autotune.engines.vllm.moe.experts import graph_scratch_bytes
from autotune.models.quantisation import ExpertFormat
from autotune.moe.experts import Experts, experts_of
from autotune.moe.formats.checkpoints import zeros_by_row
from autotune.moe.inputs import make_inputs
from autotune.moe.problem import MoEProblem
from autotune.runtime.launching import Lending
from autotune.runtime.warmup import warm_sizes
from autotune.target import Case, Site

Named = dict[str, Any]


class Layout(NamedTuple):
    """How one of vLLM's methods holds a checkpoint before it repacks it."""

    dtype: str  # as `Experts` takes it
    names: Named  # for each suffix of an argument of `Experts`, what follows "w13_" or "w2_" in a parameter's name
    integers: Callable[[Any], tuple[int, int, bool]] | None = None  # a method's bits, group, and if it has zeros


def _compressed(method: Any) -> tuple[int, int, bool]:
    return method.num_bits, method.group_size, not method.symmetric


def _auto(has_zeros: Callable[[Any], bool]) -> Callable[[Any], tuple[int, int, bool]]:
    def integers(method: Any) -> tuple[int, int, bool]:
        given = method.quant_config
        require_none({"its checkpoint has desc_act": getattr(given, "desc_act", False)})
        return given.weight_bits, given.group_size, has_zeros(given)

    return integers


_PLAIN = {"": "weight", "_scale": "weight_scale"}
_COMPRESSED = {"": "weight_packed", "_scale": "weight_scale"}
_AUTO = {"": "qweight", "_scale": "scales", "_zero": "qzeros"}
# By exact name, since a subclass may add a step that we would drop.
LAYOUTS = {
    "GptOssMxfp4MoEMethod": Layout("mxfp4", _PLAIN),
    "Mxfp4MoEMethod": Layout("mxfp4", _PLAIN),
    "CompressedTensorsW4A4Mxfp4MoEMethod": Layout("mxfp4", _COMPRESSED),
    "CompressedTensorsW4A8Mxfp4MoEMethod": Layout("mxfp4", _COMPRESSED),
    "ModelOptNvFp4FusedMoE": Layout("nvfp4", {**_PLAIN, "_global_scale": "weight_scale_2"}),
    "CompressedTensorsW4A4Nvfp4MoEMethod": Layout("nvfp4", {**_COMPRESSED, "_global_scale": "weight_global_scale"}),
    "CompressedTensorsWNA16MoEMethod": Layout("int4", {**_COMPRESSED, "_zero": "weight_zero_point"}, _compressed),
    "MoeWNA16Method": Layout("int4", _AUTO, _auto(lambda given: given.has_zp)),
    "AutoGPTQMoEMethod": Layout("gptq", _AUTO, _auto(lambda given: not given.is_sym)),
    "AutoAWQMoEMethod": Layout("awq", _AUTO, _auto(lambda given: given.zero_point)),
}


def is_interleaved(layer: Any) -> bool:
    """Only gpt-oss has this activation, and vLLM's back ends for it know its constants by heart."""
    return bool(layer.activation.value == "swigluoai")


def format_of(layer: Any, method: Any) -> ExpertFormat:
    layout = LAYOUTS[type(method).__name__]
    require_none({"its experts move between GPUs (EPLB)": layer.moe_parallel_config.enable_eplb})
    if layout.integers is None:
        require_none({"its scales are compressed": getattr(method, "csf_scales", False)})
        return ExpertFormat(layout.dtype)
    bits, group, has_zeros = layout.integers(method)
    require_none({f"its weights have {bits} bits": bits != 4, "its weights have no groups": group < 1})
    return ExpertFormat("int4", group_size=group, zero_points=bool(has_zeros))


def _arguments(layer: Any, layout: Layout, problem: MoEProblem) -> Named:
    found = {}
    for ours, theirs in (("w1", "w13"), ("w2", "w2")):
        for suffix, name in {**layout.names, "_bias": "bias"}.items():
            if not {"_zero": problem.zero_points, "_bias": problem.bias}.get(suffix, True):
                continue
            values = getattr(layer, f"{theirs}_{name}").data
            if name == "weight_global_scale":  # compressed-tensors divides by it
                values = 1 / values
            elif suffix == "_zero" and layout.dtype == "int4":
                values = zeros_by_row(values)
            elif suffix == "_scale" and layout.dtype == "nvfp4":  # only dummy weights have signs there
                values.view(torch.uint8).bitwise_and_(0x7F)
            found[ours + suffix] = values
    return found


class Replacing(FusedMoEMethodBase):
    """Stands before one of vLLM's methods, which still makes the parameters and loads a checkpoint into them."""

    autotune_part: ClassVar[Part]
    is_interleaved: ClassVar[bool]
    scratch_bytes: ClassVar[int]
    is_monolithic = skip_forward_padding = has_unpadded_output = supports_pre_processed_weights = False
    topk_indices_dtype = torch.int32

    def maybe_roundup_sizes(self: Any, *sizes: Any, **named: Any) -> tuple[int, int]:
        return self.autotune_part.choice.problem.hidden, self.autotune_part.choice.problem.intermediate

    def create_weights(self, layer: Any, *sizes: Any, **named: Any) -> None:
        super().create_weights(layer, *sizes, **named)
        for parameter in layer.parameters(recurse=False):
            if parameter.ndim == 3:  # a loader leaves a shard's padding as it finds it
                parameter.data.view(torch.uint8).zero_()

    def process_weights_after_loading(self: Any, layer: Any) -> None:
        layout, problem = LAYOUTS[type(self).__name__], self.autotune_part.choice.problem
        layer.autotune_experts = Experts(
            **_arguments(layer, layout, problem),
            dtype=layout.dtype,
            activation=problem.activation_function,
            interleaved=self.is_interleaved,
            weight_on_input=layer.apply_router_weight_on_input,
        )
        for name, parameter in layer.named_parameters(recurse=False):
            if name.startswith(("w13_", "w2_")):  # our module now holds all that is needed of them
                parameter.data = parameter.new_empty(0)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Any,
    ) -> Tensor:
        size = self.scratch_bytes
        with Lending(current_workspace_manager().get_simultaneous(((size,), torch.uint8))[0] if size else None):
            return layer.autotune_experts(x, topk_weights, topk_ids, layer.expert_map)


@cache
def _replacing(theirs: type, part: Part, is_interleaved: bool, scratch_bytes: int) -> type:
    """The subclass keeps vLLM's name, by which its loader knows how to load."""
    members = {"autotune_part": part, "is_interleaved": is_interleaved, "scratch_bytes": scratch_bytes}
    return type(theirs.__name__, (Replacing, theirs), members)


def take(plugin: Plugin, method: Any, part: Part, moe_config: Any) -> None:
    """Ours is first run on blank weights. Once the parameters have our sizes, there is no way back to vLLM's."""
    problem = part.choice.problem
    assert isinstance(problem, MoEProblem)
    interleaved = is_interleaved(moe_config)

    def warm_up(sizes: Sequence[int]) -> None:
        device = devices.select()
        shapes = make_inputs(problem, Case(1, "uniform"), Site(device, torch.device("meta")))
        args = tree_map_only(Tensor, lambda meta: torch.zeros_like(meta, device=device.torch_name), shapes)
        step = {name: getattr(args, name) for name in ("x", "topk_weights", "topk_ids", "expert_map")}
        warm_sizes(experts_of(problem, args, interleaved=interleaved), sizes, step)

    if starts(plugin, part, warm_up):
        theirs: type = type(method)
        method.__class__ = _replacing(theirs, part, interleaved, graph_scratch_bytes(part, moe_config))
