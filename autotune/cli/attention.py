"""`autotune decode`, `autotune mla` and `autotune varlen`."""

from typing import Annotated

from typer import Option

from autotune.cli.options import Shared, with_shared_flags
from autotune.kernels.attention.problem import AttentionProblem, DecodeProblem, MLAProblem, VarlenProblem

Heads = Annotated[int, Option(help="Query heads on this GPU.")]
HeadDim = Annotated[int, Option(help="The width of a query and a key.")]
ValueDim = Annotated[int | None, Option(help="The width of a value.  [default: --head-dim]")]
PageSize = Annotated[int, Option(help="Tokens in a page of the cache.")]
Window = Annotated[int | None, Option(help="The sliding window, counting the current token.")]
Queries = Annotated[int, Option(help="Query tokens of a request, up to 8, for speculative decoding.")]
Dtype = Annotated[str, Option(help="Of the queries: bf16 or fp16.")]
KvDtype = Annotated[str | None, Option(help="Of the cache: the same, or fp8.")]
MaxRequests = Annotated[int | None, Option(help="The largest bucket.  [default: 256]")]


def _run(problem: AttentionProblem, shared: Shared, function: str, largest: int | None) -> None:
    from autotune.cli.tuning import run
    from autotune.targets.attention import AttentionTarget

    run(AttentionTarget(problem), shared, function, largest)


@with_shared_flags
def decode(
    shared: Shared,
    heads: Heads = 32,
    kv_heads: Annotated[int, Option(help="Key and value heads on this GPU.")] = 8,
    head_dim: HeadDim = 128,
    value_dim: ValueDim = None,
    page_size: PageSize = 16,
    window: Window = None,
    queries: Queries = 1,
    dtype: Dtype = "bf16",
    kv_dtype: KvDtype = None,
    max_requests: MaxRequests = None,
) -> None:
    """Tune paged decode attention. Sizes that you leave out are those of Llama 3 8B."""
    problem = DecodeProblem(heads, kv_heads, head_dim, value_dim, page_size, window, queries, dtype, kv_dtype)
    _run(problem, shared, "decode_attention", max_requests)


@with_shared_flags
def mla(
    shared: Shared,
    heads: Heads = 16,
    latent: Annotated[int, Option(help="The width of the part of a key that is also its value.")] = 512,
    rope: Annotated[int, Option(help="The width of the rest.")] = 64,
    page_size: PageSize = 64,
    queries: Queries = 1,
    dtype: Dtype = "bf16",
    kv_dtype: KvDtype = None,
    max_requests: MaxRequests = None,
) -> None:
    """Tune MLA decode. Sizes that you leave out are those of DeepSeek-V3 at TP 8."""
    _run(MLAProblem(heads, latent, rope, page_size, queries, dtype, kv_dtype), shared, "mla_decode", max_requests)


@with_shared_flags
def varlen(
    shared: Shared,
    heads: Heads = 16,
    kv_heads: Annotated[int | None, Option(help="Key and value heads on this GPU.  [default: --heads]")] = None,
    head_dim: HeadDim = 128,
    value_dim: ValueDim = None,
    causal: Annotated[bool, Option("--causal", help="A query sees no later key.")] = False,
    window: Window = None,
    page_size: Annotated[int | None, Option(help="Tokens in a page.  [default: keys are packed]")] = None,
    dtype: Dtype = "bf16",
    kv_dtype: KvDtype = None,
    max_tokens: Annotated[int | None, Option(help="The largest bucket.  [default: 16384]")] = None,
) -> None:
    """Tune attention over ragged batches. A bucket is the length of the longest sequence."""
    kv_heads = heads if kv_heads is None else kv_heads
    problem = VarlenProblem(heads, kv_heads, head_dim, value_dim, causal, window, page_size, dtype, kv_dtype)
    _run(problem, shared, "varlen_attention", max_tokens)
