"""A launch that has no config yet, as the program made it."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from autotune import device as devices
from autotune.compat.kernels import innermost
from autotune.compat.tuner import pruned
from autotune.decorator.arguments import tensors_in
from autotune.decorator.identity import Identity, spelled, spelled_config
from autotune.device import Device


@dataclass(frozen=True)
class Call:
    tuner: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]  # with `grid` and `warmup`
    refused: Sequence[Any] = ()  # stored configs that did not compile for this call

    @cached_property
    def named(self) -> dict[str, Any]:
        """Returns the kernel's own arguments. One that is given by position may be named `grid` too."""
        by_name = {name: value for name, value in self.kwargs.items() if name not in ("grid", "warmup")}
        return {**dict(zip(self.tuner.arg_names, self.args, strict=False)), **by_name}

    @cached_property
    def identity(self) -> Identity:
        return Identity.of(self.tuner)

    @cached_property
    def configs(self) -> list[Any]:
        """Returns the configs that the kernel's own pruning leaves."""
        return pruned(self.tuner, self.args, self.kwargs) if len(self.tuner.configs) > 1 else self.tuner.configs

    @cached_property
    def device(self) -> Device:
        """Triton launches on the current GPU."""
        return devices.select()

    @cached_property
    def defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(innermost(self.tuner).fn).parameters.values()
        return {each.name: each.default for each in parameters if each.default is not each.empty}

    def key(self, rounded: Callable[[str, Any], Any], is_strict: bool = True) -> dict[str, Any]:
        """Returns Triton's key by name: the listed values, and then the tensors' dtypes."""
        values = {name: rounded(name, self.named[name]) for name in self.tuner.keys if name in self.named}
        types = {name: each.dtype for name, each in tensors_in(self.named).items()}
        types |= {name: each.dtype for name, each in self.named.items() if hasattr(each, "data_ptr")}
        return spelled(values | {name: each for name, each in types.items() if name not in values}, is_strict)

    @cached_property
    def _by_text(self) -> dict[str, Any]:
        return {json.dumps(spelled_config(each, False), sort_keys=True): each for each in reversed(self.configs)}

    def config_like(self, stored: Mapping[str, Any]) -> Any:
        """A file only chooses among the kernel's own configs. None if this one is not among them."""
        return self._by_text.get(json.dumps(stored, sort_keys=True))
