import logging

import pytest
import torch

import autotune
from autotune.moe import op
from autotune.moe.config import DirectConfig, TiledConfig
from autotune.target import Case
from tests.support import DEVICE, HERE, python, site, store

PROBLEM = autotune.MoEProblem(4, 64, 32, 2, "bf16")
FP8 = autotune.MoEProblem(4, 256, 128, 2, "fp8")
FEW, MANY = DirectConfig(up_block_n=32, up_block_k=64, down_block_n=64, down_block_k=32), TiledConfig(block_m=128)


def arguments(tokens, problem=PROBLEM):
    inputs = autotune.MoETarget(problem).inputs(Case(tokens, "uniform"), site())
    return {**inputs._asdict(), "block_shape": problem.block_shape}


@pytest.fixture
def launched(monkeypatch):
    """The configs that were launched."""
    configs, launch = [], op.launch

    def spy(problem, args, config, *rest, **order):
        launch(problem, args, config, *rest, **order)
        configs.append(config)

    monkeypatch.setattr(op, "launch", spy)
    return configs


@pytest.mark.parametrize("config", [FEW, MANY], ids=["direct", "tiled"])
def test_the_last_launch_scales_the_sum_and_adds_other_rows(config):
    given = arguments(3) | {"config": config}
    plain = autotune.fused_moe(**given).float()
    rows = (torch.randn_like(plain.T.contiguous()) * plain.std()).bfloat16().T
    for out in (None, rows.clone()):
        addend = rows if out is None else out
        result = autotune.fused_moe(**given | {"addend": addend, "scale": 2.5}, out=out)
        assert ((result - (2.5 * plain + rows)).norm(dim=1) / result.norm(dim=1)).max() < 0.01
    with pytest.raises(autotune.InputError, match="addend has shape"):
        autotune.fused_moe(**given | {"addend": rows[:2]})


def test_agrees_with_the_formula_written_out():
    given = arguments(3)
    x, w1, w2 = (given[name].double() for name in ("x", "w1", "w2"))
    expected = torch.zeros_like(x)
    for token in range(3):
        for expert, share in zip(given["topk_ids"][token], given["topk_weights"][token], strict=True):
            gate, up = w1[expert, :32] @ x[token], w1[expert, 32:] @ x[token]
            expected[token] += share * (w2[expert] @ (gate / (1 + torch.exp(-gate)) * up))
    assert ((autotune.fused_moe(**given) - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.01


def test_zero_tokens_launch_nothing(launched):
    given = arguments(1)
    empty = {name: given[name][:0] for name in ("x", "topk_ids", "topk_weights")}
    assert autotune.fused_moe(**{**given, **empty}).shape == (0, 64)
    assert not launched


@pytest.mark.parametrize("config", [FEW, MANY])
def test_out_may_be_strided_or_x_itself(config):
    given = arguments(3)
    expected = autotune.fused_moe(**given, config=config)
    for out in (expected.new_zeros(3, 80)[:, :64], expected.new_zeros(64, 3).T, given["x"]):
        assert autotune.fused_moe(**given, config=config, out=out) is out
        assert torch.equal(out, expected)


def test_scales_may_come_without_their_trailing_ones():
    for scales, squeezed in (("channel", (4, -1)), ("tensor", (4,))):
        given = arguments(2, autotune.MoEProblem(4, 64, 32, 2, "fp8", scales=scales))
        short = {name: given[name].view(squeezed) for name in ("w1_scale", "w2_scale")}
        assert torch.equal(autotune.fused_moe(**{**given, **short}), autotune.fused_moe(**given))


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("x", lambda x: x.float()),
        ("x", lambda x: x[None]),
        ("w1", lambda w: w[:, :, :128]),
        ("w1", lambda w: w[:, :255]),
        ("w2", lambda w: w[:3]),
        ("w2", lambda w: w.to("meta")),
        ("topk_ids", lambda ids: ids.float()),
        ("topk_ids", lambda ids: ids.tolist()),
        ("topk_weights", lambda shares: shares[:1]),
        ("w1_scale", lambda scale: None),
        ("w2_scale", lambda scale: scale[:, :1]),
        ("block_shape", lambda block: None),
        ("block_shape", lambda block: (128, 100)),
        ("a1_scale", lambda scale: torch.ones(1, device=HERE)),
        ("activation", lambda name: "relu"),
        ("expert_map", lambda given: torch.zeros(4, device=HERE)),
        ("out", lambda given: torch.zeros(2, 256, device=HERE)),
        ("config", lambda given: {"block_m": 17}),
        ("config", lambda given: {"BLOCK_SIZE_M": 16}),
        ("config", lambda given: TiledConfig(up_block_n=16)),
    ],
)
def test_a_bad_argument_is_named_before_any_launch(name, spoil, launched):
    given = arguments(2, FP8)
    with pytest.raises(autotune.InputError, match=name):
        autotune.fused_moe(**{**given, name: spoil(given.get(name))})
    assert not launched


