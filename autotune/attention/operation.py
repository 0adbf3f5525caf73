"""`autotune decode`, `mla`, `sparse-mla` and `varlen`, and what the other commands need to know of those operations."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any, ClassVar

from autotune.attention.flags import AttentionFlags, DecodeFlags, MLAFlags, SparseMLAFlags, VarlenFlags
from autotune.attention.layers import AttentionLayer, LatentLayer, SparseLayer, cache_type
from autotune.attention.model import text_layers, vision_layer
from autotune.attention.problem import (
    MOST_QUERIES,
    AttentionProblem,
    DecodeProblem,
    MLAProblem,
    SparseMLAProblem,
    VarlenProblem,
)
from autotune.device import Device
from autotune.errors import InputError, UnsupportedError, printable
from autotune.models.files import Model
from autotune.models.quantisation import half_dtype
from autotune.models.split import Split
from autotune.models.untuned import untuned_layers
from autotune.operation import Operation
from autotune.problem import Config, Problem

if TYPE_CHECKING:
    from autotune.attention.target import AttentionTarget

_HALVES = {"bfloat16": "bf16", "bf16": "bf16", "float16": "fp16", "fp16": "fp16"}
_OTHER_CACHES = r"fp8_|fp4|nvfp4|mxfp|int[48]|turboquant|ultraquant"  # how the engines' further types begin
_OVER_FP8: tuple[dict[str, Any], ...] = {"kv_dtype": "fp8"}, {"dtype": "fp8", "kv_dtype": "fp8"}
_COMMANDS = {
    SparseLayer: ("has sparse", "sparse-mla"),
    LatentLayer: ("has", "mla"),
    AttentionLayer: ("has no", "decode"),
}


def _for_attention(model: Model, flags: AttentionFlags) -> AttentionFlags:
    """For a whole model, --dtype is the experts' flag too, and their quantised types say nothing of attention."""
    return flags if flags.dtype is None else replace(flags, dtype=_HALVES.get(flags.dtype, half_dtype(model)))


class Attention(Operation[Any, AttentionLayer]):
    problem: ClassVar[type[AttentionProblem]]
    layer_name = "attention"
    model_flags = ("heads", "kv_heads", "head_dim", "rope", "page_size", "dtype", "kv_dtype", "queries")
    has_run: ClassVar = {"sm_90": ("bf16", "fp16", "fp8")}
    usual: ClassVar[AttentionLayer]  # what its command tunes without a model

    def serves(self, layer: AttentionLayer) -> bool:
        return type(layer) is type(self.usual)

    def layers(self, model: Model | None, flags: Any) -> Iterator[AttentionLayer | UnsupportedError]:
        if model is None:
            yield self.usual.with_flags(flags)
            return
        found = text_layers(model, flags)
        yield from (each for each in untuned_layers(model) if "attention" in each.what and "linear" not in each.what)
        own = [layer for layer in found if self.serves(layer)]
        if found and not own:
            has, command = _COMMANDS[type(found[0])]
            raise InputError(f"{model.name} {has} latent attention. Use `autotune {command}`.")
        yield from own

    def layers_in(self, model: Model, flags: Any) -> Iterator[AttentionLayer | UnsupportedError]:
        for layer in filter(self.serves, text_layers(model, _for_attention(model, flags))):
            if (layer.queries or 1) > MOST_QUERIES:
                yield UnsupportedError(
                    f"decode steps with {layer.queries} queries", f"our kernels take {MOST_QUERIES}."
                )
                layer = replace(layer, queries=None)
            yield layer

    def problems(self, layer: AttentionLayer, split: Split) -> Sequence[Problem]:
        if layer.skips_cache:
            layer = replace(layer, page_size=None, kv_dtype=None)
        if layer.kv_dtype and re.match(_OTHER_CACHES, layer.kv_dtype):
            raise UnsupportedError(
                f"attention over a cache in {printable(layer.kv_dtype, 40)}", "our kernels lack that type."
            )
        whole = self._problem(layer)  # What is wrong with the whole layer is no fault of the split.
        return [self._problem(replace(layer, kv_heads=getattr(whole, "kv_heads", None)).on_one_gpu(split))]

    def _problem(self, layer: AttentionLayer) -> AttentionProblem:
        values = {each.name: getattr(layer, each.name, None) for each in fields(self.problem)}
        return self.problem(**{name: value for name, value in values.items() if value is not None})

    def target(self, problem: Any, flags: Any = None) -> "AttentionTarget":
        from autotune.attention.target import AttentionTarget

        return AttentionTarget(problem)

    def shared_bytes(self, problem: Any, config: Config, device: Device) -> int:
        return problem.shared_bytes(config, device)


