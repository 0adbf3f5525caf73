from dataclasses import replace

import pytest
import torch

import autotune
from autotune import LinearProblem, device
from autotune.audit import support
from autotune.machine import hopper_obstacle
from autotune.measure.correctness import WrongResultError
from autotune.problem import powers_of_two
from autotune.projection.config import DirectConfig, HopperConfig, StreamedConfig, TiledConfig
from autotune.projection.kernels.matrix import Matrix
from autotune.projection.target import LinearTarget
from tests.compat.gluon_on_cpu import hopper_or_its_model
from tests.decode_step.checking import check
from tests.support import DEVICE, H100, HERE

FORMS = {
    "bf16": LinearProblem(96, 384),
    "fp16 at odd sizes": LinearProblem(37, 203, "fp16"),
    "one output": LinearProblem(1, 256),
    "fp8 in blocks": LinearProblem(160, 400, "fp8"),
    "fp8 in small blocks": LinearProblem(40, 128, "fp8", (8, 32)),
    "fp8 by row": LinearProblem(48, 272, "fp8", scales="channel", input_dtype="fp16"),
    "fp8 with one scale": LinearProblem(48, 128, "fp8", scales="tensor", float32_out=True),
    "a matrix for each head": LinearProblem(32, 128, heads=3),
    "and transposed": LinearProblem(48, 32, heads=2, transposed=True),
}
HOPPER = [HopperConfig(stages=2, in_shared=False), HopperConfig(16, 32, 2, 1), HopperConfig(32, 64, 1, 2)]


def check_each_kind(problem, tokens, config):
    target = LinearTarget(problem)
    for kind in (*target.timed_kinds, *target.hard_kinds):
        check(target, tokens, kind, config)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("tokens", "config"),
    [(1, None), (3, DirectConfig(16, 128, 1)), (19, TiledConfig(block_k=32)), (19, TiledConfig(block_k=32, splits=4))],
)
def test_the_portable_kernels(form, tokens, config):
    check_each_kind(FORMS[form], tokens, config)


def test_more_inputs_than_wait_in_registers():
    check_each_kind(LinearProblem(32, 1300, "fp8"), 1, DirectConfig(32, 128, 1))


@pytest.mark.gpu
@pytest.mark.skipif(bool(hopper_obstacle(DEVICE)), reason="needs a Hopper GPU, and Triton from 3.8")
@pytest.mark.parametrize("config", HOPPER, ids=str)
@pytest.mark.parametrize(
    "form", [name for name in FORMS if "odd" not in name and "small" not in name and "trans" not in name]
)
def test_the_kernel_in_gluon(form, config):
    for tokens in (5, 70):
        check_each_kind(FORMS[form], tokens, config)


@pytest.mark.parametrize(
    ("problem", "config"),
    [
        (LinearProblem(96, 400), StreamedConfig(16, groups=1, stages=2)),
        (LinearProblem(37, 528, "fp16"), StreamedConfig(64, groups=2, stages=2, splits=2)),
        (LinearProblem(160, 1040, "fp8"), StreamedConfig(32, groups=2, stages=2)),
        (LinearProblem(200, 656, "fp8", (32, 256)), StreamedConfig(32, groups=3, stages=3, splits=4)),
        (FORMS["fp8 by row"], StreamedConfig(32, groups=1, stages=1)),
        (FORMS["fp8 with one scale"], StreamedConfig(16, groups=2, stages=4)),
    ],
)
def test_the_streamed_kernel(problem, config, monkeypatch):
    hopper_or_its_model(monkeypatch)
    assert problem.obstacle(config, H100) is None
    for tokens in (5, 70):
        check_each_kind(problem, tokens, config)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [12, 30, 64])
def test_a_repeated_call_streams_the_weights_that_it_is_given(tokens):
    x, scales = rows(tokens, 512), torch.ones(40, 4, device=HERE)
    weights = rows(3, 5120, 512).to(torch.float8_e4m3fn)
    for weight in weights:
        close(autotune.linear(x, weight, weight_scale=scales, block_shape=(128, 128)), x.float() @ weight.float().T)


@pytest.mark.parametrize("fault", [{"scale_stride_n": 0}, {"scale_stride_k": 0}, {"k": 384}])
def test_a_planted_fault_is_caught(fault, monkeypatch):
    monkeypatch.setattr(Matrix, "of", lambda *given, of=Matrix.of: replace(of(*given), **fault))
    with pytest.raises(WrongResultError):
        check(LinearTarget(FORMS["fp8 in blocks"]), 1, "plain")


