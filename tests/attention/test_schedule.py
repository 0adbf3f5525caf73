"""How a mixed batch is divided, and that every structure gets it right however it is divided."""

from dataclasses import replace

import pytest
import torch

from autotune import MLAProblem, VarlenProblem, lookup
from autotune.attention.config import HopperConfig, RaggedConfig
from autotune.attention.inputs import Batch, hostile_inputs, with_options
from autotune.attention.kernels import launch, schedule
from autotune.measure import correctness
from tests.attention.test_kernels import assert_matches, assert_right, call
from tests.support import DEVICE, H100, site, store

SMALL = RaggedConfig(block_m=16, block_n=16, warps=1, programs=1, least_tiles=1)
PAGED = VarlenProblem(4, 2, 32, causal=True, page_size=16)
on_hopper = pytest.mark.skipif(
    PAGED.obstacle(HopperConfig(), DEVICE) is not None, reason="needs a Hopper GPU, and Triton from 3.8"
)


def parts_of(batch, monkeypatch, config=SMALL, problem=PAGED, processors=24):
    """Checks the result, and returns each request's parts, in the order in which they run."""
    args, tables, start = with_options(problem, hostile_inputs(problem, batch, "apart", site())), [], launch.start
    monkeypatch.setattr(
        launch, "start", lambda *given, **named: (start(*given, **named), tables.append(named["schedule"]))
    )
    result, lse = torch.empty_like(args.q), args.q.new_empty(args.q.shape[:-1], dtype=torch.float32)
    with correctness.Poison():
        launch.launch(problem, args, config, replace(DEVICE, processors=processors), result, lse)
    assert_matches(problem, args, result, lse)
    header, *records = tables[0].tolist()
    return {record[4]: record[6] for record in records[: header[schedule.SLOTS.value]]}


@pytest.mark.parametrize("in_page", [False, True])
def test_few_queries_on_a_long_history_fill_the_device(in_page, monkeypatch):
    assert parts_of(Batch([500], [7]), monkeypatch, replace(SMALL, in_page=in_page)) == {0: 12}


def test_only_the_long_decode_of_a_mixed_batch_is_split(monkeypatch):
    parts = parts_of(Batch([9, 700, 20, 0], [1, 1, 20, 0]), monkeypatch)
    assert parts.pop(1) >= 8 and parts == {0: 1, 2: 1}


def test_requests_that_fill_the_device_are_not_split_and_the_longest_runs_first(monkeypatch):
    parts = parts_of(Batch([20, 80, 50], [20, 40, 30]), monkeypatch, processors=4)
    assert list(parts.items()) == [(1, 1), (2, 1), (0, 1)]


def test_with_no_programs_to_aim_at_nothing_is_split(monkeypatch):
    assert parts_of(Batch([300], [2]), monkeypatch, replace(SMALL, programs=0)) == {0: 1}


def test_parts_that_a_window_leaves_empty(monkeypatch):
    assert parts_of(Batch([300], [20]), monkeypatch, problem=replace(PAGED, window=90))[0] > 1


HOPPER = {
    "128": (VarlenProblem(8, 2, 128, causal=True, page_size=64), HopperConfig(128, 128, turns=True)),
    "64-window": (VarlenProblem(16, 2, 64, causal=True, window=200, page_size=16), HopperConfig(192, 128, turns=True)),
    "256": (VarlenProblem(6, 2, 256, causal=True, page_size=576), HopperConfig(128, 64)),
    "192-128": (VarlenProblem(2, 2, 192, 128, causal=True), HopperConfig(128, 128)),
    "72": (VarlenProblem(4, 4, 72), HopperConfig(128, 128, 3, head_group=4)),
    "pages-of-7": (VarlenProblem(4, 2, 128, page_size=7, dtype="fp16"), HopperConfig(128, 64, 3)),
    "fp8": (VarlenProblem(8, 2, 128, causal=True, page_size=64, kv_dtype="fp8"), HopperConfig(128, 128, turns=True)),
    "mla": (MLAProblem(128), HopperConfig(64, 64)),
    "mla-256": (MLAProblem(40, 256, queries=3, page_size=16), HopperConfig(64, 64, 3)),
    "mla-fp8": (MLAProblem(64, kv_dtype="fp8"), HopperConfig(64, 32, 3)),
}


@on_hopper
@pytest.mark.parametrize(("problem", "config"), HOPPER.values(), ids=HOPPER)
def test_the_hopper_kernel(problem, config):
    keys = [9000, 0, 5, 0, 1, *[700] * 150, 1500]
    queries = [1, 0, 9, 2, 1, *[3] * 150, 1400] if problem.op == "varlen" else None
    for batch in (Batch(keys, queries, spare_tokens=4), Batch(keys[:1], queries and [70])):
        for layout in ("apart", "head_major", "interleaved"):
            args, _ = assert_right(problem, batch, config, layout)
        args = with_options(problem, args)
        assert_matches(problem, args, *call(problem, args, config))


@pytest.mark.gpu
@pytest.mark.parametrize("config", [None, pytest.param(HOPPER["128"][1], marks=on_hopper)], ids=["default", "hopper"])
def test_a_graph_replays_on_any_other_mix(config):
    problem = HOPPER["128"][0]
    args = hostile_inputs(problem, Batch([8000] * 4, [128] * 4), "apart", site())
    call(problem, args, config)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result, lse = call(problem, args, config)
    for queries, keys in (
        ([1, 1, 1, 509], [8000, 7000, 3, 509]),
        ([64, 0, 0, 0], [8000, 0, 0, 0]),
        ([128] * 4, [128] * 4),
    ):
        for offsets, lengths in ((args.cu_seqlens_q, queries), (args.cu_seqlens_k, keys)):
            offsets.copy_(torch.tensor([0, *lengths]).cumsum(0))
        graph.replay()
        assert_matches(problem, args, result, lse)
        assert torch.equal(result, call(problem, args, config)[0])


@pytest.mark.parametrize(
    ("problem", "words"),
    [
        (VarlenProblem(head_dim=512), "up to 256 wide"),
        (VarlenProblem(head_dim=100), "multiples of 8"),
        (MLAProblem(), "block_m of 64"),
    ],
)
def test_what_the_hopper_kernel_cannot_hold_is_refused(problem, words, monkeypatch):
    monkeypatch.setattr("autotune.attention.problem.triton_series", lambda: "3.8")
    assert words in problem.obstacle(HopperConfig(), H100)


def test_an_older_triton_is_served_the_portable_kernel(home, monkeypatch):
    monkeypatch.setattr("autotune.attention.problem.triton_series", lambda: "3.6")
    store(home, PAGED, {64: HopperConfig()}, H100)
    assert isinstance(lookup(PAGED, 64, H100), RaggedConfig)
