import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

import autotune
from autotune.attention import op, sparse
from autotune.attention.config import SplitConfig
from autotune.attention.inputs import Batch, hostile_inputs
from autotune.measure import correctness
from autotune.target import Case
from tests.support import DEVICE, HERE, site, store

DECODE = autotune.DecodeProblem(4, 2, 32)


def decode_call(lengths=(40, 9), problem=DECODE):
    args = hostile_inputs(problem, Batch(lengths), "apart", site())
    return {
        "q": args.q[:, 0],
        "k_cache": args.k,
        "v_cache": args.v,
        "block_table": args.block_table,
        "seq_lens": args.seq_lens,
    }


def mla_call():
    given = decode_call(problem=autotune.MLAProblem(4, 32, 16))
    return {"kv_cache": given.pop("k_cache")[:, :, 0], "latent": given.pop("v_cache").shape[-1], "scale": 0.1, **given}


def sparse_call():
    args = sparse.hostile_inputs(autotune.SparseMLAProblem(4, 32, 16, 40, 16), 3, False, site())
    return {"q": args.q[:, 0], "kv_cache": args.k[:, :, 0], "indices": args.block_table, "latent": 32, "scale": 0.1}


def varlen_call(keys=(20, 7), queries=(20, 7)):
    args = hostile_inputs(autotune.VarlenProblem(4, 2, 32), Batch(keys, queries), "apart", site())
    offsets = {"cu_seqlens_q": args.cu_seqlens_q, "cu_seqlens_k": args.cu_seqlens_k}
    return {
        "q": args.q,
        "k": args.k[0],
        "v": args.v[0],
        **offsets,
        "max_seqlen_q": max(queries),
        "max_seqlen_k": max(keys),
    }


CALLS = {
    "decode_attention": decode_call,
    "mla_decode": mla_call,
    "sparse_mla": sparse_call,
    "varlen_attention": varlen_call,
}


@pytest.fixture
def launched(monkeypatch):
    configs, launch = [], op.launch
    monkeypatch.setattr(op, "launch", lambda *given: (launch(*given), configs.append(given[2])))
    return configs


def sdpa(q, k, v, **keywords):
    q, k, v = (each.float().transpose(0, 1) for each in (q, k, v))
    return scaled_dot_product_attention(q, k, v, enable_gqa=True, **keywords).transpose(0, 1)


def test_decode_agrees_with_torch_and_the_window_counts_the_current_token():
    given = decode_call()
    k, v = (given[name][given["block_table"][0, :3].long()].flatten(0, 1)[:40] for name in ("k_cache", "v_cache"))
    for window, seen in ((None, 40), (5, 5)):
        result = autotune.decode_attention(**given, window=window, k_scale=2.0, v_scale=torch.tensor(3.0, device=HERE))
        torch.testing.assert_close(
            result[:1].float(), sdpa(given["q"][:1], 2 * k[-seen:], 3 * v[-seen:].float()), rtol=0.01, atol=0.03
        )


@pytest.mark.parametrize("causal", [False, True])
def test_varlen_agrees_with_torch(causal):
    given = varlen_call()
    expected = sdpa(*(given[name][20:27] for name in "qkv"), is_causal=causal)
    torch.testing.assert_close(
        autotune.varlen_attention(**given, causal=causal)[20:].float(), expected, rtol=0.01, atol=0.01
    )


