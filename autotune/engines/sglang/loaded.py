"""Gives hooks each model once SGLang has loaded it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from autotune.engines.fallback import falling_back

Visit = Callable[[Any, Any], None]  # takes SGLang's description of the model, and the model


def _loaded(title: str, visit: Visit, result: None, runner: Any) -> None:
    with falling_back(title, "SGLang"):
        visit(runner.model_config, runner.model)


def after_loading(title: str, visit: Visit) -> None:
    """`title` names the layers that stay SGLang's if `visit` raises."""
    target = "sglang.srt.model_executor.model_runner.ModelRunner.load_model"
    HookRegistry.register(target, partial(_loaded, title, visit), HookType.AFTER)
