"""Bad numbers on the device must not lead outside a tensor. Each tensor lies between guards that would show it."""

import pytest
import torch

import autotune
from tests.attention.test_op import CALLS, decode_call, mla_call, sparse_call, varlen_call
from tests.support import HERE

GUARD = 1 << 15
BAD_OFFSETS = [[0, 4, -1], [0, -4, 8], [8, 4, 0], [-9, 20, 27], [0, 2**31 - 1, 27], [0, 20, 10**6], [-(2**31), 5, 0]]


def guarded(tensor, fill):
    """A copy of the tensor in the middle of a larger block, and that block."""
    block = torch.full((tensor.numel() + 2 * GUARD,), fill, dtype=tensor.dtype, device=HERE)
    return block[GUARD:-GUARD].view(tensor.shape).copy_(tensor), block


def assert_stays_inside(name, given, **bad):
    """A read outside would meet NaN and spread it, and a write outside would change a guard."""
    function = getattr(autotune, name)
    out, block = guarded(function(**given), 7)
    for key, value in given.items():
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            given[key] = guarded(value.nan_to_num(0, 0, 0), torch.nan)[0]
    bad = {key: torch.as_tensor(value, device=HERE) for key, value in bad.items()}
    function(**given | bad, out=out)
    assert out.isfinite().all() and (block[:GUARD] == 7).all() and (block[-GUARD:] == 7).all()


@pytest.mark.parametrize("which", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("offsets", BAD_OFFSETS, ids=str)
def test_offsets_that_go_backwards_or_beyond_the_tensor(which, offsets):
    for causal in (False, True):
        given = varlen_call() | {"causal": causal}
        assert_stays_inside("varlen_attention", given, **{which: torch.tensor(offsets, dtype=torch.int32)})


def test_offsets_that_only_64_bits_hold():
    assert_stays_inside(
        "varlen_attention", varlen_call(), cu_seqlens_q=[0, 2**32 + 3, 27], cu_seqlens_k=[-(2**33), 9, 2**40]
    )


def paged_varlen_call():
    given, ragged = decode_call(), varlen_call()
    pages = {"k": given["k_cache"], "v": given["v_cache"], "block_table": given["block_table"]}
    return ragged | pages | {"seq_lens": given["seq_lens"], "cu_seqlens_k": None}


PAGED = {"decode_attention": decode_call, "mla_decode": mla_call, "varlen_attention": paged_varlen_call}


@pytest.mark.parametrize("name", PAGED)
@pytest.mark.parametrize("beyond", [0, 1, 2**30, 2**32])
def test_page_ids_beyond_the_pool(name, beyond):
    given = PAGED[name]()
    pages = len(next(given[key] for key in ("k_cache", "kv_cache", "k") if key in given))
    table = given["block_table"].to(torch.int64 if beyond == 2**32 else torch.int32).clone()
    table[0, 0], table[1] = pages + beyond, pages + beyond
    assert_stays_inside(name, given, block_table=table)


@pytest.mark.parametrize("name", PAGED)
@pytest.mark.parametrize("lengths", [[10**6, 9], [-5, 2**31 - 1], [-(2**31), 0]], ids=str)
def test_lengths_beyond_the_table(name, lengths):
    assert_stays_inside(name, PAGED[name](), seq_lens=torch.tensor(lengths, dtype=torch.int32))


@pytest.mark.parametrize("starts", [[-100, 10**6], [2**31 - 1, -(2**31)]], ids=str)
def test_starts_outside_the_request(starts):
    assert_stays_inside("decode_attention", decode_call(), seq_starts=torch.tensor(starts, dtype=torch.int32))


@pytest.mark.parametrize("beyond", [0, 1, 2**30, 2**32, -(2**31)])
def test_indices_beyond_the_cache(beyond):
    given = sparse_call()
    indices = given["indices"].to(torch.int64 if beyond == 2**32 else torch.int32).clone()
    indices[0, 5] = indices[1] = given["kv_cache"].shape[:2].numel() + beyond
    assert_stays_inside("sparse_mla", given, indices=indices)


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_an_output_that_is_an_input_gets_the_right_result(name):
    for _ in range(2):  # on a GPU, the second call could be a replay
        q, k, v = torch.randn(3, 300, 2, 32, dtype=torch.bfloat16, device=HERE)
        given, offsets = {"q": q, "k": k, "v": v}, torch.tensor([0, 300], dtype=torch.int32, device=HERE)
        expected = autotune.varlen_attention(q, k, v, offsets, offsets, 300, 300)
        assert autotune.varlen_attention(q, k, v, offsets, offsets, 300, 300, out=given[name]) is given[name]
        assert torch.equal(given[name], expected)


def test_an_output_that_overlaps_an_input_in_part_after_one_that_did_not():
    k, v = torch.randn(2, 300, 2, 32, dtype=torch.bfloat16, device=HERE)
    block = torch.randn(900, 2, 32, dtype=torch.bfloat16, device=HERE)
    offsets = torch.tensor([0, 300], dtype=torch.int32, device=HERE)
    expected = autotune.varlen_attention(block[:300], k, v, offsets, offsets, 300, 300)
    for start in (600, 600, 150):
        out = block[start : start + 300]
        autotune.varlen_attention(block[:300], k, v, offsets, offsets, 300, 300, out=out)
        assert torch.equal(out, expected)


@pytest.mark.parametrize("name", CALLS)
def test_autograd_notices_that_a_tensor_it_saved_was_written(name):
    function, given = getattr(autotune, name), CALLS[name]()
    out = function(**given)
    weight = torch.ones_like(out, requires_grad=True)
    product = (weight * out).sum()
    function(**given, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
