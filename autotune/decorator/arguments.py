"""A launch's arguments, apart from their memory, so that candidates can run on a copy with the same aliases."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

GUARD_BYTES = 1 << 16  # after each copy, so that a write beyond its end shows, and harms nothing
_LARGEST_TABLE_BYTES = 1 << 20
_ADDRESSES = range(1 << 44, 1 << 48)  # where Linux and the GPUs' drivers put memory, and few counts reach


class UncopyableError(Exception):
    """The message is a clause that says which argument, and why."""


@dataclass(frozen=True)
class View:
    memory: int  # which of the call's
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def on(self, memories: Sequence[Tensor]) -> Tensor:
        memory = memories[self.memory]
        return memory[: len(memory) // 8 * 8].view(self.dtype).as_strided(self.shape, self.strides, self.offset)


def mapped(name: str, value: Any, kind: type, change: Callable[[str, Any], Any]) -> Any:
    """Changes each leaf of this kind: also those in tuples, TMA descriptors and reinterpreted tensors."""
    if isinstance(value, kind):
        return change(name, value)
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        items = [mapped(f"{name}[{at}]", each, kind, change) for at, each in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(getattr(value, "base", None), kind):
        changed = copy.copy(value)
        vars(changed).update({key: mapped(name, each, kind, change) for key, each in vars(value).items()})
        return changed
    return value


def tensors_in(named: Mapping[str, Any]) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for name, value in named.items():
        mapped(name, value, Tensor, found.setdefault)
    return found


def bytes_of(tensor: Tensor) -> Tensor:
    """Returns all the memory that it is a view of. A kernel gets only an address, and may reach beyond the view."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _require_copyable(name: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_meta or type(tensor).__torch_dispatch__ != Tensor.__torch_dispatch__:
        raise UncopyableError(f"{name} cannot be copied, since it is no plain tensor")
    if tensor.dtype in (torch.int64, torch.uint64) and tensor.numel():
        low, high = map(int, tensor.view(torch.int64).aminmax())
        if low > -_ADDRESSES.start and high in _ADDRESSES:  # A table may have -1, or the like, for none.
            raise UncopyableError(f"{name} holds addresses, and the memory behind those cannot be copied")


@dataclass(frozen=True)
class Arguments:
    named: Mapping[str, Any]  # with a view in place of each tensor
    views: Mapping[str, View]
    sizes: Sequence[int]  # of the memories, in bytes
    places: Sequence[str]  # their devices, or "pinned"

    @classmethod
    def of(cls, named: Mapping[str, Any]) -> tuple[Arguments, list[Tensor]]:
        """Also returns the caller's own memories, as bytes."""
        memories: dict[tuple[torch.device, int], Tensor] = {}
        views: dict[str, View] = {}

        def take(name: str, tensor: Tensor) -> View:
            _require_copyable(name, tensor)
            memory = bytes_of(tensor)
            memories.setdefault(key := (tensor.device, memory.data_ptr()), memory)
            place = int(tensor.storage_offset()), tuple(tensor.shape), tuple(tensor.stride())
            return views.setdefault(name, View(list(memories).index(key), tensor.dtype, *place))

        apart = {name: mapped(name, value, Tensor, take) for name, value in named.items()}
        for name, value in apart.items():
            if name not in views and (hasattr(value, "data_ptr") or (type(value) is int and value in _ADDRESSES)):
                raise UncopyableError(f"{name} is only an address, and the memory behind it cannot be copied")
        found = list(memories.values())
        places = ["pinned" if each.is_cpu and each.is_pinned() else str(each.device) for each in found]
        return cls(apart, views, [len(each) for each in found], places), found

    def copies(self, memories: Sequence[Tensor] | None) -> list[Tensor]:
        """Copies these memories, each with its guard. Without any, it makes meta tensors of their sizes."""
        copies = []
        for at, (size, place) in enumerate(zip(self.sizes, self.places, strict=True)):
            device = "meta" if memories is None else "cpu" if place == "pinned" else place
            pinned = place == "pinned" and memories is not None
            copies.append(torch.empty(size + GUARD_BYTES, dtype=torch.uint8, device=device, pin_memory=pinned))
            if memories is not None:
                copies[-1][size:].fill_(0x3C)  # a small number in every float type
                copies[-1][:size].copy_(memories[at][:size])
        return copies

    def on(self, memories: Sequence[Tensor]) -> dict[str, Any]:
        return {
            name: mapped(name, value, View, lambda _, view: view.on(memories)) for name, value in self.named.items()
        }


class Snapshot:
    """Tells whether the program has changed a call's arguments: its descriptors, and tensors as small as tables are."""

    def __init__(self, named: Mapping[str, Any]) -> None:
        self._named = named
        self._forms = self._forms_now()
        small = {name: each for name, each in tensors_in(named).items() if each.nbytes <= _LARGEST_TABLE_BYTES}
        self._tables = {name: (each, each.clone()) for name, each in small.items()}

    def _forms_now(self) -> dict[str, str]:
        described = {name: each for name, each in self._named.items() if isinstance(getattr(each, "base", 0), Tensor)}
        return {name: repr(vars(each) | {"base": id(each.base)}) for name, each in described.items()}

    def first_changed(self) -> str | None:
        forms = (name for name, form in self._forms_now().items() if form != self._forms[name])
        tables = (name for name, pair in self._tables.items() if not torch.equal(*map(_raw, pair)))
        return next(chain(forms, tables), None)


def _raw(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)
