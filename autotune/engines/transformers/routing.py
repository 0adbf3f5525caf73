"""`autotune.record_routing`."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from autotune.errors import InputError
from autotune.store.files import replacing, user_path, why_unwritable


def _note(calls: list[torch.Tensor], module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64):
            calls.append(value.flatten(0, -2).to("cpu", torch.int32, copy=True))
            return


@contextmanager
def record_routing(model: torch.nn.Module, path: str | os.PathLike[str]) -> Iterator[None]:
    """Save the experts that a transformers model's tokens choose within this block, for `autotune moe --routing`.

    Padding tokens are routed too, so run batches without padding.

    >>> with autotune.record_routing(model, "routing.npy"):  # doctest: +SKIP
    ...     model.generate(**prompt, max_new_tokens=200)
    """
    file = user_path(path).absolute()
    if cause := "it is a folder" if file.is_dir() else why_unwritable(file.parent):
        raise InputError(f"Cannot write {file}: {cause}. Choose another path.")
    layers: list[list[torch.Tensor]] = []
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.rpartition(".")[2] == "experts" or hasattr(module, "has_gate"):
                layers.append([])
                hooks.enter_context(module.register_forward_pre_hook(partial(_note, layers[-1]), with_kwargs=True))
        if not layers:
            raise InputError(f"{type(model).__name__} has no expert layers, so there is no routing to record.")
        yield
    recorded = [torch.cat(calls) for calls in layers if calls]
    if not recorded:
        raise InputError("No expert layer was given ids. Run the model inside the `with` block.")
    shapes = [ids.shape for ids in recorded]  # a draft head, say, sees other tokens than the rest
    usual = max(shapes, key=shapes.count)
    with replacing(file) as draft, draft.open("wb") as stream:
        np.save(stream, torch.stack([ids for ids in recorded if ids.shape == usual]).numpy())
