"""`autotune decode`, `mla`, `sparse-mla` and `varlen`, and what the other commands need to know of those operations."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, cast

from typer import Option

from autotune.attention.model import on_one_gpu, text_layers, vision_layer
from autotune.attention.problem import AttentionProblem, DecodeProblem, MLAProblem, SparseMLAProblem, VarlenProblem
from autotune.device import Device
from autotune.errors import InputError, UnsupportedError
from autotune.models.files import Model
from autotune.models.quantisation import half_dtype
from autotune.models.split import Sizes, Split
from autotune.models.untuned import untuned_layers
from autotune.operation import Operation
from autotune.problem import Config, Problem

if TYPE_CHECKING:
    from autotune.attention.target import AttentionTarget

_SPELLINGS = {"bfloat16": "bf16", "float16": "fp16", "fp8_e4m3": "fp8", "fp8_ds_mla": "fp8"}  # the engines'
_COMMANDS = {"keys_chosen": ("has sparse", "sparse-mla"), "latent": ("has", "mla"), "heads": ("has no", "decode")}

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
Dtype = Annotated[str | None, Option(help="Of the queries: bf16 or fp16.  [default: bf16]")]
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


class _Attention(Operation):
    problem: ClassVar[type[AttentionProblem]]
    layer_name = "attention"
    model_flags = ("heads", "kv_heads", "head_dim", "rope", "page_size", "dtype", "kv_dtype", "queries")
    has_run: ClassVar = {"sm_90": ("bf16", "fp16", "fp8")}
    usual: ClassVar[Sizes]

    def read_flags(self, given: Sizes) -> Sizes:
        if (cache := given.get("kv_dtype")) is None:
            return given
        if cache == "auto":
            return {name: value for name, value in given.items() if name != "kv_dtype"}
        return {**given, "kv_dtype": _SPELLINGS.get(cache, cache)}

    def _of_model(self, layer: Sizes, given: Sizes) -> Sizes | None:
        """This operation's part in one of a model's attention layers, if it has one."""
        raise NotImplementedError

    def layers(self, model: Model | None, given: Sizes) -> Iterator[Sizes | UnsupportedError]:
        if model is None:
            yield {**self.usual, **given}
            return
        found = text_layers(model, given)
        yield from (each for each in untuned_layers(model) if "attention" in each.what and "linear" not in each.what)
        own = [sizes for layer in found if (sizes := self._of_model(layer, given))]
        if found and not own:
            has, command = next(each for field, each in _COMMANDS.items() if field in found[0])
            raise InputError(f"{model.name} {has} latent attention. Use `autotune {command}`.")
        yield from own

    def layers_in(self, model: Model, given: Sizes) -> Iterator[Sizes | UnsupportedError]:
        dtype = _SPELLINGS.get(given.get("dtype", ""), given.get("dtype"))
        if dtype is not None:  # it is the experts' flag too, and their quantised types say nothing of attention
            given = {**given, "dtype": dtype if dtype in ("bf16", "fp16") else half_dtype(model)}
        yield from filter(None, (self._of_model(layer, {}) for layer in text_layers(model, given)))

    def on_each_gpu(self, layer: Sizes, split: Split) -> list[Sizes]:
        whole = self._problem(layer)  # what is wrong with the whole is no fault of the split
        return [on_one_gpu({**whole.shape(), "is_tower": layer.get("is_tower")}, split)]

    def _problem(self, sizes: Sizes) -> AttentionProblem:
        return self.problem(
            **{each.name: sizes[each.name] for each in fields(self.problem) if sizes.get(each.name) is not None}
        )

    def target(self, sizes: Sizes) -> "AttentionTarget":
        from autotune.attention.target import AttentionTarget

        return AttentionTarget(self._problem(sizes))

    def shared_bytes(self, problem: Any, config: Config, device: Device) -> int:
        return problem.shared_bytes(config, device)


class Decode(_Attention):
    name, function, flags, problem = "decode", "decode_attention", DecodeFlags, DecodeProblem
    usual: ClassVar = {"heads": 32, "kv_heads": 8}

    def samples(self) -> Mapping[Problem, Sequence[int]]:
        wide = DecodeProblem(8, 2, 512, page_size=32, dtype="fp16")
        return dict.fromkeys((DecodeProblem(), wide, DecodeProblem(kv_dtype="fp8")), (8,))

    def _of_model(self, layer: Sizes, given: Sizes) -> Sizes | None:
        return None if "latent" in layer else layer


class MLA(_Attention):
    name, function, flags, problem = "mla", "mla_decode", MLAFlags, MLAProblem
    usual: ClassVar = {"heads": 16}

    def samples(self) -> Mapping[Problem, Sequence[int]]:
        others = MLAProblem(latent=256, dtype="fp16"), MLAProblem(heads=128, kv_dtype="fp8")
        return dict.fromkeys((MLAProblem(), *others), (8,))

    def _of_model(self, layer: Sizes, given: Sizes) -> Sizes | None:
        return layer if "latent" in layer and "keys_chosen" not in layer else None


class SparseMLA(_Attention):
    name, function, flags, problem = "sparse-mla", "sparse_mla", SparseMLAFlags, SparseMLAProblem
    usual: ClassVar = {"heads": 16}

    def samples(self) -> Mapping[Problem, Sequence[int]]:
        return dict.fromkeys((SparseMLAProblem(), SparseMLAProblem(heads=64, kv_dtype="fp8")), (4,))

    def _of_model(self, layer: Sizes, given: Sizes) -> Sizes | None:
        return {**layer, "topk": given.get("topk", layer["keys_chosen"])} if "keys_chosen" in layer else None

    def target(self, sizes: Sizes) -> "AttentionTarget":
        from autotune.attention.sparse import SparseMLATarget

        return SparseMLATarget(cast(SparseMLAProblem, self._problem(sizes)))


class Varlen(_Attention):
    name, function, flags, problem = "varlen", "varlen_attention", VarlenFlags, VarlenProblem
    usual: ClassVar = {"heads": 16}

    def samples(self) -> Mapping[Problem, Sequence[int]]:
        wide = VarlenProblem(16, 2, 256, causal=True, page_size=16, dtype="fp16")
        fp8 = VarlenProblem(16, 2, 128, causal=True, page_size=16, kv_dtype="fp8")
        return dict.fromkeys((VarlenProblem(head_dim=72), wide, fp8), (1024,))

    def _of_model(self, layer: Sizes, given: Sizes) -> Sizes | None:
        """A prompt's keys are not read from the cache, unless the flags say so. An engine may ask for `cache_dtype`."""
        if "keys_chosen" in layer:
            return None
        unpaged = {"kv_dtype": given.get("kv_dtype"), "page_size": given.get("page_size")}
        return {**layer, "causal": True, "cache_dtype": layer["kv_dtype"], **unpaged}

    def layers(self, model: Model | None, given: Sizes) -> Iterator[Sizes | UnsupportedError]:
        return super().layers(model, given if model else {"kv_heads": given.get("heads", self.usual["heads"]), **given})

    def layers_in(self, model: Model, given: Sizes) -> Iterator[Sizes | UnsupportedError]:
        yield from super().layers_in(model, given)
        if model.vision:
            fix = "its config gives no heads. Tune it with `autotune varlen --heads N`."
            yield vision_layer(model) or UnsupportedError("the vision tower", fix)