def test_a_backward_pass_raises_instead_of_dropping_gradients():
    given = arguments(2)
    result = autotune.fused_moe(**{**given, "w1": given["w1"].requires_grad_()})
    with pytest.raises(RuntimeError, match="backward"):
        result.sum().backward()


def test_untuned_it_logs_once_the_command_that_tunes_the_shape(caplog):
    for tokens in (1, 1, 20):
        autotune.fused_moe(**arguments(tokens, FP8))
    (record,) = caplog.records
    assert record.getMessage().endswith(
        "autotune moe --experts 4 --hidden 256 --intermediate 128 --topk 2 --dtype fp8 --block-shape 128x128"
    )


def test_a_stored_config_is_served_with_no_further_step(home, launched, caplog):
    store(home, PROBLEM, {1: FEW, 16: MANY})
    for tokens in (1, 19):
        autotune.fused_moe(**arguments(tokens))
    assert launched == [FEW, MANY] == [autotune.lookup(PROBLEM, 1), autotune.lookup(PROBLEM, 19)]
    assert not caplog.records


def test_a_config_that_will_not_launch_gives_one_warning_and_the_next_source(
    home, tmp_path, monkeypatch, launched, caplog
):
    huge = TiledConfig(block_m=256, up_block_n=256, up_block_k=512, up_warps=16, up_stages=8)
    problem = autotune.MoEProblem(2, 2048, 32, 2, "bf16")
    path = store(tmp_path / "first", problem, {1: huge, 2: huge})
    store(home, problem, {1: MANY})
    monkeypatch.setenv("AUTOTUNE_CONFIG_DIR", str(path.parent))
    if DEVICE.is_interpreter:  # which has no shared memory to run out of
        launch = op.launch
        monkeypatch.setattr(op, "launch", lambda p, a, use, *rest, turn: 1 / (use != huge) and launch(p, a, use, *rest))
    results = [autotune.fused_moe(**arguments(tokens, problem)) for tokens in (1, 2, 1)]
    assert results[1].isfinite().all() and torch.equal(results[0], results[2])
    assert launched[:2] == [MANY, problem.default_config(2, DEVICE)] and huge not in launched
    (record,) = caplog.records
    assert record.levelno == logging.WARNING and str(path) in record.getMessage()


@pytest.mark.slow
def test_one_dynamic_compile_serves_different_configs_at_1_and_4096_tokens(home, launched):
    from torch._dynamo.decorators import mark_unbacked
    from torch._dynamo.testing import CompileCounterWithBackend

    problem = autotune.MoEProblem(2, 32, 32, 1, "bf16")
    store(home, problem, {1: FEW, 4096: MANY})
    counter = CompileCounterWithBackend("aot_eager" if DEVICE.is_interpreter else "inductor")

    @torch.compile(fullgraph=True, dynamic=True, backend=counter)
    def layer(x, w1, w2, shares, ids):
        return 2 * autotune.fused_moe(x, w1, w2, shares, ids)

    for tokens in (4096, 1):
        given = list(arguments(tokens, problem).values())[:5]
        for at in (0, 3, 4):
            mark_unbacked(given[at], 0)  # else torch itself compiles again for a size of 1
        result = layer(*given)
    assert launched == [MANY, FEW]
    assert counter.frame_count == 1
    assert torch.equal(result, 2 * autotune.fused_moe(*given))