def rows(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(HERE, dtype)


def close(got, expected):
    assert got.shape == expected.shape and (got.float() - expected).norm() <= 6e-3 * expected.norm()


@pytest.mark.parametrize("tokens", [0, 1, 7, 130])
def test_the_function_takes_views_and_any_number_of_tokens(tokens):
    x, weight, bias = rows(tokens, 200)[:, 3:131], rows(40, 256)[:, ::2], rows(80)[::2]
    close(autotune.linear(x, weight, bias=bias), x.float() @ weight.float().T + bias)


def test_out_may_be_the_input():
    x, weight = rows(2, 64), rows(64, 64)
    expected = x.float() @ weight.float().T
    assert autotune.linear(x, weight, out=x) is x
    close(x, expected)


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_norm_before_it_gives_its_own_results_too(tokens):
    x, residual, addend = rows(3, tokens, 96)
    gains, weight = rows(96) / 4, rows(32, 96)
    product, normed, summed = autotune.norm_linear(
        x, gains, weight, offset=1, residual=residual, addend=addend, scale=2.5
    )
    close(summed, exact := 2.5 * x.float() + residual + addend)
    close(normed, exact := torch.rms_norm(exact, (96,), gains.float() + 1, 1e-6))
    close(product, exact @ weight.float().T)


@pytest.mark.gpu
def test_weights_that_the_launch_before_it_wrote_are_read_whole():
    x, large = rows(1, 64), rows(1 << 16, 4096)
    for seed in range(3):
        weight = autotune.linear(rows(1, 4096) + seed, large).view(1024, 64)
        close(autotune.linear(x, weight), x.float() @ weight.float().T)


def test_it_compiles_into_one_graph():
    x, weight = rows(3, 64), rows(16, 64)
    assert torch.compile(autotune.linear, fullgraph=True, backend="aot_eager")(x, weight).equal(
        autotune.linear(x, weight)
    )


FP8 = rows(256, 256).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"x": rows(2, 256).float()}, "x is torch.float32"),
        ({"x": rows(256)}, "x has shape"),
        ({"weight": rows(8, 128)}, "weight has shape"),
        ({"weight": rows(8, 256).half()}, "weight is torch.float16"),
        ({"weight": FP8}, "weight_scale is missing"),
        ({"weight": FP8, "weight_scale": rows(2, 2).float()}, "weight_scale has shape"),
        ({"weight": FP8, "weight_scale": rows(2, 3).float(), "block_shape": [128, 128]}, "weight_scale has shape"),
        ({"weight": FP8, "weight_scale": rows(2, 2).float(), "block_shape": [128]}, "block_shape is"),
        ({"weight_scale": rows(1).float()}, "Drop weight_scale"),
        ({"bias": rows(9)}, "bias has shape"),
        ({"out": rows(2, 9)}, "out has shape"),
        ({"config": {"structure": "tiled", "block_m": 3}}, "config: block_m"),
    ],
)
def test_a_wrong_argument_is_named(changes, named):
    with pytest.raises(autotune.InputError, match=named):
        autotune.linear(**{"x": rows(2, 256), "weight": rows(8, 256), **changes})


@pytest.mark.slow
def test_the_command_tunes_a_file_that_the_function_is_served(run, caplog):
    assert run("linear --n 64 --k 128 --dtype fp8 --batch-sizes 1 --trials 2")[0] == 0
    autotune.linear(rows(1, 128), FP8[:64, :128], weight_scale=rows(1, 1).float(), block_shape=(128, 128))
    assert "no tuned config" not in caplog.text


@pytest.mark.parametrize("arch", support.COMPILED_FOR)
def test_every_size_has_a_default_that_fits_each_architecture(arch):
    gpu = device.named(arch)
    in_fp8 = [LinearProblem(n, k, "fp8") for n, k in ((65536, 7168), (5120, 2048), (128, 28672), (2048, 128))]
    for problem in (LinearProblem(), *in_fp8, LinearProblem(64, 64, transposed=True)):
        for size in powers_of_two(1, 1024):
            config = problem.default_config(size, gpu)
            assert problem.obstacle(config, gpu) is None and problem.shared_bytes(config) <= gpu.arch.shared_bytes
