"""Has a norm write fp8 rows for DeepGEMM, where vLLM would write 16-bit rows and quantise them in a further launch."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from autotune.engines.fallback import require_none
from autotune.engines.plugin import Plugin
from autotune.engines.vllm.graphs import INDUCTOR, nodes, rewriting
from autotune.engines.vllm.graphs.norms import norm_before
from autotune.engines.vllm.graphs.running import define, form_of, steps_of
from autotune.engines.vllm.loaded import after_loading
from autotune.engines.vllm.norm.hook import KERNEL
from autotune.engines.vllm.obstacles import require_plain_steps
from autotune.norm import op
from autotune.norm.kernel import NormCall
from autotune.norm.problem import FP8_GROUP
from autotune.runtime.calling import schema_of

_FEWEST = 32  # For fewer tokens vLLM has another kernel, which takes 16-bit rows.
# vLLM's ops, which exist only once it has imported their kernels, and the arguments that we give them.
_WHOLE, _PRODUCT = "dynamic_flashinfer_deepgemm_blockscale_gemm", "fp8_gemm_nt_op"
_ARGUMENTS = {
    _WHOLE: "input weight weight_scale group_size use_deep_gemm_e8m0",
    _PRODUCT: "q_input input_scale weight weight_scale output use_deep_gemm_e8m0",
}


def _require_known_ops() -> None:
    for name, known in _ARGUMENTS.items():
        taken = [each.name for each in getattr(torch.ops.vllm, name).default._schema.arguments]
        require_none({f"vLLM's {name} now takes ({', '.join(taken)})": taken != known.split()})


def _multiply(*values: Any) -> list[Tensor]:
    """Returns the product, and then the sum if the norm has a residual."""
    *fields, weight, weight_scale, first, last, form = values
    call = NormCall(*fields)
    has_powers = call.fp8_scales == "powers"
    if len(call.x) < _FEWEST:
        rows, *sums = steps_of(KERNEL, first, _FEWEST - 1, form).results(call._replace(fp8_scales=None))
        theirs = getattr(torch.ops.vllm, _WHOLE)
        return [theirs(rows, weight, weight_scale, FP8_GROUP, has_powers), *sums]
    rows, *sums, scales = steps_of(KERNEL, max(first, _FEWEST), last, (form, "fp8")).results(call)
    product = call.x.new_empty(len(rows), len(weight))
    getattr(torch.ops.vllm, _PRODUCT)(rows, scales.T, weight, weight_scale, product, has_powers)
    return [product, *sums]


def _fake(*values: Any) -> list[Tensor]:
    x, weight, has_sum = values[0], values[-5], NormCall(*values[:-5]).residual is not None
    return [x.new_empty(x.shape[0], len(weight)), *(x.new_empty(x.shape) for _ in range(has_sum))]


_SCHEMA = schema_of(NormCall, matrix=Tensor, matrix_scale=Tensor, first=int, last=int, form=str)
_MULTIPLY = define("vllm_norm_fp8_gemm", _SCHEMA, _multiply, _fake)


def _rewrite(piece: rewriting.Piece) -> None:
    for node in list(piece.graph.nodes):
        if not nodes.is_call(node, getattr(torch.ops.vllm, _WHOLE, _WHOLE)) or node.kwargs:
            continue
        _require_known_ops()
        x, weight, weight_scale, group, has_powers = node.args
        found = norm_before(x)
        if not found or list(nodes.consumers(found.normed)) != [node] or group != FP8_GROUP or piece.last < _FEWEST:
            continue
        call = found.call._replace(fp8_scales="powers" if has_powers else "exact")
        values = NormCall(*nodes.value_of(tuple(call)))
        if values.x.dtype == torch.bfloat16 and piece.is_ours(op.problem_of(values), INDUCTOR):
            tail = weight, weight_scale, piece.first, piece.last, form_of(values)
            product, *sums = nodes.add_results(node, _MULTIPLY, *call, *tail)
            for old, new in zip((node, found.summed), (product, *sums), strict=False):
                nodes.replace(old, new)


def _enter(plugin: Plugin, config: Any, model: Any) -> None:
    """Under tensor parallelism most norms are fused with an all-reduce, and no plan has the others."""
    if rewriting.is_compiled(config, model) and config.parallel_config.tensor_parallel_size == 1:
        require_plain_steps(config, plugin, "norm")
        rewriting.add_rewrite(plugin, config, "norm", _rewrite, "quantisation")


def install(plugin: Plugin) -> None:
    after_loading("Each norm's quantisation", partial(_enter, plugin))