class Decode(Attention):
    name = "decode"
    function = "decode_attention"
    flags = DecodeFlags
    problem = DecodeProblem
    bucket_label = "requests"
    usual = AttentionLayer(heads=32, kv_heads=8)

    def samples(self) -> Mapping[Problem, Sequence[int]]:
        wide = DecodeProblem(8, 2, 512, page_size=32, dtype="fp16")
        return dict.fromkeys((DecodeProblem(), wide, *(DecodeProblem(**types) for types in _OVER_FP8)), (1, 8))


class LatentDecode(Attention):
    name = "mla"
    part_name = "MLA's decode steps"
    function = "mla_decode"
    flags = MLAFlags
    problem = MLAProblem
    bucket_label = "requests"
    usual = LatentLayer(heads=16)

    def samples(self) -> Mapping[Problem, Sequence[int]]:
        others = MLAProblem(latent=256, dtype="fp16"), MLAProblem(128, **_OVER_FP8[0]), MLAProblem(**_OVER_FP8[1])
        return dict.fromkeys((MLAProblem(), *others), (8,))


class SparseMLA(Attention):
    name = "sparse-mla"
    layer_name = "sparse attention"
    function = "sparse_mla"
    flags = SparseMLAFlags
    problem = SparseMLAProblem
    usual = SparseLayer(heads=16)

    def samples(self) -> Mapping[Problem, Sequence[int]]:
        return dict.fromkeys((SparseMLAProblem(), SparseMLAProblem(heads=64, kv_dtype="fp8")), (4,))

    def target(self, problem: Any, flags: Any = None) -> "AttentionTarget":
        from autotune.attention.sparse import SparseMLATarget

        return SparseMLATarget(problem)


class Varlen(Attention):
    name = "varlen"
    part_name = "attention over prompts"
    function = "varlen_attention"
    flags = VarlenFlags
    problem = VarlenProblem
    bucket_label = "tokens in the longest sequence"
    usual = AttentionLayer(heads=16)

    def samples(self) -> Mapping[Problem, Sequence[int]]:
        wide = VarlenProblem(16, 2, 256, causal=True, page_size=16, dtype="fp16")
        fp8 = (VarlenProblem(16, 2, 128, causal=True, page_size=16, **types) for types in _OVER_FP8)
        return dict.fromkeys((VarlenProblem(head_dim=72), wide, *fp8), (1024,))

    def serves(self, layer: AttentionLayer) -> bool:
        return not isinstance(layer, SparseLayer)

    def layers(self, model: Model | None, flags: VarlenFlags) -> Iterator[AttentionLayer | UnsupportedError]:
        """A prefill does not read the model's cache, unless the flags describe one."""
        for layer in super().layers(model, flags):
            if isinstance(layer, UnsupportedError):
                yield layer
            elif model is None:
                yield replace(layer, kv_heads=layer.heads if flags.kv_heads is None else flags.kv_heads)
            else:
                yield replace(layer, causal=True, kv_dtype=cache_type(flags.kv_dtype))

    def layers_in(self, model: Model, flags: VarlenFlags) -> Iterator[AttentionLayer | UnsupportedError]:
        for layer in text_layers(model, _for_attention(model, flags)):
            if self.serves(layer):
                yield replace(layer, causal=True, skips_cache=True)
        if model.vision:
            fix = "its config gives no heads. Tune it with `autotune varlen --heads N`."
            yield vision_layer(model) or UnsupportedError("the vision tower", fix)


DECODE = Decode()
MLA = LatentDecode()
SPARSE_MLA = SparseMLA()
VARLEN = Varlen()
