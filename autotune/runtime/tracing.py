"""Turns configs into constants while torch.compile traces. This imports torch's compiler, which takes seconds."""

import json
import operator
from collections.abc import Mapping
from typing import Any

import torch

from autotune.errors import InputError
from autotune.problem import Config, Problem
from autotune.runtime import serving
from autotune.runtime.serving import GivenConfig


def config_text(config: GivenConfig) -> str | None:
    """Returns a config as a custom op's argument, which can only be a plain value."""
    if config is None:
        return None
    if not isinstance(config, Config | Mapping):
        raise InputError(f"config is a {type(config).__name__}. Give None, a dict, or what autotune.lookup returns.")
    values = config.to_dict() if isinstance(config, Config) else config
    return _to_json(tuple((name, pinned(value)) for name, value in values.items()))


def pinned(value: Any) -> Any:
    """Under `dynamic=True` the compiler takes any integer for a variable. This has it compile for the value."""
    return operator.index(value) if isinstance(value, int) and not isinstance(value, bool) else value


@torch.compiler.assume_constant_result
def _to_json(items: tuple[tuple[str, Any], ...]) -> str:
    return json.dumps(dict(items))


def traced_lookup(problem: Problem, bucket: int, device: Any) -> Config:
    """`lookup` while torch.compile traces: the config becomes a constant of the graph, which is then for this size."""
    shape = tuple(
        (name, pinned(getattr(problem, name))) for name in problem.__dataclass_fields__ if name in vars(problem)
    )
    structure, values = _looked_up(type(problem), shape, pinned(bucket), device)
    return problem.structures[structure](**dict(values))


@torch.compiler.assume_constant_result
def _looked_up(kind: type[Problem], shape: tuple[Any, ...], bucket: int, device: Any) -> tuple[int, tuple[Any, ...]]:
    config = serving.lookup_now(kind(**dict(shape)), bucket, device)
    return kind.structures.index(type(config)), tuple(vars(config).items())
