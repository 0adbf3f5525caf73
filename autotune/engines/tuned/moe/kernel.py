"""`autotune moe --engine`, and what the other commands need to know of the engines' MoE kernel."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from autotune.device import Device
from autotune.engines.engine import Engine
from autotune.engines.sglang import moe as in_sglang
from autotune.engines.sglang.engine import SGLANG
from autotune.engines.tuned.entries import Entry
from autotune.engines.tuned.files import tritons_fault
from autotune.engines.tuned.kernel import TunedKernel
from autotune.engines.tuned.moe.names import MoEName, parse_name
from autotune.engines.vllm import moe as in_vllm
from autotune.engines.vllm.engine import VLLM
from autotune.errors import InputError, UnsupportedError
from autotune.models.experts import has_experts
from autotune.models.files import Model
from autotune.models.split import Split
from autotune.moe.flags import MoEFlags
from autotune.moe.operation import MOE
from autotune.moe.shape import MoELayer
from autotune.planning.server import Server

if TYPE_CHECKING:
    from autotune.engines.tuned.moe.problem import EngineProblem
    from autotune.engines.tuned.moe.target import EngineTarget
    from autotune.target import Target

# For an estimate of shared memory, a format that we cannot tune counts as one with elements of the same sizes.
_ALIKE = {"int8_w8a8": "fp8", "fp8_w8a8": "fp8", "fp8_w8a16": "int8_w8a16"}


def problem_class(engine: Engine) -> "type[EngineProblem]":
    from autotune.engines.tuned.moe.sglang import SglangProblem
    from autotune.engines.tuned.moe.vllm import VllmProblem

    return {"vllm": VllmProblem, "sglang": SglangProblem}[engine.name]


def shares(
    engine: Engine, layers: Iterable[MoELayer | UnsupportedError], model: Model | None, split: Split, device: Device
) -> Iterator[MoELayer | UnsupportedError]:
    """Yields the distinct shares that the engine gives its GPUs of these whole layers."""
    for layer in layers:
        try:
            if isinstance(layer, UnsupportedError):
                yield layer
            elif engine.name == SGLANG.name:
                yield from in_sglang.on_each_gpu(layer, model, split, device)
            else:
                yield from in_vllm.on_each_gpu(layer, model, split)
        except UnsupportedError as error:
            yield error


class TunedMoE(TunedKernel[MoEFlags, MoELayer, MoEName]):
    name = "moe"
    layer_name = "MoE"
    warning = "Using default MoE config"
    name_start = r"E=\d{1,20},N=\d{1,20}"
    engines = (VLLM, SGLANG)
    flags = MoEFlags

    def layers(
        self, engine: Engine, model: Model | None, flags: MoEFlags, split: Split, device: Device
    ) -> Iterable[MoELayer | UnsupportedError]:
        return shares(engine, MOE.layers(model, flags), model, split, device)

    def layers_of(self, engine: Engine, server: Server) -> Iterable[MoELayer | UnsupportedError]:
        """The plan for our own kernel has given the notes on the model, so this gives none."""
        from autotune.moe.model import whole_layers

        flags = server.flags(MoEFlags)
        if flags.experts is None and not has_experts(server.model):
            return ()
        return shares(engine, whole_layers(server.model, flags), server.model, server.split, server.device)

    def target(self, engine: Engine, layer: MoELayer, flags: MoEFlags | None = None) -> "EngineTarget":
        from autotune.engines.tuned.moe.target import EngineTarget
        from autotune.moe.formats import FORMATS
        from autotune.moe.target import with_workload

        if layer.dtype in FORMATS and FORMATS[layer.dtype].is_packed:
            ours = f"drop --engine, or use autotune model --engine {engine.name}"
            what = f"{engine.title}'s own kernel for {layer.dtype} experts"
            raise UnsupportedError(what, f"it reads no tuned file for them. Tune ours: {ours}.")
        problem = problem_class(engine)(**{**vars(layer), "zero_points": False})
        return with_workload(EngineTarget(problem), flags)

    def our_target(self, layer: MoELayer, flags: MoEFlags) -> "Target":
        return MOE.target(MOE.problem_of(layer), flags)

    def parse_name(self, file_name: str) -> MoEName:
        return parse_name(file_name)

    def name_fault(self, name: MoEName, engine: Engine) -> str | None:
        return problem_class(engine).name_fault(name) or super().name_fault(name, engine)

    def named_layer(
        self, name: MoEName, engine: Engine, model: Model | None, flags: MoEFlags, split: Split
    ) -> MoELayer:
        from autotune.engines.tuned.moe.named_layer import named_layer

        if name.is_down and len(problem_class(engine).structures[0].keys) == 1:
            raise InputError(f"{engine.title} reads a _down file only on a path that we cannot time. Use --static.")
        return named_layer(name, problem_class(engine), model, flags, split.redundant)

    def stand_in(self, name: MoEName, engine: Engine) -> "EngineTarget":
        from autotune.moe.formats import FORMATS

        dtype = _ALIKE.get(name.dtype or "", name.dtype or "")
        if dtype not in FORMATS or FORMATS[dtype].is_packed:
            return self.target(engine, MoELayer())
        if not FORMATS[dtype].quantises_rows:
            return self.target(engine, MoELayer(dtype=dtype))
        scales = None if name.block_shape else "tensor"
        return self.target(engine, MoELayer(dtype=dtype, block_shape=name.block_shape, scales=scales))

    def entry_fault(self, entry: Entry, name: MoEName, engine: Engine, device_name: str) -> str | None:
        fault = tritons_fault(entry, name.dtype in ("fp8_w8a8", "int8_w8a8"), device_name)
        return fault or problem_class(engine).named_entry_fault(entry, name)
