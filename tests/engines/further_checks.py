"""The engines' real Mamba and dense kernels, on the interpreter if need be. `test_further.py` runs this apart."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # vLLM then takes Triton to be usable

from importlib import import_module
from unittest import mock

import pytest

from autotune.compat import kernel_steps  # noqa: F401 (it mends the interpreter, for the engines' kernels too)
from autotune.engines.tuned.gemm.problem import SglangGemm, VllmGemm
from autotune.engines.tuned.gemm.target import GemmTarget
from autotune.engines.tuned.mamba.problem import MambaConfig, MambaProblem
from autotune.engines.tuned.mamba.target import MambaTarget
from autotune.measure.bench import Bench
from autotune.target import Case
from tests.support import DEVICE, package_folder, site


def status(target, config, bucket):
    outcome = Bench(target, DEVICE, 0, bucket).measure(config, {bucket: 0.0})
    return outcome.failure and (outcome.failure.status, outcome.failure.cause)


@pytest.mark.parametrize(("cache", "bucket"), [("fp32", 12), ("bf16", 80), ("fp16", 2)])
def test_the_state_update_passes_twice_on_the_same_cache(cache, bucket):
    package_folder("vllm")
    bench = Bench(MambaTarget(MambaProblem(24, 16, 4, 2, cache_dtype=cache)), DEVICE, 0, bucket)
    for config in (MambaConfig(32, 1), MambaConfig(16, 4)):
        assert bench.measure(config, {bucket: 0.0}).failure is None


@pytest.mark.parametrize("fault", ["stores nothing", "writes the null block"])
def test_a_state_update_that_stores_wrongly_fails(fault, monkeypatch):
    package_folder("vllm")
    target = MambaTarget(MambaProblem(16, 16, 4, 2))
    update = (adapter := target.problem.adapter()).update

    def spoiled(step, launch):
        if fault == "stores nothing":
            return update(step._replace(cache=step.cache.clone()), launch)
        step.cache[0].zero_()
        return update(step, launch)

    monkeypatch.setattr(adapter, "update", spoiled)
    assert status(target, MambaConfig(16, 1), 8)[0] == "wrong_result"


@pytest.mark.parametrize("kind", [VllmGemm, SglangGemm])
def test_the_dense_kernel_passes_and_a_step_longer_than_a_scale_does_not(kind):
    package_folder(kind.host.name)
    target, structure = GemmTarget(kind(192, 576)), kind.structures[0]
    assert status(target, structure(16, 64, 64, 1, 4, 2), 19) is None
    assert status(target, too_long := structure(16, 64, 256, 1, 4, 2), 19)[0] == "wrong_result"
    assert "silently" in target.problem.obstacle(too_long, DEVICE)


def test_sglangs_kernel_for_hopper_passes(monkeypatch):
    package_folder("sglang")
    if not DEVICE.arch.has_warpgroup_mma:
        pytest.skip("needs Hopper")
    monkeypatch.setattr("sglang.kernels.ops.gemm.fp8_kernel.get_platform", lambda: mock.Mock(is_sm90=True))
    assert status(GemmTarget(SglangGemm(192, 640)), SglangGemm.structures[0](16, 64, swap=True, split_k=2), 3) is None


@pytest.mark.parametrize(
    ("kind", "kernel"), [(VllmGemm, "_w8a8_triton_block_scaled_mm"), (SglangGemm, "_w8a8_block_fp8_matmul")]
)
def test_our_default_and_folder_are_the_engines(kind, kernel):
    problem = kind(192, 576, (64, 128))
    assert problem.adapter().folder == package_folder(kind.host.name).resolve() / kind.own_folder
    found, inputs = (
        import_module(f"autotune.engines.tuned.gemm.{kind.host.name}_adapter"),
        GemmTarget(problem).inputs(Case(3, "random"), site()),
    )
    with mock.patch.multiple(
        found.module, get_w8a8_block_fp8_configs=lambda *shape: None, **{kernel: mock.MagicMock()}
    ):
        found.multiply(*inputs, [64, 128])
        assert problem.default_entry.items() <= getattr(found.module, kernel)[0].call_args.kwargs.items()
