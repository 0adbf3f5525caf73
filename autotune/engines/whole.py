"""What `autotune bench` asks of any whole engine, and the random weights that it gives one."""

import logging
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune.log import log
from autotune.runtime.checks import FP8

CONTEXT = 32_768
LIKELIEST = 20  # tokens whose log-probabilities an answer has
PROFILED_REQUESTS = (1, 8, 32)
_FP8_DEVIATION = 32.0
_INPUT_SCALE = 0.05


class Start(NamedTuple):
    arguments: Sequence[str]  # the words of its launch line after the program
    stand_in: str | None = (
        None  # the folder of a shorter model, which takes the place of the line's, with random weights
    )
    memory_share: float | None = None  # of the GPU's
    context: int = CONTEXT  # the most tokens that a request will have
    cached_tokens: int | None = None  # If given, its cache holds only about so many.


@cache
def listen() -> Callable[[], list[str]]:
    """Returns a function that gives all that our plugin has said in this process since the first call."""
    handler = BufferingHandler(1 << 20)
    log.addHandler(handler)
    log.setLevel(logging.WARNING)  # The engine's own level may be higher.
    return lambda: [record.getMessage() for record in handler.buffer]


def _normal(weight: Tensor, deviation: float, name: str) -> None:
    generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
    for part in weight if weight.ndim > 2 else [weight]:  # an expert at a time, to need little memory
        part.copy_(torch.randn(part.shape, device=part.device, generator=generator).mul_(deviation))


def _neutral_norms(model: Any) -> dict[str, float]:
    """Returns the weight with which each norm scales by 1.

    Those of Gemma and Qwen3-Next add 1 to it, and are built with 0.
    """
    return {
        f"{name}.weight": float(not getattr(norm, "zero_centered_gamma", not norm.weight.any()))
        for name, norm in model.named_modules()
        if "norm" in name.rpartition(".")[2] and isinstance(getattr(norm, "weight", None), Tensor)
    }


def randomise(model: Any, fill_as_theirs: Callable[[], object]) -> None:
    """Gives weights that keep a row's size. The engines' dummy ones are so small that no layer shows in a result."""
    norms = _neutral_norms(model)
    fill_as_theirs()
    parameters = {name: each.data for name, each in model.named_parameters() if each.is_floating_point()}
    for name, weight in parameters.items():
        if name.endswith("input_scale"):
            weight.fill_(_INPUT_SCALE)
        elif name in norms:
            weight.fill_(norms[name])
        elif name.endswith("weight") and weight.ndim > 1:
            deviation = 1.0 if "embed" in name else weight.shape[-1] ** -0.5
            _normal(weight, _FP8_DEVIATION if weight.dtype in FP8 else deviation, name)
            for scale in (f"{name}_scale", f"{name}_scale_inv") if weight.dtype in FP8 else ():
                if scale in parameters:
                    parameters[scale].fill_(deviation / _FP8_DEVIATION)
