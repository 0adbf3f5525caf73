"""How a mixed batch is divided, and that every structure gets it right however it is divided."""

from dataclasses import replace

import pytest
import torch

from autotune import VarlenProblem
from autotune.attention.config import HopperConfig, RaggedConfig
from autotune.attention.inputs import Batch, hostile_inputs, with_options
from autotune.attention.kernels import launch, schedule
from autotune.measure import correctness
from tests.attention.test_kernels import assert_matches, call
from tests.support import DEVICE, site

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


@pytest.mark.parametrize(("queries", "parts"), [(80, 1), (112, 2), (176, 1)])
def test_tiles_that_would_fill_one_wave_and_a_bit_are_halved(queries, parts, monkeypatch):
    problem = VarlenProblem(1, 1, 32, causal=True, page_size=16)
    assert parts_of(Batch([500], [queries]), monkeypatch, problem=problem, processors=6) == {0: parts}


def test_very_long_tiles_that_would_leave_processors_idle_take_two_waves(monkeypatch):
    problem = VarlenProblem(1, 1, 32, causal=True, page_size=16)
    assert parts_of(Batch([600], [64]), monkeypatch, problem=problem, processors=6) == {0: 3}


def test_decode_steps_beside_them_stay_whole_where_their_halves_would_make_a_third_wave(monkeypatch):
    problem = VarlenProblem(1, 1, 32, causal=True, page_size=16)
    assert parts_of(Batch([600, 260], [64, 1]), monkeypatch, problem=problem, processors=6) == {0: 3, 1: 1}


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(("decodes", "parts"), [(64, 1), (40, 2)])
def test_decode_steps_that_keep_memory_busy_stay_whole_beside_a_prompt(decodes, parts, monkeypatch):
    problem, batch = (
        VarlenProblem(8, 1, 128, causal=True, page_size=64),
        Batch([4096] * decodes + [2048], [1] * decodes + [2048]),
    )
    assert parts_of(batch, monkeypatch, HopperConfig(128, 128), problem, processors=132)[0] == parts


def test_a_prompt_that_would_end_the_batch_late_runs_before_the_decode_steps(monkeypatch):
    problem = VarlenProblem(1, 1, 32, causal=True, page_size=16)
    assert (
        next(iter(parts_of(Batch([96] * 4 + [128], [1] * 4 + [128]), monkeypatch, problem=problem, processors=6))) == 4
    )


def test_with_no_programs_to_aim_at_nothing_is_split(monkeypatch):
    assert parts_of(Batch([300], [2]), monkeypatch, replace(SMALL, programs=0)) == {0: 1}


def test_parts_that_a_window_leaves_empty(monkeypatch):
    assert parts_of(Batch([300], [20]), monkeypatch, problem=replace(PAGED, window=90))[0] > 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config",
    [None, pytest.param(HopperConfig(128, 128, rescale_late=True), marks=on_hopper)],
    ids=["default", "hopper"],
)
def test_a_graph_replays_on_any_other_mix(config):
    problem = VarlenProblem(8, 2, 128, causal=True, page_size=64)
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
