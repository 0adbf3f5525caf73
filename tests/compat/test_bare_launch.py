"""Triton's own launcher, with stand-ins for the C functions that need a GPU."""

from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.nvidia import driver
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune.compat import bare_launch, launcher

pytestmark = pytest.mark.skipif(
    not triton.__version__.startswith(("3.8.", "3.9.")), reason="this Triton keeps its own launcher"
)
LAYOUT = {"swizzle": 3, "elem_size": 2, "elem_type": 10, "block_size": [16, 64], "fp4_padded": False}


@pytest.fixture
def seen(monkeypatch):
    """What reached the C launcher."""
    seen = SimpleNamespace(launches=[])

    def fill(*fields):
        return [tuple(each) if type(each) is list else each for each in fields]

    utils = SimpleNamespace(
        fill_tma_descriptor=fill,
        fill_tma_descriptor_tiled=fill,
        launch=lambda *args: seen.launches.append((*args[:-1], *args[-1])),
        build_signature_metadata=tuple,
    )
    monkeypatch.setattr(driver, "PyKernelArg", dict, raising=False)
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(utils=utils)))
    yield seen
    bare_launch._encoder.cache_clear()


def compiled(weights="tensordesc<bf16[16,64]>", layouts=(LAYOUT,), scratch=0):
    src = SimpleNamespace(signature={"x": "*bf16", "w": weights, "sizes": ("i32", "constexpr"), "BLOCK": "constexpr"})
    metadata = SimpleNamespace(
        tensordesc_meta=list(layouts),
        target=SimpleNamespace(backend="cuda"),
        launch_pdl=True,
        launch_cooperative_grid=False,
        global_scratch_size=scratch,
        global_scratch_align=1,
        profile_scratch_size=0,
        profile_scratch_align=1,
    )
    run = driver.CudaLauncher(src, metadata)
    return SimpleNamespace(src=src, metadata=metadata, run=run, function=77, packed_metadata=(4, 1, 0))


@pytest.mark.parametrize(("has_tma", "is_gluon"), [(True, False), (True, True), (False, False)])
def test_a_repeated_launch_gives_the_c_function_what_triton_would(has_tma, is_gluon, seen):
    kernel = compiled() if has_tma else compiled("*bf16", ())
    x, *layers = (torch.zeros(32, 64, dtype=torch.bfloat16) for _ in range(3))

    def described(w):
        if is_gluon:
            return GluonDescriptor.from_tensor(w, [16, 64], NVMMASharedLayout(128, 16, rank=2))
        return TensorDescriptor.from_tensor(w, [16, 64]) if has_tma else w

    first = launcher.Launch(kernel, (5,), (x, described(layers[0]), (9, 1), 16))
    prepared = launcher.prepare(first, [x, layers[0]], {x.data_ptr(): (0, 0), layers[0].data_ptr(): (1, 0)})
    assert prepared.launcher is not kernel.run
    for w in (*layers, *layers):
        prepared([x, w], [x.data_ptr(), w.data_ptr()], 3)
        weights = described(w) if has_tma else w.data_ptr()
        kernel.run(5, 1, 1, 3, 77, (4, 1, 0), None, None, None, x.data_ptr(), weights, (9, 1), 16)
    assert seen.launches[0::2] == seen.launches[1::2] and seen.launches[0] != seen.launches[2]


def test_a_kernel_without_tma_or_with_scratch_of_its_own_keeps_tritons_launcher(seen):
    args = [*[None] * 10, TensorDescriptor.from_tensor(torch.zeros(32, 64, dtype=torch.bfloat16), [16, 64]), (9, 1), 16]
    assert bare_launch.bare_launch(compiled(), args) is not None
    assert bare_launch.bare_launch(compiled(layouts=()), args) is None
    assert bare_launch.bare_launch(compiled(scratch=128), args) is None
