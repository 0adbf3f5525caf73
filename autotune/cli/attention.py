"""`autotune decode`, `autotune mla` and `autotune varlen`."""

from typing import Annotated

from typer import Option

from autotune.cli.options import Shared, given, with_shared_flags
from autotune.errors import InputError
from autotune.kernels.attention.problem import AttentionProblem, DecodeProblem, MLAProblem, VarlenProblem
from autotune.models.split import Sizes

Heads = Annotated[int | None, Option(help="Query heads.")]
KvHeads = Annotated[int | None, Option(help="Key and value heads.")]
HeadDim = Annotated[int | None, Option(help="The width of a query and a key.  [default: 128]")]
ValueDim = Annotated[int | None, Option(help="The width of a value.  [default: --head-dim]")]
PageSize = Annotated[int | None, Option(help="Tokens in a page of the cache.  [default: 16; for MLA, 64]")]
Rope = Annotated[int | None, Option(help="In MLA, the width of a key beyond its latent.  [default: 64]")]
Window = Annotated[int | None, Option(help="The sliding window, counting the current token.")]
Queries = Annotated[int | None, Option(help="Query tokens of a request, up to 8, for speculative decoding.")]
Dtype = Annotated[str | None, Option(help="Of the queries: bf16 or fp16.  [default: bf16]")]
KvDtype = Annotated[str | None, Option(help="Of the cache: the same, or fp8.")]
MaxRequests = Annotated[int | None, Option(help="The largest bucket.  [default: 256]")]


def _run(kind: type[AttentionProblem], usual: Sizes, sizes: Sizes, shared: Shared, largest: int | None) -> None:
    if shared.engine not in (None, "native"):
        raise InputError(f"{shared.engine} reads no tuned file for attention. Drop --engine, to tune our kernel.")
    from autotune.cli.layers import attention_target
    from autotune.cli.tuning import run
    from autotune.models.attention import text_layers
    from autotune.models.files import read_model

    layers = [{**usual, **sizes}]
    if shared.model is not None:
        layers = text_layers(read_model(shared.model), sizes)
        if kind is VarlenProblem:  # a prompt's keys are not read from the cache
            layers = [{**layer, "causal": True, "kv_dtype": sizes.get("kv_dtype")} for layer in layers]
        elif ("latent" in layers[0]) != (kind is MLAProblem):
            has, command = ("has no", "decode") if kind is MLAProblem else ("has", "mla")
            raise InputError(f"{shared.model} {has} latent attention. Use `autotune {command}`.")
    run([attention_target(kind, layer, shared.split) for layer in layers], shared, largest)


@with_shared_flags
def decode(
    shared: Shared,
    heads: Heads = None,
    kv_heads: KvHeads = None,
    head_dim: HeadDim = None,
    value_dim: ValueDim = None,
    page_size: PageSize = None,
    window: Window = None,
    queries: Queries = None,
    dtype: Dtype = None,
    kv_dtype: KvDtype = None,
    max_requests: MaxRequests = None,
) -> None:
    """Tune paged decode attention. Sizes that you leave out are those of --model, or else of Llama 3 8B."""
    sizes = given(
        heads=heads, kv_heads=kv_heads, head_dim=head_dim, value_dim=value_dim, page_size=page_size, window=window,
        queries=queries, dtype=dtype, kv_dtype=kv_dtype,
    )  # fmt: skip
    _run(DecodeProblem, {"heads": 32, "kv_heads": 8}, sizes, shared, max_requests)


@with_shared_flags
def mla(
    shared: Shared,
    heads: Heads = None,
    latent: Annotated[int | None, Option(help="The width of the part of a key that is also its value.")] = None,
    rope: Rope = None,
    page_size: PageSize = None,
    queries: Queries = None,
    dtype: Dtype = None,
    kv_dtype: KvDtype = None,
    max_requests: MaxRequests = None,
) -> None:
    """Tune MLA decode. Sizes that you leave out are those of --model, or else of DeepSeek-V3 at TP 8."""
    sizes = given(
        heads=heads, latent=latent, rope=rope, page_size=page_size, queries=queries, dtype=dtype, kv_dtype=kv_dtype
    )
    _run(MLAProblem, {"heads": 16}, sizes, shared, max_requests)


@with_shared_flags
def varlen(
    shared: Shared,
    heads: Heads = None,
    kv_heads: KvHeads = None,
    head_dim: HeadDim = None,
    value_dim: ValueDim = None,
    causal: Annotated[bool, Option("--causal", help="A query sees no later key.")] = False,
    window: Window = None,
    page_size: Annotated[int | None, Option(help="Tokens in a page.  [default: keys are packed]")] = None,
    dtype: Dtype = None,
    kv_dtype: KvDtype = None,
    max_tokens: Annotated[int | None, Option(help="The largest bucket.  [default: 16384]")] = None,
) -> None:
    """Tune attention over ragged batches; by default 16 heads, each with its own keys. A bucket is a longest length."""
    sizes = given(
        heads=heads, kv_heads=kv_heads, head_dim=head_dim, value_dim=value_dim, causal=causal, window=window,
        page_size=page_size, dtype=dtype, kv_dtype=kv_dtype,
    )  # fmt: skip
    _run(VarlenProblem, {"heads": 16, "kv_heads": sizes.get("heads", 16)}, sizes, shared, max_tokens)
