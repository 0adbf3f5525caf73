"""A wrong config loses, whatever its fault, and the caller's tensors end as after one call."""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import autotune
from autotune.compat.tuner import wall_clock
from autotune.decorator.agreement import TOLERANCES, unlike_values
from tests.decorator import kernels as k
from tests.decorator.kernels import accumulate, configs, double, grid, launch, numbers, with_scratch
from tests.support import DEVICE, HERE


def rejected():
    trials = autotune.load_trials()
    return dict(trials.loc[trials["status"] != "ok", ["config_FAULT", "status"]].values)


def test_the_config_that_triton_picks_for_its_speed_loses(caplog, capfd):
    """It has the fewest programs, and skips half of the work."""
    planted = [triton.Config({"BLOCK": 1024, "FAULT": k.HALF}), *configs(blocks=(8, 16))]
    if DEVICE.is_interpreter:
        launch(theirs := triton.autotune(planted, ["n"], do_bench=wall_clock)(double), 1000)
        assert not launch(theirs, 1000)
    assert launch(kernel := autotune.autotune(planted, ["n"])(double), 1000)
    assert kernel.best_config.kwargs["FAULT"] == 0
    assert "1 of 3 configs" in caplog.text and "out differs in 500 of 1000 values" in caplog.text
    assert "in this process" not in caplog.text and capfd.readouterr().out == ""


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_each_kind_of_wrong_result_is_rejected(dtype):
    faults = k.HALF, k.OFF_BY_ONE, k.OVERRUN, k.NOTHING, k.SKIP_LAST
    assert launch(autotune.autotune(configs(*faults), ["n"])(double), dtype=dtype)
    assert rejected() == dict.fromkeys(faults, "wrong_result")


@pytest.mark.parametrize("reference", [None, lambda x: 2 * x])
def test_an_output_that_already_holds_the_answer_hides_no_skipped_store(reference):
    x = numbers()
    autotune.autotune(configs(k.NOTHING, k.SKIP_LAST), ["n"], reference=reference)(double)[grid](x, 2 * x, 200)
    assert rejected().keys() == {k.NOTHING, k.SKIP_LAST}


def test_a_write_beside_a_view_is_seen_and_never_reaches_the_caller():
    whole = numbers(600)
    before = whole.clone()
    autotune.autotune(configs(k.OVERRUN), ["n"])(double)[grid](whole[:200], whole[200:400], 200)
    assert torch.equal(whole, torch.cat([before[:200], 2 * before[:200], before[400:]]))
    assert rejected() == {k.OVERRUN: "wrong_result"}


def test_in_place_and_accumulating_kernels_end_as_after_one_call():
    x, total = numbers(), torch.full((1,), 5.0, device=HERE)
    autotune.autotune(configs(1), ["n"])(accumulate)[grid](x, total, 200)
    torch.testing.assert_close(total[0], 5 + x.sum())
    autotune.autotune(configs(k.OFF_BY_ONE), ["n"])(double)[grid](x, x, 200)
    assert torch.equal(x, 2 * numbers()) and rejected().keys() == {1, k.OFF_BY_ONE}


def test_a_crash_and_a_hang_cost_only_their_configs():
    listed = configs(k.WILD, k.HANG)
    assert launch(autotune.autotune([listed[2], *listed[:2], *listed[3:]], ["n"], timeout_s=2)(double))
    assert rejected() == {k.WILD: "crash" if DEVICE.is_interpreter else "illegal_access", k.HANG: "timeout"}


def test_with_no_majority_it_warns_and_stores_nothing_until_the_scratch_is_ignored(home, caplog):
    x, out, scratch = numbers(), numbers(), torch.zeros(1, device=HERE)
    autotune.autotune(configs(), ["n"])(with_scratch)[grid](x, out, scratch, 200)
    assert "no majority" in caplog.text and not list(home.glob("*.json")) and torch.equal(out, 2 * x)
    autotune.autotune(configs(k.HALF), ["n"], ignore=["scratch"])(with_scratch)[grid](x, out, scratch, 200)
    assert len(list(home.glob("*.json"))) == 1 and rejected() == {k.HALF: "wrong_result"}


@pytest.mark.parametrize(
    "reference",
    [
        lambda x: 2 * x,
        lambda args: {"out": 2 * args["x"]},
        lambda x, out, **others: out.copy_(2 * x),
        lambda *args: (2 * args[0].double(),),
    ],
)
def test_a_reference_outvotes_a_wrong_majority(reference):
    listed = [triton.Config({"BLOCK": block, "FAULT": k.OFF_BY_ONE}) for block in (64, 256)] + configs(blocks=[16])
    assert launch(autotune.autotune(listed, ["n"], reference=reference)(double))


@pytest.mark.parametrize("blocks", [(32, 64), (32,)])
def test_a_reference_that_nothing_matches_raises_and_leaves_the_tensors(home, blocks):
    kernel, out = autotune.autotune(configs(blocks=blocks), ["n"], reference=lambda x: 3 * x)(double), numbers()
    with pytest.raises(autotune.AutotuneError, match=r"No config of \S*double matches its reference"):
        kernel[grid](numbers(), out, 200)
    assert torch.equal(out, numbers()) and not list(home.glob("*.json"))


