"""Lets a kernel that works in place start from the same values at every call."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage


class Originals:
    """Kept by storage, since several inputs may be views of one tensor, such as a cache."""

    def __init__(self) -> None:
        self._copies: WeakKeyDictionary[UntypedStorage, UntypedStorage] = WeakKeyDictionary()

    def restore(self, tensors: Iterable[Tensor]) -> None:
        """To the values that they had when this first saw them."""
        for tensor in tensors:
            if (storage := tensor.untyped_storage()) not in self._copies:
                self._copies[storage] = storage.clone()
            place = tensor.storage_offset(), tensor.shape, tensor.stride()
            tensor.copy_(tensor.new_zeros(0).set_(self._copies[storage], *place))
