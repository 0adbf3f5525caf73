"""When and how a call goes through a custom op. This imports torch's compiler, which takes seconds."""

import json
from typing import Any

import torch

from autotune.ops.serving import GivenConfig
from autotune.problem import Config


def needs_custom_op(*tensors: object) -> bool:
    """Whether to go through `torch.library`, which costs host time that a plain eager call need not pay.

    With gradients on it must: a backward pass then raises, where a bare launch would drop them silently.
    """
    if torch.compiler.is_compiling():
        return True
    return torch.is_grad_enabled() and any(getattr(tensor, "requires_grad", False) for tensor in tensors)


def config_text(config: GivenConfig) -> str | None:
    """A config as a custom op's argument, which can only be a plain value."""
    if config is None:
        return None
    return _to_json(tuple((config.to_dict() if isinstance(config, Config) else config).items()))


@torch.compiler.assume_constant_result
def _to_json(items: tuple[tuple[str, Any], ...]) -> str:
    return json.dumps(dict(items))
