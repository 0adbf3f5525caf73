"""The flags of `autotune decode`, `mla`, `sparse-mla` and `varlen`."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option

Heads = Annotated[int | None, Option(help="Query heads.")]
KvHeads = Annotated[int | None, Option(help="Key and value heads.")]
HeadDim = Annotated[int | None, Option(help="The width of a query and a key.  [default: 128]")]
ValueDim = Annotated[int | None, Option(help="The width of a value.  [default: --head-dim]")]
PageSize = Annotated[
    int | None, Option("--page-size", "--block-size", help="Tokens in a page of the cache.  [default: 16; for MLA, 64]")
]
Latent = Annotated[int | None, Option(help="The width of the part of a key that is also its value.")]
Rope = Annotated[int | None, Option(help="In MLA, the width of a key beyond its latent.  [default: 64]")]
Window = Annotated[int | None, Option(help="The sliding window, counting the current token.")]
Queries = Annotated[int | None, Option(help="Query tokens of a request, up to 8, for speculative decoding.")]
Dtype = Annotated[str | None, Option(help="Of the queries: bf16 or fp16, or fp8 over an fp8 cache.  [default: bf16]")]
KvDtype = Annotated[str | None, Option("--kv-dtype", "--kv-cache-dtype", help="Of the cache: the same, or fp8.")]
MaxRequests = Annotated[int | None, Option(help="The largest bucket.  [default: 256]")]


@dataclass(frozen=True)
class DecodeFlags:
    """Tune paged decode attention. Sizes that you leave out are those of --model, or else of Llama 3 8B."""

    heads: Heads = None
    kv_heads: KvHeads = None
    head_dim: HeadDim = None
    value_dim: ValueDim = None
    page_size: PageSize = None
    window: Window = None
    queries: Queries = None
    dtype: Dtype = None
    kv_dtype: KvDtype = None
    max_requests: MaxRequests = None


@dataclass(frozen=True)
class MLAFlags:
    """Tune MLA decode. Sizes that you leave out are those of --model, or else of DeepSeek-V3 at TP 8."""

    heads: Heads = None
    latent: Latent = None
    rope: Rope = None
    page_size: PageSize = None
    queries: Queries = None
    dtype: Dtype = None
    kv_dtype: KvDtype = None
    max_requests: MaxRequests = None


@dataclass(frozen=True)
class SparseMLAFlags:
    """Tune sparse MLA. Sizes that you leave out are those of --model, or else of DeepSeek-V3.2 at TP 8."""

    heads: Heads = None
    latent: Latent = None
    rope: Rope = None
    topk: Annotated[int | None, Option(help="The keys that the indexer chooses for a token.")] = None
    page_size: PageSize = None
    dtype: Dtype = None
    kv_dtype: Annotated[
        str | None, Option("--kv-dtype", "--kv-cache-dtype", help="Of the cache: the same, or fp8 as vLLM packs it.")
    ] = None
    max_tokens: Annotated[int | None, Option(help="The largest bucket.  [default: 2048]")] = None


@dataclass(frozen=True)
class VarlenFlags:
    """Tune attention over ragged batches; by default 16 heads, each with its own keys. A bucket is a longest length."""

    heads: Heads = None
    kv_heads: KvHeads = None
    head_dim: HeadDim = None
    value_dim: ValueDim = None
    causal: Annotated[bool, Option("--causal", help="A query sees no later key.")] = False
    window: Window = None
    page_size: Annotated[int | None, Option(help="Tokens in a page.  [default: keys are packed]")] = None
    dtype: Dtype = None
    kv_dtype: KvDtype = None
    max_tokens: Annotated[int | None, Option(help="The largest bucket.  [default: 16384]")] = None


AttentionFlags = DecodeFlags | MLAFlags | SparseMLAFlags | VarlenFlags
