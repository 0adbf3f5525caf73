"""Runs a prefill and then a decode step over a paged KV cache: python examples/paged_attention.py.

Without a GPU, set TRITON_INTERPRET=1.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention

import autotune

HEADS, KV_HEADS, WIDTH, PAGE = 8, 2, 64, 16
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float16)


def ints(values: list[int] | list[list[int]]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32)


# Two requests have 40 and 20 tokens. Each row of the block table lists one request's pages, in any order.
k_cache = randn(5, PAGE, KV_HEADS, WIDTH)
v_cache = randn(5, PAGE, KV_HEADS, WIDTH)
block_table = ints([[3, 0, 4], [1, 2, -1]])

# The prefill packs both prompts into one tensor. Their keys and values are in the cache already.
prompts = autotune.varlen_attention(
    randn(60, HEADS, WIDTH),
    k_cache,
    v_cache,
    cu_seqlens_q=ints([0, 40, 60]),
    cu_seqlens_k=None,
    max_seqlen_q=40,
    max_seqlen_k=40,
    causal=True,
    block_table=block_table,
    seq_lens=ints([40, 20]),
)
print("prefill:", list(prompts.shape))

# A decode step has one query for each request. Its length counts the new token.
q = randn(2, HEADS, WIDTH)
step = autotune.decode_attention(q, k_cache, v_cache, block_table, seq_lens=ints([41, 21]))
print("decode:", list(step.shape))

# PyTorch gives the same for the first request, once its pages are gathered.
k, v = (cache[block_table[0]].flatten(0, 1)[:41].transpose(0, 1).float() for cache in (k_cache, v_cache))
expected = scaled_dot_product_attention(q[0, :, None].float(), k, v, enable_gqa=True)[:, 0]
torch.testing.assert_close(step[0].float(), expected, atol=2e-3, rtol=2e-3)
print("It matches PyTorch.")
