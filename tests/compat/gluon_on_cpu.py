"""As much of Gluon as the Hopper kernels use, on Triton's interpreter. It checks their logic, not their layouts.

Warp groups are threads, of which one runs at a time, until it has to wait. A product is worked out only when it is
awaited, so a buffer that is given back too early gives a wrong result. Shared memory begins as NaN.
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune.machine import hopper_obstacle
from tests.support import DEVICE, H100

_baton = threading.Condition()
_waiting = {}  # by warp group: what it waits for, or None while it can run
_running = {}  # by warp group: its products that are not done


def _plain(value):
    return value.value if isinstance(value, tl.constexpr) else value


def _tensor(array, dtype):
    return tl.tensor(TensorHandle(np.array(array), dtype), tl.block_type(dtype, list(array.shape)))


def _wait_until(is_ready):
    _waiting[threading.get_ident()] = is_ready
    _baton.notify_all()
    while not is_ready():
        assert any(ready is None or ready() for ready in _waiting.values()), "deadlock"
        _baton.wait()
    _waiting[threading.get_ident()] = None


def warp_specialize(partitions, warps, registers):
    together = threading.Barrier(len(partitions))

    def run(partition):
        _waiting[threading.get_ident()] = None
        together.wait()
        with _baton:
            try:
                partition[0](*partition[1])
            finally:
                del _waiting[threading.get_ident()]
                _baton.notify_all()

    with ThreadPoolExecutor(len(partitions)) as threads:
        errors = [error for each in [threads.submit(run, one) for one in partitions] if (error := each.exception())]
    if errors:
        raise min(errors, key=lambda error: "deadlock" in str(error))


class Shared:
    def __init__(self, array, dtype):
        self.array, self.dtype, self.shape = array, dtype, array.shape

    @classmethod
    def allocate(cls, dtype, shape, layout):
        shape = [_plain(size) for size in shape]
        if dtype == tl.int64:
            return cls(np.frompyfunc(lambda _: Barrier(), 1, 1)(np.empty(shape)), dtype)
        array = np.empty(shape, tl.zeros([1], dtype).handle.data.dtype)
        array.view(np.uint8).fill(255)
        return cls(array, dtype)

    def index(self, at):
        return Shared(self.array[at.__index__()], self.dtype)

    def slice(self, start, length):
        return Shared(self.array[start : start + length], self.dtype)

    def permute(self, order):
        return Shared(self.array.transpose(order), self.dtype)

    def store(self, values):
        assert values.dtype == self.dtype
        self.array[...] = values.handle.data

    def load(self, layout=None):
        return _tensor(self.array, self.dtype)


class Barrier:
    def __init__(self, count=0):
        self.count, self.arrived, self.phase, self.bytes_due = _plain(count), 0, 0, 0

    def arrive(self, count=1, bytes_due=0):
        self.arrived, self.bytes_due = self.arrived + count, self.bytes_due + bytes_due
        assert self.arrived <= self.count and self.bytes_due >= 0
        if self.arrived == self.count and not self.bytes_due:
            self.arrived, self.phase = 0, self.phase + 1

    def wait(self, parity):
        _wait_until(lambda: self.phase % 2 != parity)


class Product:
    """One that was started. Each warp group's are finished in their order."""

    def __init__(self, work):
        self.work, self.result = work, None
        _running.setdefault(threading.get_ident(), []).append(self)


def _awaited(value):
    return value.result if isinstance(value, Product) else value


def warpgroup_mma(left, right, sums, use_acc=True, is_async=False):
    def work():
        operands = (each.load() if isinstance(each, Shared) else each for each in (left, right))
        return tl.dot(*operands, _awaited(sums) if use_acc else None)

    return Product(work)


def warpgroup_mma_wait(outstanding, deps):
    running = _running.get(threading.get_ident(), [])
    while len(running) > outstanding:
        product = running.pop(0)
        product.result = product.work()
    deps = [each if any(each is other for other in running) else _awaited(each) for each in deps]
    return tuple(deps) if len(deps) > 1 else deps[0]


def reinterpret(tiles, dtype, shape, layout):
    return Shared(tiles.array.view(np.uint16), dtype)


def tma_load(source, corner, barrier, into):
    into.store(source.load(corner))
    barrier.array[0].arrive(0, -into.array.nbytes)


class _Language:
    """What is not named here is Triton's own."""

    allocate_shared_memory, warp_specialize = Shared.allocate, staticmethod(warp_specialize)
    static_range = range
    shared_memory_descriptor = Shared
    arange = staticmethod(lambda start, end, layout: tl.arange(start, _plain(end)))
    zeros = staticmethod(lambda shape, dtype, layout: tl.full(shape, 0, dtype))
    full = staticmethod(lambda shape, value, dtype, layout: tl.full(shape, value, dtype))
    to_tensor = staticmethod(lambda value: tl.full([], value, tl.int32))
    convert_layout = staticmethod(lambda values, layout, assert_trivial=False: values)

    def __getattr__(self, name):
        return Mock() if name.endswith("Layout") else getattr(tl, name)


def jit(function=None, **options):
    """Only a kernel is decorated with brackets. The interpreter wants to find its language among its names."""

    def kernel(function):
        function.__globals__["tl"] = tl
        return triton.jit(function, **options)

    return function or kernel


GLUON = SimpleNamespace(
    gl=_Language(),
    jit=jit,
    constexpr_function=lambda function: lambda *args: function(*map(_plain, args)),
    async_load=lambda into, addresses, mask: into.store(tl.load(addresses, mask, None if mask is None else 0.0)),
    tma_load=tma_load,
    reinterpret=reinterpret,
    TensorDescriptor=lambda *fields: TensorDescriptor(*fields[:4]),
    buffer_layout=lambda bits: Mock(),
    sums_layout=lambda columns, bits=16: Mock(),
    pinned=lambda number: number,
    pack_pairs=lambda values, like: values.to(like.dtype),
    unpack_pairs=lambda pairs, like: pairs,
    async_copy=SimpleNamespace(mbarrier_arrive=lambda barrier, increment_count: barrier.array[0].arrive(128)),
    hopper=SimpleNamespace(
        warpgroup_mma=warpgroup_mma, warpgroup_mma_wait=warpgroup_mma_wait, fence_async_shared=lambda: None
    ),
    mbarrier=SimpleNamespace(
        MBarrierLayout=Mock,
        init=lambda barrier, count: barrier.array.fill(Barrier(count)),
        arrive=lambda barrier: barrier.array[0].arrive(),
        expect=lambda barrier, count: barrier.array[0].arrive(1, _plain(count)),
        wait=lambda barrier, parity: barrier.array[0].wait(parity.__index__()),
    ),
)


def hopper_or_its_model(monkeypatch):
    """The device for a test of a Gluon kernel."""
    if obstacle := hopper_obstacle(H100 if DEVICE.is_interpreter else DEVICE):
        pytest.skip(obstacle)
    if not DEVICE.is_interpreter:
        return DEVICE
    monkeypatch.setitem(sys.modules, "autotune.compat.gluon", GLUON)
    monkeypatch.setattr(tl.block_type, "layout", None, raising=False)
    return replace(DEVICE, processors=6)
