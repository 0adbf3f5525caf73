"""Runs a shared expert as one more of a single token's experts, so that it needs no launch of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune.errors import InputError
from autotune.moe.arguments import MoEArguments
from autotune.moe.config import DirectConfig
from autotune.moe.kernels.launch import matrices_of
from autotune.moe.kernels.launch_direct import Shared, launch_direct
from autotune.moe.op import LAYOUTS, can_write, describe
from autotune.moe.problem import MoEProblem
from autotune.runtime import serving
from autotune.runtime.checks import FLOATS, require, require_output


class SharedExpert(NamedTuple):
    """Its tensors are those of one routed expert, in the plain layout."""

    w1: Tensor
    w2: Tensor
    w1_scale: Tensor | None = None
    w2_scale: Tensor | None = None
    block_shape: Sequence[int] | None = None
    gate: Tensor | None = None  # [hidden]. The sigmoid of its product with the token weights the expert's result.


def has_room(problem: MoEProblem) -> bool:
    """Tells whether the kernels that are served for one token of this layer can take a shared expert."""
    is_plain = (problem.format.bits == 16 or problem.block_shape) and not (problem.bias or problem.static_scales)
    return bool(is_plain) and isinstance(serving.lookup_now(problem, 1, None), DirectConfig)


def moe_with_shared_expert(
    expert: SharedExpert, out: Tensor, *, block_shape: Sequence[int] | None = None, layout: str = "plain", **named: Any
) -> Tensor:
    """Takes the named arguments of `fused_moe`, and writes its result to `out`. Returns the shared expert's row.

    If a `scale` is given, that row is added to the scaled result instead, and `out` itself is returned.
    """
    given = MoEArguments(**named)
    problem, args, device = describe(given, block_shape)
    require("x", args.x, (1, problem.hidden), (args.x.dtype,))
    require_output(out, args.x.shape, args.x.dtype, args.x.device)
    tensors: dict[str, Any] = {name: getattr(expert, name) for name in ("w1", "w2", "w1_scale", "w2_scale")}
    stacked: dict[str, Any] = {name: each if each is None else each[None] for name, each in tensors.items()}
    alone, weights, _ = describe(given._replace(**stacked), expert.block_shape)
    if replace(alone, experts=problem.experts) != problem or not has_room(problem) or not can_write(out, args):
        raise InputError(f"The launches of {problem.in_words()} cannot take this shared expert.")
    if expert.gate is not None:
        require("gate", expert.gate, (problem.hidden,), FLOATS)
    row = torch.empty_like(out) if args.scale is None else None
    shared = Shared(weights, *matrices_of(alone, weights), expert.gate, row)
    w1, w2 = matrices_of(problem, args, turn=LAYOUTS[layout])

    def launch(config: Any) -> None:
        launch_direct(problem, args, w1, w2, config, out, shared)

    # Named here, the config stays in service for other calls even if this form of it should fail.
    serving.run(problem, 1, device, serving.lookup_now(problem, 1, device), launch)
    return out if row is None else row
