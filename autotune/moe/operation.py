"""`autotune moe`, and what the other commands need to know of the MoE layer."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from autotune.device import Device
from autotune.errors import UnsupportedError
from autotune.models.experts import has_experts, unknown_experts
from autotune.models.files import Model
from autotune.models.split import Split
from autotune.moe.flags import MoEFlags
from autotune.moe.shape import MoELayer
from autotune.operation import Operation
from autotune.problem import Config, Problem

if TYPE_CHECKING:
    from autotune.moe.problem import MoEProblem
    from autotune.moe.target import MoETarget


def _require_ours(layer: MoELayer) -> None:
    from autotune.moe.formats import FORMATS, INT4_NAMES
    from autotune.moe.problem import MoEProblem

    if layer.dtype in FORMATS and layer.dtype not in (*MoEProblem.dtypes, *INT4_NAMES):
        fix = "our kernel cannot run them. Tune the engine's own kernel: add --engine vllm or sglang."
        raise UnsupportedError(f"{layer.dtype} experts", fix)


class MoE(Operation[MoEFlags, MoELayer]):
    name = "moe"
    layer_name = "the MoE layer"
    function = "fused_moe"
    flags = MoEFlags
    model_flags = (
        *("experts", "hidden", "intermediate", "topk", "dtype", "per_channel_quant", "routing"),
        *("activation", "swiglu_limit", "shared_experts", "disable_shared_experts_fusion"),
    )
    has_run: ClassVar = {"sm_90": ("bf16", "fp16", "fp8", "mxfp4", "nvfp4", "int4", "4 bits by fp8")}

    @property
    def problem(self) -> type[Problem]:
        from autotune.moe.problem import MoEProblem

        return MoEProblem

    def samples(self) -> Mapping[Problem, Sequence[int]]:
        from autotune.moe.problem import MoEProblem

        return {
            MoEProblem(8, 4096, 3584, 2, "bf16"): (1, 64, 128, 4096),
            MoEProblem(128, 2048, 768, 2, "fp16", activation="swigluoai", bias=True): (1, 64),
            MoEProblem(dtype="fp8"): (1, 8, 64, 1024, 4096),
            MoEProblem(32, 2880, 736, 2, "mxfp4", activation="swigluoai", bias=True): (1, 64, 4096),
            MoEProblem(128, 2688, 1856, 2, "nvfp4", ungated=True, input_dtype="fp16"): (1, 64),
            MoEProblem(128, 2048, 768, 2, "int4", zero_points=True): (1, 64),
            MoEProblem(32, 2048, 768, 2, "nvfp4", activation_dtype="fp8"): (1024,),
        }

    def layers(self, model: Model | None, flags: MoEFlags) -> Iterable[MoELayer | UnsupportedError]:
        from autotune.moe.model import planned_layers

        return [MoELayer(**flags.layer_fields())] if model is None else planned_layers(model, flags)

    def layers_in(self, model: Model, flags: MoEFlags) -> Iterable[MoELayer | UnsupportedError]:
        if flags.experts is not None or has_experts(model):
            return self.layers(model, flags)
        return filter(None, [unknown_experts(model)])

    def problems(self, layer: MoELayer, split: Split) -> Sequence[Problem]:
        from autotune.moe.model import on_each_gpu

        _require_ours(layer)  # Otherwise a split that does not suit them would end a whole model's plan.
        return [self.problem_of(share) for share in on_each_gpu(layer, split)]

    def problem_of(self, share: MoELayer) -> "MoEProblem":
        from autotune.moe.problem import MoEProblem

        _require_ours(share)
        return MoEProblem(**{name: value for name, value in vars(share).items() if name != "shared_experts"})

    def target(self, problem: Any, flags: MoEFlags | None = None) -> "MoETarget":
        from autotune.moe.target import MoETarget, with_workload

        return with_workload(MoETarget(problem), flags)

    def shared_bytes(self, problem: Any, config: Config, device: Device) -> int:
        from autotune.moe import limits

        return limits.shared_bytes(problem, config, device)


MOE = MoE()