@triton.jit
def through_addresses(table, n, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    x, out = tl.load(table).to(tl.pointer_type(tl.float32)), tl.load(table + 1).to(tl.pointer_type(tl.float32))
    double(x, out, n, BLOCK, FAULT)


def test_memory_that_cannot_be_copied_is_tuned_as_by_triton(home, caplog):
    x, out = numbers(), numbers()
    table = torch.tensor([x.data_ptr(), out.data_ptr()], device=HERE)
    autotune.autotune(configs(), ["n"])(through_addresses)[grid](table, 200)
    assert torch.equal(out, 2 * x) and not list(home.glob("*.json"))
    assert [each.message.count("table holds addresses") for each in caplog.records] == [1]


@triton.jit
def described(source, outs, n, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(outs[1] + at, source.load([tl.program_id(0) * BLOCK]) + FAULT, mask=at < n)


def set_block(args):
    args["source"].block_shape = [args["BLOCK"]]


def test_descriptors_tuples_and_a_configs_hook_travel_to_the_worker(caplog):
    listed = [triton.Config(each.kwargs, pre_hook=set_block) for each in configs(1)]
    x, out = numbers(), torch.zeros(200, device=HERE)
    autotune.autotune(listed, ["n"])(described)[grid](TensorDescriptor.from_tensor(x, [1]), (x, out), 200)
    assert torch.equal(out, x) and "outs[1] differs" in caplog.text and "in this process" not in caplog.text


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_another_order_of_summing_agrees_and_one_dropped_term_does_not(dtype):
    a, b = numbers(64 * 512).view(64, 512) * torch.logspace(-1, 2, 64, device=HERE)[:, None], numbers(512 * 48)
    a, b = a.double(), b.view(512, 48).double()
    whole = (a @ b).to(dtype)
    split = sum((x @ y).float() for x, y in zip(a.chunk(8, 1), b.chunk(8), strict=True)).to(dtype)
    everywhere = torch.ones_like(whole, dtype=torch.bool)
    assert unlike_values(split, whole, everywhere, TOLERANCES[dtype]) is None
    assert unlike_values((a[:, 1:] @ b[1:]).to(dtype), whole, everywhere, TOLERANCES[dtype])
    split[0] = 0  # the smallest row
    assert unlike_values(split, whole, everywhere, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "masked",
    [
        lambda x, at: torch.where(at < 20, x, -1e9),
        lambda x, at: torch.where(at < 1, x, torch.finfo(x.dtype).min),
        lambda x, at: x - 1e4 * (at >= 20),
        lambda x, at: torch.where(at < 40, torch.where(at < 20, x, -1e4), -1e9),
        lambda x, at: torch.where(at <= torch.arange(64, device=HERE)[:, None] - 48, x, -1e9),
    ],
    ids=["a fill", "one value left", "an added fill", "two fills", "whole rows of fill"],
)
def test_a_masks_fill_does_not_widen_the_tolerance(masked, dtype):
    x, at = numbers(64 * 64).view(64, 64), torch.arange(64, device=HERE)
    right, wrong, close = (masked(each.to(dtype), at).to(dtype) for each in (2 * x, x, 2 * x * (1 + 1e-6)))
    everywhere = torch.ones_like(right, dtype=torch.bool)
    assert unlike_values(wrong, right, everywhere, TOLERANCES[dtype])
    assert unlike_values(close, right, everywhere, TOLERANCES[dtype]) is None


@triton.jit
def whole_blocks(x, total, n, BLOCK: tl.constexpr):
    found = 0.0
    for block in range(n // BLOCK):
        found += tl.sum(tl.load(x + block * BLOCK + tl.arange(0, BLOCK)))
    tl.store(total, found)


def test_of_results_that_tie_the_first_configs_is_taken_and_not_the_fastest(home, caplog):
    kernel = autotune.autotune([triton.Config({"BLOCK": block}) for block in (8, 256)], ["n"])(whole_blocks)
    kernel[(1,)](torch.ones(800, device=HERE), total := torch.zeros(1, device=HERE), 800)
    assert total == 800 and "no majority" in caplog.text and not list(home.glob("*.json"))
    assert set(autotune.load_trials()["status"]) == {"ok"}


@pytest.mark.parametrize("held", [7.0, 0.0])
def test_of_results_that_tie_one_that_skips_stores_is_set_aside(held):
    x, out = numbers(), torch.full((200,), held, device=HERE)
    autotune.autotune(configs(k.HALF, blocks=[8]), ["n"])(double)[grid](x, out, 200)
    assert torch.equal(out, 2 * x)


def test_a_config_that_is_outvoted_is_told_of_ignore(caplog):
    assert launch(autotune.autotune(configs(k.HALF), ["n"])(double)) and "name it in ignore=" in caplog.text
