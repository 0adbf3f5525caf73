"""Puts our projections into a compiled graph, each with the norm before it where that was faster too."""

from autotune.engines.vllm.graphs import nodes
from autotune.engines.vllm.graphs.norms import norm_before
from autotune.engines.vllm.graphs.offers import offers_in
from autotune.engines.vllm.graphs.rewriting import Piece
from autotune.engines.vllm.graphs.running import Kernel, define_kernel, form_of
from autotune.projection import op
from autotune.projection.kernels.matrix import LinearCall, results_of, with_norm
from autotune.projection.target import reference

_KERNEL = Kernel(op.any_linear, op.run, op.problem_of, results_of, lambda call: reference(op.problem_of(call), call))
_LINEAR = define_kernel("vllm_linear", LinearCall, _KERNEL)


def rewrite(piece: Piece) -> None:
    for offer in offers_in(piece.graph, "linear"):
        (x, weight, scale, bias), settings = offer.tensors, offer.settings
        call = LinearCall(x, weight, scale, settings["block_shape"], bias, settings["float32_out"])
        problem = op.problem_of(LinearCall(*nodes.value_of(tuple(call))))
        if not piece.is_ours(problem, settings["default"]):
            offer.settle(offer.theirs)
            continue
        if norm := piece.is_ours(problem, settings["default"], "normed") and norm_before(x):
            call = with_norm(call, norm.call)
        form = form_of(nodes.value_of(tuple(call)))
        product, *of_norm = nodes.add_results(offer.node, _LINEAR, *call, piece.first, piece.last, form)
        offer.settle([product])
        for old, new in zip(norm.results if norm else (), of_norm, strict=False):
            nodes.replace(old, new)
