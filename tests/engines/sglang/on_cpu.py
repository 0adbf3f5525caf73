"""Lets SGLang's MoE layer be built and run where `sglang-kernel`, its models' libraries or a GPU is lacking.

On a GPU its Triton runner is the real one, with SGLang's own JIT and Triton versions of the sort and the sum. Without
one, the runner's kernels are written out in PyTorch.
"""

import sys
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

import torch

from autotune.engines.sglang.engine import SGLANG
from tests.support import DEVICE

UNUSED = ("sglang.srt.hf_transformers", "sglang.srt.configs.hybrid_arch", "sglang.srt.layers.quantization.gguf")
OPTIONAL = ("dill", "jsonschema", "referencing", "uvicorn")


class Absent(ModuleType):
    """Any name can be imported from it, and none can be used."""

    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{self.__name__}.{name}")

    def __call__(self, *args, **named):
        raise ImportError(f"{self.__name__} is not installed")


class FindsAbsent:
    def __init__(self, package):
        self._package = package

    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if f"{name}.".startswith(f"{self._package}.") else None

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        pass


def plain_experts(hidden_states, w1, w2, topk_output, moe_runner_config, **others):
    shares, ids, _ = topk_output
    gate, up = torch.einsum("th,tkrh->tkr", hidden_states.float(), w1[ids.long()].float()).chunk(2, -1)
    rows = torch.nn.functional.silu(gate) * up * (shares * (ids >= 0))[..., None]
    result = torch.einsum("tkr,tkhr->th", rows, w2[ids.long()].float())
    return hidden_states.copy_(result * (moe_runner_config.routed_scaling_factor or 1))


def without_images():
    """SGLang's configs import libraries for images and tokenizers, and use them only for a request."""
    if lacking := [name for name in ("torchvision", "sentencepiece") if find_spec(name) is None]:
        import_module("sglang.srt.configs.utils").register_image_processor = lambda *classes: None
        sys.meta_path += map(FindsAbsent, lacking)


@cache
def stand_in(reads_configs=False):
    # Its layers import the configs and tokenizers of all its models, which takes long.
    lacking = [name for name in OPTIONAL if find_spec(name) is None]
    sys.meta_path[:0] = map(FindsAbsent, [*(() if reads_configs else UNUSED), *lacking])
    if reads_configs:
        without_images()
    if not isinstance(getattr(import_module("xgrammar").StructuralTag, "model_fields", None), dict):
        sys.modules["xgrammar"].StructuralTag = dict  # an empty stand-in is installed, and pydantic needs a type
    lacks_kernels = not DEVICE.is_interpreter and find_spec("sgl_kernel") is None
    if lacks_kernels:
        sys.meta_path.append(FindsAbsent("sgl_kernel"))
    runner = import_module("sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe")
    if DEVICE.is_interpreter:
        sys.meta_path.append(FindsAbsent("sgl_kernel"))
        type(SGLANG).plugin_obstacle = lambda self: None
        runner.fused_experts = plain_experts
        method = import_module("sglang.srt.layers.quantization.unquant").UnquantizedFusedMoEMethod
        method.forward_cpu = method.forward_native = method.forward_cuda
    elif lacks_kernels:
        from sglang.kernels.ops.moe.moe_align import moe_align_block_size

        import_module(f"{runner.__package__}.moe_align_block_size").sgl_moe_align_block_size = lambda *args: (
            moe_align_block_size(*args[:8])
        )
        runner.moe_sum_reduce = runner.moe_sum_reduce_triton


class WithStandIns(type(SGLANG)):
    """For the children of a comparison."""

    def load(self, *module, **options):
        stand_in()
        return super().load(*module, **options)
