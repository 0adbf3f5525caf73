"""Gives hooks each model once vLLM has loaded it. No registry reaches a model's own subclasses of vLLM's layers."""

from collections.abc import Callable
from typing import Any

import wrapt
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from autotune.engines.fallback import falling_back

Visit = Callable[[Any, Any], None]  # takes vLLM's settings and the model
_visits: dict[str, Visit] = {}


def _load_model(load: Callable[..., Any], loader: Any, args: Any, named: dict[str, Any]) -> Any:
    model = load(*args, **named)
    for title, visit in _visits.items():
        with falling_back(title, "vLLM"):
            visit(args[0] if args else named["vllm_config"], model)
    return model


def after_loading(title: str, visit: Visit) -> None:
    """`title` names the layers that stay vLLM's if `visit` raises."""
    if not _visits:
        wrapt.wrap_function_wrapper(BaseModelLoader, "load_model", _load_model)
    _visits[title] = visit
