"""Both structures against the float32 reference, with scratch poisoned."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import autotune
from autotune.measure import correctness
from autotune.moe.activations import KINDS
from autotune.moe.config import DirectConfig, TiledConfig
from autotune.moe.kernels import routing
from autotune.moe.problem import MoEProblem
from autotune.moe.target import MoETarget
from autotune.target import Case
from tests.support import DEVICE, HERE, site

OVERLAP, TMA = DEVICE.arch.has_dependent_launch, DEVICE.arch.has_tma
REGISTERS, PREFETCH = 128 * (not DEVICE.arch.is_amd), 8 * (TMA and not DEVICE.is_interpreter)
DIRECT = DirectConfig(OVERLAP, up_block_n=32, up_block_k=128, down_block_n=32, down_block_k=64, up_registers=REGISTERS)
PLAIN = TiledConfig()
FANCY = TiledConfig(
    block_m=32, overlap=OVERLAP, sort_programs=4,
    up_block_n=128, up_block_k=256, up_group=4, up_swap=True, up_tma=TMA, up_stages=1,
    down_block_n=64, down_block_k=128, down_walk=2, down_group=2, down_swap=True, down_tma=TMA,
)  # fmt: skip
TAIL = 16 * DEVICE.arch.has_tails
LARGE = TiledConfig(block_m=64, up_tma=TMA, up_paired=True, up_tail=TAIL, down_tail=2 * TAIL, prefetch_mb=PREFETCH)
each_config = pytest.mark.parametrize(
    "config", [DIRECT, PLAIN, FANCY, LARGE], ids=["direct", "plain", "fancy", "large"]
)
FORMATS = {
    "bf16": {"dtype": "bf16"},
    "fp16": {"dtype": "fp16"},
    "block": {"dtype": "fp8"},
    "block-32": {"dtype": "fp8", "block_shape": (32, 32)},
    "block-1x64": {"dtype": "fp8", "block_shape": (1, 64)},
    "channel": {"dtype": "fp8", "scales": "channel"},
    "tensor": {"dtype": "fp8", "scales": "tensor"},
    "static": {"dtype": "fp8", "scales": "tensor", "static_scales": True},
}
SMALL = MoEProblem(4, 256, 128, 2, "fp8")


def call(problem, args, config):
    return autotune.fused_moe(**args._asdict(), block_shape=problem.block_shape, config=config)


def assert_right(problem, args, config):
    with correctness.Poison():
        result = call(problem, args, config)
    expected = MoETarget(problem).reference(args, config)
    assert result.dtype == args.x.dtype
    assert correctness.check(result, expected) <= expected.tolerance
    return result


def test_direct_gives_the_same_bits_when_its_tokens_read_each_block_together():
    args = inputs(SMALL, 3)
    assert assert_right(SMALL, args, replace(DIRECT, together=True)).equal(call(SMALL, args, DIRECT))


def inputs(problem, tokens, kind="uniform", seed=0):
    return MoETarget(problem).inputs(Case(tokens, kind), site(seed))


@each_config
@pytest.mark.parametrize("name", FORMATS)
def test_each_number_format(name, config):
    problem = MoEProblem(4, 256, 160, 2, **FORMATS[name])
    assert_right(problem, inputs(problem, 3 if config is DIRECT else 41), config)


@each_config
@pytest.mark.parametrize("activation", KINDS)
def test_each_activation(activation, config):
    problem = MoEProblem(2, 64, 64, 2, "fp16", activation=activation)
    assert_right(problem, inputs(problem, 4), config)


@each_config
@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": "fp8", "activation": "swigluoai"},
        {"swiglu_limit": 10},
        {"ungated": True, "global_experts": 5},
        {"dtype": "fp8", "input_dtype": "fp16", "activation": "situ", "activation_constants": (3,)},
    ],
    ids=["gpt-oss", "clamped", "ungated", "situ"],
)
def test_biases_with_clamps_and_padding(changes, config):
    problem = MoEProblem(3, 96, 80, 2, bias=True, **changes)
    assert_right(problem, inputs(problem, 3 if config is DIRECT else 19, "padded"), config)


@each_config
@pytest.mark.parametrize(("hidden", "intermediate", "dtype"), [(96, 704, "fp8"), (80, 1856, "bf16"), (203, 77, "fp8")])
def test_sizes_that_no_block_divides(hidden, intermediate, dtype, config):
    problem = MoEProblem(2, hidden, intermediate, 2, dtype)
    assert_right(problem, inputs(problem, 2), config)


@each_config
def test_gate_and_up_that_were_quantised_apart(config):
    problem = MoEProblem(2, 128, 192, 2, "fp8")
    args = inputs(problem, 2)
    assert_right(problem, args._replace(w1_scale=args.w1_scale[:, [0, 1, 2, 0]]), config)
    problem = MoEProblem(2, 128, 192, 2, "fp8", scales="tensor")
    args = inputs(problem, 2)
    assert_right(problem, args._replace(w1_scale=torch.cat([args.w1_scale, 3 * args.w1_scale], 1)), config)


@each_config
def test_ids_out_of_range_contribute_zero_even_over_nan(config):
    args = inputs(SMALL, 5, "padded")
    ids = args.topk_ids.long()
    ids[3, 0] = 2**32 + 1  # would be expert 1 in 32 bits
    result = assert_right(SMALL, args._replace(topk_ids=ids), config)
    assert args.x[1].isnan().all() and not result[1].any()


@each_config
def test_experts_held_elsewhere(config):
    problem = replace(SMALL, global_experts=12, topk=3)
    args = inputs(problem, 7, "padded")
    assert (args.expert_map == -1).sum() == 8
    assert_right(problem, args, config)


@each_config
def test_no_token_has_an_expert_here(config):
    args = inputs(SMALL, 2)
    assert not assert_right(SMALL, args._replace(topk_ids=torch.full_like(args.topk_ids, -1)), config).any()


@each_config
def test_all_choices_on_one_expert(config):
    args = inputs(SMALL, 2 if config is DIRECT else 70)
    assert_right(SMALL, args._replace(topk_ids=torch.full_like(args.topk_ids, 3)), config)


@each_config
def test_1024_experts_most_of_them_empty(config):
    problem = MoEProblem(1024, 32, 32, 4, "bf16")
    args = inputs(problem, 5)
    args.topk_ids[0, 0] = 1023
    assert_right(problem, args, config)


@pytest.mark.slow
@pytest.mark.parametrize("config", [LARGE, replace(LARGE, up_tma=False, up_swap=True)], ids=["tma", "swap"])
@pytest.mark.parametrize("dtype", ["fp8", "bf16"])
def test_loads_on_both_sides_of_a_tail(dtype, config):
    loads = torch.tensor([1, 16, 17, 32, 33, 64, 65, 80, 81, 96, 97])
    problem = MoEProblem(len(loads), 128, 128, 1, dtype)
    args = inputs(problem, int(loads.sum()))
    args.topk_ids[:, 0] = torch.repeat_interleave(loads)
    assert_right(problem, args, config)


@pytest.mark.slow
def test_loads_on_both_sides_of_the_longest_tail():
    loads = torch.tensor([64, 65, 192, 193])
    problem = MoEProblem(len(loads), 128, 128, 1, "bf16")
    args = inputs(problem, int(loads.sum()))
    args.topk_ids[:, 0] = torch.repeat_interleave(loads)
    assert_right(problem, args, replace(LARGE, block_m=128, up_tail=4 * TAIL, down_tail=4 * TAIL))


@pytest.mark.gpu
@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("dtype", ["fp8", "bf16"])
def test_a_row_has_the_same_bits_in_a_tail_as_in_a_whole_tile(dtype, paired):
    problem = MoEProblem(64, 1024, 512, 8, dtype)
    args, config = inputs(problem, 600, "skewed"), replace(LARGE, up_paired=paired)
    assert torch.equal(call(problem, args, config), call(problem, args, replace(config, up_tail=0, down_tail=0)))


@pytest.mark.parametrize(
    ("changes", "arch"),
    [
        ({"block_m": 32}, "sm_90"),
        ({"up_block_n": 32}, "sm_90"),
        ({"down_warps": 2}, "sm_90"),
        ({"up_tail": 64}, "sm_90"),
        ({}, "sm_89"),
        ({}, "sm_100"),
    ],
)
def test_a_tail_that_might_round_otherwise_is_refused(changes, arch):
    config = TiledConfig(block_m=64, up_tail=16, down_tail=16)
    assert SMALL.obstacle(config, autotune.device.named("sm_90")) is None
    assert "_tail" in SMALL.obstacle(replace(config, **changes), autotune.device.named(arch))


@pytest.mark.parametrize("programs", [1, 2])
def test_more_pairs_than_the_sort_takes_in_one_step(programs):
    problem = MoEProblem(16, 32, 32, 12, "bf16")
    assert_right(problem, inputs(problem, 190, "skewed"), TiledConfig(block_m=128, sort_programs=programs))


@each_config
def test_weights_past_two_to_the_31_elements(config):
    args = inputs(SMALL, 2)
    stride = 2**30 + 2**20  # the pages between the experts are never touched, so they cost a CPU nothing
    memory = torch.empty(3 * stride + 2**20, dtype=args.w1.dtype, device=HERE)
    w1 = memory.as_strided(args.w1.shape, (stride, *args.w1.stride()[1:])).copy_(args.w1)
    w2 = memory.as_strided(args.w2.shape, (stride, *args.w2.stride()[1:]), 2**19).copy_(args.w2)
    args.topk_ids[0] = torch.tensor([2, 3])
    assert torch.equal(assert_right(SMALL, args._replace(w1=w1, w2=w2), config), call(SMALL, args, config))


@each_config
def test_strided_and_misaligned_tensors(config):
    problem = MoEProblem(3, 64, 64, 2, "fp16")
    args = inputs(problem, 3)

    def shifted(tensor):
        return torch.nn.functional.pad(tensor, (1, 2))[..., 1:-2]

    odd = {"x": shifted(args.x), "w1": shifted(args.w1), "topk_ids": shifted(args.topk_ids)}
    assert_right(
        problem, args._replace(**odd, w2=args.w2.mT.contiguous().mT, topk_weights=args.topk_weights.half()), config
    )


@each_config
def test_nan_in_a_routed_row_reaches_only_that_row(config):
    args = inputs(SMALL, 3)
    args.x[1, 5] = torch.nan
    assert call(SMALL, args, config).isnan().any(dim=1).tolist() == [False, True, False]


@pytest.mark.slow
@settings(max_examples=40 if DEVICE.is_interpreter else 12)
@given(st.data())
def test_any_shape_routing_and_tiling(data):
    draw, pick = data.draw, lambda *values: data.draw(st.sampled_from(values))
    experts = draw(st.integers(1, 9))
    sizes = draw(st.integers(1, 300)), draw(st.integers(1, 200)), draw(st.integers(1, min(experts, 3)))
    problem = MoEProblem(experts, *sizes, **FORMATS[pick(*FORMATS)], global_experts=pick(None, experts + 3))
    block_m = pick(16, 32, 64)
    choices = {"up_block_n": pick(32, 64, 128), "down_block_n": pick(32, 128), "down_walk": pick(1, 4)}
    for gemm in ("up", "down"):
        choices |= {f"{gemm}_block_k": pick(32, 128), f"{gemm}_group": pick(1, 4)}
        choices |= {f"{gemm}_swap": pick(False, True), f"{gemm}_tma": TMA and pick(False, True)}
    tiled = TiledConfig(block_m, OVERLAP and pick(False, True), pick(1, 2, 8), up_paired=pick(False, True), **choices)
    config = pick(tiled, tiled, DIRECT, LARGE)
    tokens = draw(st.integers(1, 4 if config is DIRECT else 70))
    assert_right(
        problem,
        inputs(problem, tokens, pick("uniform", "skewed", "crowded", "padded"), draw(st.integers(0, 99))),
        config,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 100, 3000])
@pytest.mark.parametrize("dtype", ["fp8", "bf16"])
def test_a_graph_replays_under_new_routing_with_the_same_bits_each_time(dtype, tokens):
    problem, place = MoEProblem(128, 1024, 512, 8, dtype), site()
    target, config = MoETarget(problem), problem.default_config(tokens, DEVICE)
    args = target.inputs(Case(tokens, "uniform"), place)
    call(problem, args, config)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a host sync would fail the capture
        for _ in range(3):
            result = call(problem, args, config)
    for kind in ("skewed", "crowded", "padded"):
        new = target.inputs(Case(tokens, kind), place)
        for name in ("x", "topk_ids", "topk_weights"):
            getattr(args, name).copy_(getattr(new, name))
        eager = assert_right(problem, args, config)
        for _ in range(30):
            graph.replay()
            assert torch.equal(result, eager)


@pytest.mark.interpreter
def test_the_sort_prefetches_the_lowest_chosen_experts_and_nothing_else(monkeypatch):
    problem, asked = MoEProblem(8, 256, 160, 2), []
    args = inputs(problem, 3)
    args.topk_ids.copy_(torch.tensor([[7, 2], [-1, 2], [5, 7]]))
    monkeypatch.setattr(routing, "prefetch", lambda *span: asked.append([each.handle.data.item() for each in span]))
    target, config = MoETarget(problem), TiledConfig(prefetch_mb=1)
    correctness.check(target.launch(args, config, DEVICE), target.reference(args, config))
    pieces = [piece for expert in (2, 5, 7) for piece in args.w1[expert].flatten().split(1 << 16)]
    assert asked == [[piece.data_ptr(), piece.nbytes] for piece in pieces]
