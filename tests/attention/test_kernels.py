"""The portable kernels against the float32 reference. Unused pages and slots hold NaN in every test."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import autotune
from autotune import DecodeProblem, MLAProblem, VarlenProblem
from autotune.attention.config import RaggedConfig, SplitConfig
from autotune.attention.inputs import LAYOUTS, PAGE_STRIDE_BYTES, Batch, hostile_inputs
from autotune.attention.kernels.launch import launch
from autotune.attention.reference import reference
from autotune.measure import correctness
from autotune.target import Expected
from tests.support import DEVICE, H100, HERE, site

FINE = SplitConfig(block_n=16, programs=8)
RAGGED = RaggedConfig(block_m=16, block_n=16, warps=1, head_group=2, programs=8, least_tiles=1)
IN_PAGE = replace(FINE, in_page=True)
each_split = pytest.mark.parametrize("config", [None, FINE, IN_PAGE], ids=["default", "fine", "in-page"])
each_ragged = pytest.mark.parametrize("config", [None, RAGGED], ids=["default", "small"])


def call(problem, args, config=None, **keywords):
    heads = problem.geometry()
    shared = {"scale": args.scale, "config": config, "return_lse": True, "q_scale": args.q_scale, **keywords}
    paged = args.block_table, args.seq_lens
    if problem.op == "mla":
        more = {"latent": problem.latent, "kv_scale": args.k_scale, "seq_starts": args.seq_starts}
        return autotune.mla_decode(args.q, args.k[:, :, 0], *paged, **more, **shared)
    shared |= {name: getattr(args, name) for name in ("softcap", "sinks", "k_scale", "v_scale")} | {
        "window": problem.window
    }
    if problem.op == "decode":
        return autotune.decode_attention(args.q, args.k, args.v, *paged, seq_starts=args.seq_starts, **shared)
    k, v = (args.k, args.v) if heads.page_size else (args.k[0], args.v[0])
    more = {"causal": problem.causal, "block_table": args.block_table, "seq_lens": args.seq_lens}
    return autotune.varlen_attention(
        args.q, k, v, args.cu_seqlens_q, args.cu_seqlens_k, len(args.q), 1, **more, **shared
    )


def assert_matches(problem, args, result, lse):
    expected, expected_lse = reference(problem.geometry(), args)
    assert result.dtype == (torch.float16 if problem.dtype == "fp16" else torch.bfloat16)
    correctness.check(result, Expected(expected, 0.002 if problem.dtype == "fp16" else 0.01))
    torch.testing.assert_close(lse, expected_lse, rtol=0, atol=1e-2 if problem.dtype == "fp8" else 2e-3)


def assert_right(problem, batch, config=None, layout="apart", **changes):
    args = hostile_inputs(problem, batch, layout, site())._replace(**changes)
    with correctness.Poison():
        result, lse = call(problem, args, config)
    assert_matches(problem, args, result, lse)
    return args, result


def sinks(problem):
    return torch.linspace(-2, 6, problem.heads, device=HERE)


@each_split
@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (6, 2), (20, 1)], ids=["mha", "gqa", "mqa"])
def test_decode_and_a_padded_request_gives_zeros(heads, kv_heads, config):
    _, result = assert_right(DecodeProblem(heads, kv_heads, 64), Batch([300, 0, 1, 17]), config)
    assert not result[1].any()


@each_split
@pytest.mark.parametrize(("dtype", "kv_dtype"), [("fp16", None), ("bf16", "fp8"), ("fp16", "fp8"), ("fp8", "fp8")])
def test_decode_with_each_cache_type(dtype, kv_dtype, config):
    assert_right(DecodeProblem(4, 2, 64, dtype=dtype, kv_dtype=kv_dtype), Batch([150, 3]), config)


@pytest.mark.parametrize("dtype", ["bf16", "fp8"])
@pytest.mark.parametrize(
    ("problem", "config"),
    [
        (DecodeProblem(6, 2, 192, 96, queries=3), replace(FINE, block_n=64, swap=True)),
        (DecodeProblem(2, 1, 72), FINE),  # Its last piece is too narrow for pairs, and for a product in fp8.
        (DecodeProblem(2, 1, 61), FINE),
        (MLAProblem(4, 128, 32), FINE),
        (VarlenProblem(4, 2, 64, causal=True, page_size=16), RAGGED),
        (VarlenProblem(2, 2, 64), replace(RAGGED, block_m=64)),
    ],
)
def test_each_way_to_multiply_an_fp8_cache(problem, config, dtype):
    batch = Batch([90, 3], [20, 3] if problem.op == "varlen" else None)
    assert_right(replace(problem, dtype=dtype, kv_dtype="fp8"), batch, config)


@pytest.mark.parametrize(
    ("problem", "config", "layout"),
    [
        (DecodeProblem(32, 4, 64, dtype="fp8", kv_dtype="fp8"), IN_PAGE, "apart"),
        (DecodeProblem(6, 2, 64, 32, queries=2, window=50, kv_dtype="fp8"), FINE, "head_major"),
        (DecodeProblem(4, 4, 32, 64, kv_dtype="fp8"), replace(FINE, block_n=64, swap=True), "page_first"),
    ],
)
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_twin_heads_each_keep_their_own_keys_scales_and_sinks(problem, config, layout, softcap):
    config = replace(config, twins=True)
    assert_right(problem, Batch([90, 3, 0]), config, layout, sinks=sinks(problem), softcap=softcap)


@pytest.mark.parametrize("page_size", [1, 16, 32, 64, 544])
def test_each_page_size(page_size):
    assert_right(DecodeProblem(4, 1, 128, page_size=page_size), Batch([600, 65]))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("page_size", "block_n", "programs"), [(544, 32, 1), (64, 64, 8), (64, 16, 32)])
def test_tiles_within_a_page_where_the_keys_begin_inside_one(page_size, block_n, programs, layout):
    problem = DecodeProblem(4, 1, 128, page_size=page_size, window=301, queries=2)
    config = replace(IN_PAGE, block_n=block_n, programs=programs, swap=block_n == 64)
    args = hostile_inputs(problem, Batch([700, 305, 40]), layout, site())
    args.v[args.block_table[2, 0], :7] = torch.nan
    args = args._replace(seq_starts=torch.tensor([0, 0, 7], device=HERE))
    assert_matches(problem, args, *call(problem, args, config))


def test_tiles_that_would_cross_a_page_are_refused():
    with pytest.raises(autotune.InputError, match="divides the page size, 544"):
        assert_right(DecodeProblem(4, 1, 128, page_size=544), Batch([600]), replace(IN_PAGE, block_n=64))


def test_the_config_that_triton_compiles_wrongly_is_refused():
    with pytest.raises(autotune.InputError, match="swap needs at least 2 stages"):
        assert_right(MLAProblem(), Batch([600]), SplitConfig(block_n=64, stages=1, swap=True))


@pytest.mark.slow
@pytest.mark.parametrize("parts", [2, 4, 5, 17, 65, 260])
def test_each_number_of_parts_merges(parts):
    problem, device = DecodeProblem(3, 1, 24), replace(DEVICE, processors=parts)
    args = hostile_inputs(problem, Batch([16 * parts]), "apart", site())
    result, lse = torch.empty_like(args.q), args.q.new_empty(args.q.shape[:-1], dtype=torch.float32)
    with correctness.Poison():
        launch(problem, args, replace(FINE, programs=1), device, result, lse)
    assert_matches(problem, args, result, lse)


@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_each_cache_layout_without_a_copy(layout):
    args, _ = assert_right(DecodeProblem(4, 2, 128), Batch([70, 33]), layout=layout)
    assert args.k.is_contiguous() == (layout == "apart")


def test_a_cache_that_is_both_page_first_and_head_major_with_strided_columns():
    problem = DecodeProblem(4, 2, 32)
    args = hostile_inputs(problem, Batch([70, 33]), "apart", site())
    cache = torch.stack([args.k, args.v], 1).permute(0, 1, 3, 4, 2).contiguous().permute(0, 1, 4, 2, 3)
    assert_matches(problem, args, *call(problem, args._replace(k=cache[:, 0], v=cache[:, 1])))


@pytest.mark.parametrize(
    ("problem", "batch"),
    [
        (DecodeProblem(4, 1, 128, page_size=64), Batch([900, 300])),
        (VarlenProblem(4, 1, 128, causal=True, page_size=64), Batch([900, 300], [5, 1])),
        (MLAProblem(4, 128, 64), Batch([900, 300])),
    ],
    ids=["decode", "varlen", "mla"],
)
def test_a_cache_that_interleaves_its_layers_has_offsets_past_2_31_and_2_32(problem, batch):
    args, _ = assert_right(problem, batch, layout="interleaved")
    offsets = args.block_table.long() * args.k.stride(0)
    assert 2 * args.k.stride(0) == PAGE_STRIDE_BYTES
    assert ((offsets > 2**31) & (offsets < 2**32)).any() and (offsets > 2**32).any()


@each_split
@pytest.mark.parametrize("queries", [1, 3])
def test_pages_that_left_the_window_are_never_read(queries, config):
    args, _ = assert_right(DecodeProblem(4, 2, 64, window=70, queries=queries), Batch([333, 70, 5]), config)
    assert (args.block_table[0, :16] == -1).all()


@each_split
def test_soft_cap_sinks_and_left_padding(config):
    problem, starts = DecodeProblem(4, 2, 64), torch.tensor([37, 0, 9, 0], device=HERE)
    args = hostile_inputs(problem, Batch([200, 0, 9, 40]), "apart", site())
    args.v[args.block_table[0, :2].long()] = torch.nan
    args = args._replace(softcap=3.0, sinks=sinks(problem), seq_starts=starts)
    assert_matches(problem, args, *call(problem, args, config))


@each_split
@pytest.mark.parametrize(
    "problem", [DecodeProblem(8, 2, 64, queries=8), MLAProblem(16, 64, 32, queries=3)], ids=["decode", "mla"]
)
def test_several_causal_queries(problem, config):
    assert_right(problem, Batch([131, 8, 2, 0]), config)


@pytest.mark.parametrize(
    ("problem", "batch"),
    [(DecodeProblem(4, 2, 192, 128), Batch([150, 3])), (VarlenProblem(4, 2, 192, 128, True), Batch([40, 3], [40, 3]))],
    ids=["decode", "varlen"],
)
def test_values_narrower_than_keys(problem, batch):
    assert assert_right(problem, batch)[1].shape[-1] == 128


@pytest.mark.slow
def test_more_requests_than_the_plan_takes_in_one_step():
    assert_right(DecodeProblem(1, 1, 16), Batch([5] * 129 + [700, 0, 2]), replace(FINE, programs=32))


@each_split
@pytest.mark.parametrize(
    ("heads", "latent", "rope", "kv_dtype"),
    [(16, 512, 64, None), (16, 256, 64, None), (16, 512, 64, "fp8"), (40, 96, 24, None), (5, 64, 0, None)],
)
def test_mla(heads, latent, rope, kv_dtype, config):
    assert_right(MLAProblem(heads, latent, rope, kv_dtype=kv_dtype), Batch([200, 0, 7]), config)


def test_mla_and_varlen_in_fp16():
    assert_right(MLAProblem(16, 256, 64, dtype="fp16"), Batch([200, 0, 7]))
    assert_right(VarlenProblem(4, 2, 64, causal=True, dtype="fp16"), Batch([75, 20], [30, 20]))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [[2, 2], [2, 3, 4], [2, 0, 3, 4, 0, 0]])
def test_tiny_ragged_batches_of_16_heads_of_72_as_views_of_one_tensor(lengths, causal):
    args, _ = assert_right(VarlenProblem(16, 16, 72, causal=causal), Batch(lengths, lengths))
    assert args.q.untyped_storage().data_ptr() == args.v.untyped_storage().data_ptr()


@each_ragged
@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize(("causal", "window"), [(False, None), (True, None), (True, 20), (False, 20)])
def test_varlen_with_more_and_fewer_keys_than_queries(causal, window, page_size, config):
    problem = VarlenProblem(6, 2, 32, causal=causal, window=window, page_size=page_size)
    _, result = assert_right(problem, Batch([90, 0, 5, 0, 70], [35, 0, 9, 2, 1], spare_tokens=4), config)
    assert not result[-4:].any()


@each_ragged
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_varlen_over_an_fp8_cache_with_lengths_soft_cap_and_sinks(dtype, config):
    problem = VarlenProblem(4, 2, 64, causal=True, page_size=16, dtype=dtype, kv_dtype="fp8")
    lengths = {"seq_lens": torch.tensor([75, 20], device=HERE), "cu_seqlens_k": None}
    assert_right(problem, Batch([75, 20], [30, 20]), config, softcap=3.0, sinks=sinks(problem), **lengths)


@pytest.mark.slow
def test_more_sequences_than_the_search_takes_in_one_step():
    lengths = [0] * 255 + [3, 0, 20, 1]
    assert_right(VarlenProblem(1, 1, 16), Batch(lengths, lengths), RAGGED)


@pytest.mark.parametrize("head_dim", [256, 512])
def test_wide_heads(head_dim):
    assert_right(DecodeProblem(4, 2, head_dim, page_size=32), Batch([200, 1]))
    assert_right(VarlenProblem(2, 1, head_dim, causal=True), Batch([40, 1], [40, 1]))


@pytest.mark.slow
@settings(max_examples=40 if DEVICE.is_interpreter else 6)
@given(st.data())
def test_any_shape_lengths_and_tiling(data):
    draw, pick = data.draw, lambda *values: data.draw(st.sampled_from(values))
    kv_heads, keys = draw(st.integers(1, 3)), draw(st.lists(st.integers(0, 120), min_size=1, max_size=4))
    shape = {
        "heads": kv_heads * draw(st.integers(1, 5)),
        "kv_heads": kv_heads,
        "head_dim": draw(st.integers(8, 100)),
        "value_dim": pick(None, 24),
        "window": pick(None, 1, 33),
        "kv_dtype": pick(None, "fp8"),
        "page_size": pick(1, 7, 16),
    }
    if pick(False, True):
        problem, batch = DecodeProblem(**shape, queries=draw(st.integers(1, 8))), Batch(keys)
        config = SplitConfig(16, pick(16, 64), 4, 2, pick(False, True), False, pick(1, 8), pick(1, 2))
        config = replace(config, in_page=problem.page_size % config.block_n == 0 and pick(False, True))
    else:
        problem = VarlenProblem(**{**shape, "page_size": pick(None, 7)}, causal=pick(False, True))
        batch = Batch(keys, [draw(st.integers(0, 40)) for _ in keys], spare_tokens=1)
        config = RaggedConfig(pick(16, 64), pick(16, 64), 4, 2, pick(1, 4), pick(0, 1, 8), pick(1, 4))
    assert_right(problem, batch, config, pick(*LAYOUTS[:3]), sinks=pick(None, sinks(problem)))


@pytest.mark.gpu
@pytest.mark.parametrize("kv_dtype", [None, "fp8"])
@pytest.mark.parametrize(("page_size", "queries"), [(16, 1), (64, 8)])
@pytest.mark.parametrize("head_dim", [128, 192, 256, 512])
def test_the_compiler_gets_the_defaults_right(head_dim, page_size, queries, kv_dtype):
    problem = DecodeProblem(16, 2, head_dim, page_size=page_size, queries=queries, kv_dtype=kv_dtype)
    assert_right(problem, Batch([20_000, 9, 700]))


@pytest.mark.gpu
def test_prefetching_stays_within_the_cache():
    assert MLAProblem().default_config(3, H100).prefetch
    assert_right(MLAProblem(), Batch([20_000, 9, 700]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "problem",
    [DecodeProblem(8, 2, 256, page_size=32), DecodeProblem(8, 2, 512, page_size=32), MLAProblem(page_size=32)],
    ids=["256", "512", "mla"],
)
def test_a_graph_replays_at_much_shorter_and_much_longer_lengths(problem):
    args = hostile_inputs(problem, Batch([4095] * 8), "apart", site())
    args.seq_lens.fill_(300)
    call(problem, args)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result, lse = call(problem, args)
    for lengths in ([1, 2, 3, 0, 5, 33, 7, 8], [4095] * 8, [4095, 1, 0, 2000, 64, 31, 4000, 9]):
        args.seq_lens.copy_(torch.tensor(lengths))
        graph.replay()
        assert_matches(problem, args, result, lse)
        assert torch.equal(result, call(problem, args)[0])
