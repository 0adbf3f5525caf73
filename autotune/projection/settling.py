"""Keeps a projection from reading its weights too early.

The kernels load their weights while the launch before them still runs. That would be wrong if it wrote them. So weights
that are new, or have been changed, get a plain launch before the kernel, which ends only after all earlier ones have.
"""

from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

_versions: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()


def settle(*weights: object) -> None:
    for weight in weights:
        if isinstance(weight, Tensor) and weight.is_cuda:
            storage = weight.untyped_storage()
            version = 0 if weight.is_inference() else weight._version
            if _versions.get(storage) != version:
                _versions[storage] = version
                weight.new_zeros(1)