@pytest.mark.parametrize("name", CALLS)
def test_out_and_torch_compile_give_the_same_bits(name):
    function, given = getattr(autotune, name), CALLS[name]()
    expected, lse = function(**given, return_lse=True)
    for out in (torch.empty_like(expected), torch.empty_like(expected.mT).contiguous().mT):
        assert function(**given, out=out) is out and torch.equal(out, expected)
    compiled = torch.compile(
        lambda: function(**given, return_lse=True), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    assert all(map(torch.equal, compiled(), (expected, lse)))


def test_fp8_queries_give_bf16_or_the_type_of_out_and_take_their_scale_in_any_form():
    given = decode_call(problem=autotune.DecodeProblem(4, 2, 32, dtype="fp8", kv_dtype="fp8"))
    wide = autotune.decode_attention(**given | {"q": given["q"].half() * 2})
    for scale in (2.0, torch.tensor(2.0, device=HERE), torch.full((2,), 2.0, device=HERE)):
        result = autotune.decode_attention(**given, q_scale=scale)
        assert result.dtype == torch.bfloat16
        torch.testing.assert_close(result.half(), wide, rtol=0.01, atol=0.01)
    compiled = torch.compile(autotune.decode_attention, fullgraph=True, backend="aot_eager")
    for function in (autotune.decode_attention, compiled):
        out = function(**given, q_scale=2.0, out=torch.empty_like(wide))
        torch.testing.assert_close(out, wide, rtol=0.003, atol=0.003)


def test_an_empty_batch_launches_nothing(launched):
    given = decode_call()
    empty = {name: given[name][:0] for name in ("q", "block_table", "seq_lens")}
    assert autotune.decode_attention(**{**given, **empty}).shape == (0, 4, 32)
    assert not launched


def allocated_bytes(function, given):
    class Allocations(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func is torch.Tensor.new_empty and result.numel():
                sizes.append(result.nbytes)
            return result

    sizes = []
    with Allocations():
        function(**given)
    return sum(sizes)


def test_the_config_goes_by_the_batch_size_alone_and_scratch_does_not_grow_with_context(home, launched):
    store(home, DECODE, {2: (config := SplitConfig(block_n=64))})
    totals = [allocated_bytes(autotune.decode_attention, decode_call(lengths)) for lengths in ((3, 3), (2000, 1000))]
    assert launched == [config, config] and totals[0] == totals[1] > 0


def test_the_scratch_of_a_ragged_batch_does_not_grow_with_context():
    totals = [allocated_bytes(autotune.varlen_attention, varlen_call(keys)) for keys in ((20, 7), (2000, 1000))]
    assert totals[0] == totals[1] > 0


@pytest.mark.parametrize(
    ("name", "argument", "spoil"),
    [
        ("decode_attention", "q", lambda q: q.float()),
        ("decode_attention", "q", lambda q: q.to(torch.float8_e4m3fn)),
        ("decode_attention", "q_scale", lambda given: 2.0),
        ("sparse_mla", "q", lambda q: q.to(torch.float8_e4m3fn)),
        ("decode_attention", "q", lambda q: q[:, None].expand(-1, 9, -1, -1)),
        ("decode_attention", "q", lambda q: q.mT.contiguous().mT),
        ("decode_attention", "q", lambda q: q[:, :3]),
        ("decode_attention", "k_cache", lambda k: k.half()),
        ("decode_attention", "k_cache", lambda k: k[..., :16]),
        ("decode_attention", "v_cache", lambda v: v[:, :8]),
        ("decode_attention", "block_table", lambda table: table[:1]),
        ("decode_attention", "seq_lens", lambda lengths: lengths.float()),
        ("decode_attention", "seq_lens", lambda lengths: lengths.to("meta")),
        ("decode_attention", "window", lambda given: 0),
        ("decode_attention", "scale", lambda given: -1.0),
        ("decode_attention", "softcap", lambda given: "30"),
        ("decode_attention", "sinks", lambda given: torch.zeros(3, device=HERE)),
        ("decode_attention", "k_scale", lambda given: torch.ones(3, device=HERE)),
        ("decode_attention", "out", lambda given: torch.ones(2, 4, 32, device=HERE)),
        ("decode_attention", "config", lambda given: {"structure": "ragged"}),
        ("mla_decode", "kv_cache", lambda cache: cache[..., :40]),
        ("mla_decode", "kv_cache", lambda cache: cache[:, :, None]),
        ("mla_decode", "latent", lambda latent: 49),
        ("mla_decode", "scale", lambda scale: None),
        ("sparse_mla", "q", lambda q: q[:, None]),
        ("sparse_mla", "kv_cache", lambda cache: cache[..., :40]),
        ("sparse_mla", "kv_cache", lambda cache: cache.view(torch.uint8)),
        ("sparse_mla", "kv_cache", lambda cache: cache.to(torch.float8_e4m3fn)),
        ("sparse_mla", "indices", lambda indices: indices[:2]),
        ("sparse_mla", "indices", lambda indices: indices[:, :0]),
        ("sparse_mla", "indices", lambda indices: indices.float()),
        ("sparse_mla", "scale", lambda scale: None),
        ("varlen_attention", "k", lambda k: k[None]),
        ("varlen_attention", "cu_seqlens_k", lambda offsets: offsets[:2]),
        ("varlen_attention", "max_seqlen_q", lambda longest: torch.tensor(longest)),
        ("varlen_attention", "seq_lens", lambda given: torch.ones(2, device=HERE).int()),
    ],
)
def test_a_bad_argument_is_named_before_any_launch(name, argument, spoil, launched):
    given = CALLS[name]()
    with pytest.raises(autotune.InputError, match=rf"\b{argument}\b"):
        getattr(autotune, name)(**{**given, argument: spoil(given.get(argument))})
    assert not launched


@pytest.mark.parametrize("problem", [DECODE, autotune.VarlenProblem(4, 2, 32)], ids=["decode", "varlen"])
def test_a_winner_is_checked_with_the_options_that_compile_to_other_code(problem):
    target = autotune.AttentionTarget(problem)
    args, config = target.inputs(Case(2, "options"), site()), problem.default_config(2, DEVICE)
    assert "options" in target.hard_kinds and args.softcap and args.sinks is not None
    (out, lse), expected = target.launch(args, config, DEVICE), target.reference(args, config)
    correctness.check((out, lse), expected)
    with pytest.raises(correctness.WrongResultError):
        correctness.check((out, 1.1 * lse), expected)


@pytest.mark.parametrize("has_queries", [False, True])
def test_mlas_rotary_queries_may_lie_apart(has_queries):
    call = mla_call()
    whole = call.pop("q")[:, None] if has_queries else call.pop("q")
    latents, ropes = whole[..., :32].contiguous(), whole[..., 32:]
    assert autotune.mla_decode(latents, q_rope=ropes, **call).equal(autotune.mla_decode(whole, **call))
    for name, wrong in (("q", (whole, ropes)), ("q_rope", (latents, latents)), ("q_rope", (latents, ropes.float()))):
        with pytest.raises(autotune.InputError, match=f"^{name} "):
            autotune.mla_decode(wrong[0], q_rope=wrong[1], **call)
