"""A model's dense layers, fused and divided as the engines do it."""

from collections.abc import Iterator

from autotune.attention.flags import DecodeFlags
from autotune.attention.model import text_layers
from autotune.models.experts import expert_count, has_experts, shared_expert
from autotune.models.files import LAYER_COUNTS, Model, size
from autotune.models.quantisation import half_dtype, linear_format
from autotune.models.recurrent import mamba_layer
from autotune.models.split import Split, share
from autotune.projection.problem import LinearProblem

Linear = tuple[str, int, int]  # a name that it has in checkpoints, and its outputs and inputs on one GPU
_FLOAT32_ROUTERS = ("deepseek_v4", "glm_moe_dsa", "nemotron_h")
_GATED_OUTPUT = ("qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text")


class _Layers:
    """A size that the config lacks is 0, and drops the layers that need it."""

    def __init__(self, model: Model, split: Split) -> None:
        self._model, self._split = model, split
        self._hidden = self._size("hidden_size")

    def _size(self, *names: str) -> int:
        return size(self._model.text, names) or 0

    def _share(self, what: str, total: int) -> int:
        return share(what, total, self._split.tp)

    def _latent_attention(self) -> Iterator[Linear]:
        heads = self._share("the number of heads", self._size("num_attention_heads"))
        queries = self._size("q_lora_rank")
        latent, rope, plain, values = map(
            self._size, ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
        )
        yield "self_attn.kv_a_proj_with_mqa", queries + latent + rope, self._hidden
        yield f"self_attn.{'q_b_proj' if queries else 'q_proj'}", heads * (plain + rope), queries or self._hidden
        yield "self_attn.kv_b_proj", heads * (plain + values), latent
        yield "self_attn.o_proj", self._hidden, heads * values

    def _compressed_attention(self) -> Iterator[Linear]:
        width, queries = self._size("head_dim"), self._size("q_lora_rank")
        yield "attn.wq_a", queries + width, self._hidden
        yield "attn.wq_b", self._share("the number of heads", self._size("num_attention_heads")) * width, queries
        yield (
            "attn.wo_b",
            self._hidden,
            self._share("the output's rank", self._size("o_groups") * self._size("o_lora_rank")),
        )

    def _plain_attention(self) -> Iterator[Linear]:
        is_gated = self._model.text.get("attn_output_gate", self._model.is_of(*_GATED_OUTPUT))
        for whole in text_layers(self._model, DecodeFlags()):
            layer = whole.on_one_gpu(self._split)
            heads = layer.heads
            width = layer.head_dim or 0
            values = layer.value_dim or width
            outputs = heads * width * (2 if is_gated else 1) + (layer.kv_heads or heads) * (width + values)
            yield "self_attn.q_proj", outputs, self._hidden
            yield "self_attn.o_proj", self._hidden, heads * values

    def attention(self) -> Iterator[Linear]:
        if self._size("kv_lora_rank"):
            yield from self._latent_attention()
        else:
            yield from self._compressed_attention() if self._size("o_lora_rank") else self._plain_attention()
        indexed = self._size("index_n_heads") * self._size("index_head_dim")
        yield "self_attn.indexer.wq_b", indexed, self._size("q_lora_rank")
        keys, values = (
            self._share("linear attention's heads", self._size(f"linear_num_{kind}_heads"))
            * self._size(f"linear_{kind}_head_dim")
            for kind in ("key", "value")
        )
        yield "linear_attn.in_proj_qkvz", 2 * (keys + values), self._hidden
        yield "linear_attn.out_proj", self._hidden, values

    def _mlp(self, name: str, whole: int, gpus: int | None, is_ungated: bool = False) -> Iterator[Linear]:
        width = share("a dense layer's width", whole, gpus or self._split.tp)
        yield f"{name}.up_proj", (1 if is_ungated else 2) * width, self._hidden
        yield f"{name}.down_proj", self._hidden, width

    def feed_forward(self, with_shared_experts: bool) -> Iterator[Linear]:
        if not has_experts(self._model) or len(self._model.moe_layers()) < self._size(*LAYER_COUNTS):
            yield from self._mlp("mlp", self._size("dense_intermediate_size", "intermediate_size"), self._split.mlp_tp)
        if with_shared_experts and (shared := shared_expert(self._model)):
            yield from self._mlp(shared.module, shared.width, self._split.shared_tp, shared.is_ungated)

    def recurrent(self) -> Iterator[Linear]:
        if (mamba := mamba_layer(self._model)) and mamba.heads > 1:
            heads = self._share("Mamba's heads", mamba.heads)
            groups = max(1, mamba.groups // self._split.tp)
            yield "mixer.in_proj", 2 * (heads * mamba.head_dim + groups * mamba.state) + heads, self._hidden
            yield "mixer.out_proj", self._hidden, heads * mamba.head_dim

    def never_quantised(self) -> Iterator[int]:
        """Yields the outputs of the gated delta rule's small projection, and of that for an indexer's keys."""
        yield 2 * self._share("linear attention's heads", self._size("linear_num_value_heads"))
        if self._size("kv_lora_rank"):
            yield self._size("index_head_dim") + self._size("index_n_heads")

    def absorbed(self) -> Iterator[LinearProblem]:
        """In decoding, MLA multiplies each head's queries into the latent, and its result out of it."""
        latent, plain, values = map(self._size, ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"))
        if latent and plain and values:
            heads = self._share("the number of heads", self._size("num_attention_heads"))
            yield LinearProblem(latent, plain, half_dtype(self._model), heads=heads, transposed=True)
            yield LinearProblem(values, latent, half_dtype(self._model), heads=heads)


def dense_layers(model: Model, split: Split, with_shared_experts: bool = True) -> list[Linear]:
    """Returns the layers of attention and of the dense MLPs."""
    layers = _Layers(model, split)
    return [each for each in (*layers.attention(), *layers.feed_forward(with_shared_experts)) if all(each)]


def decode_projections(model: Model, split: Split, with_shared_experts: bool = True) -> Iterator[LinearProblem]:
    """Yields the projections of a decode step, in those formats that our kernels read."""
    layers, half = _Layers(model, split), half_dtype(model)
    for name, n, k in (*dense_layers(model, split, with_shared_experts), *layers.recurrent()):
        found = linear_format(model, name)
        if found and found.dtype in (half, "fp8") and not name.endswith("kv_b_proj"):
            yield LinearProblem(n, k, found.dtype, found.block_shape, found.scales, half)
    yield from layers.absorbed()
    hidden = size(model.text, ["hidden_size"])
    yield from (LinearProblem(n, hidden, half) for n in layers.never_quantised() if n and hidden)
    if hidden and has_experts(model) and (experts := expert_count(model)):
        yield LinearProblem(experts, hidden, half, float32_out=model.is_of(*_FLOAT32_ROUTERS))