@pytest.mark.parametrize("config", [MANY, MANY.to_dict()])
def test_compiles_whole_with_every_keyword(config, launched):
    given = arguments(3, FP8)
    out = torch.empty_like(given["x"])
    torch.compile(lambda: autotune.fused_moe(**given, config=config, out=out), fullgraph=True, backend="aot_eager")()
    assert launched == [MANY]
    assert torch.equal(out, autotune.fused_moe(**given, config=MANY))


def test_serving_traces_at_first_use_and_imports_no_tuning_library():
    program = """
import sys, torch, autotune
z = torch.zeros
layer = torch.compile(lambda *given: autotune.fused_moe(*given), fullgraph=True, backend="eager")
layer(z(1, 32).half(), z(2, 64, 32).half(), z(2, 32, 32).half(), z(1, 1), z(1, 1).int())
print(sorted({"optuna", "pandas", "pyarrow", "matplotlib"} & set(sys.modules)))
"""
    ran = python("-c", program, TRITON_INTERPRET="1")
    assert ran.stdout.strip() == "[]", ran.stderr


def test_cpu_tensors_without_the_interpreter_are_refused_with_the_fix():
    call = "autotune.fused_moe(z(1, 32).half(), z(2, 64, 32).half(), z(2, 32, 32).half(), z(1, 1), z(1, 1).int())"
    ran = python("-c", f"import torch, autotune; z = torch.zeros; {call}")
    assert "x is on cpu. Move it to a GPU, or set TRITON_INTERPRET=1" in ran.stderr


def test_launches_on_the_tensors_device_and_restores_the_current_one(monkeypatch):
    from contextlib import contextmanager
    from dataclasses import replace

    from autotune.runtime import serving

    current, seen = [0], []

    @contextmanager
    def switch(index):
        current.append(index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "device", switch)
    serving.run(PROBLEM, 1, replace(DEVICE, index=3), None, lambda config: seen.append(current[-1]))
    assert (seen, current) == ([3], [0])


@pytest.mark.gpu
def test_runs_on_a_second_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    given = arguments(20)
    moved = {name: value.to("cuda:1") if torch.is_tensor(value) else value for name, value in given.items()}
    assert torch.equal(autotune.fused_moe(**moved).to(HERE), autotune.fused_moe(**given))


def test_autograd_notices_that_a_tensor_it_saved_was_written():
    given = arguments(3)
    out = autotune.fused_moe(**given)
    for _ in range(2):  # on a GPU, the second call is a replay
        product = (torch.ones_like(out, requires_grad=True) * out).sum()
        autotune.fused_moe(**given, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward()


@pytest.mark.parametrize("tokens", [3, 40])
def test_an_output_that_overlaps_the_input_in_part_gets_the_right_result(tokens):
    given = arguments(tokens)
    expected, block = autotune.fused_moe(**given), torch.cat([given["x"]] * 3)
    for start in (2 * tokens, 2 * tokens, 1):
        out = autotune.fused_moe(**given | {"x": block[:tokens]}, out=block[start : start + tokens])
        assert torch.equal(out, expected)


def test_a_config_from_lookup_traces_with_dynamic_shapes():
    given = arguments(3)
    config = autotune.lookup(autotune.MoEProblem(), 64, DEVICE.torch_name)
    compiled = torch.compile(
        lambda **named: autotune.fused_moe(**named, config=config), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    assert torch.equal(compiled(**given), autotune.fused_moe(**given, config=config))


@pytest.mark.parametrize("activation", [["silu"], None, 3, "nonsense"], ids=str)
def test_what_is_no_activation_is_refused(activation):
    with pytest.raises(autotune.InputError, match="activation"):
        autotune.fused_moe(**arguments(1) | {"activation": activation})
