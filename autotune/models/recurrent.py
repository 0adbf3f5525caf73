"""A model's recurrent layers: Mamba, the delta rules, and linear attention."""

from dataclasses import dataclass
from typing import NamedTuple

from autotune.models.files import Fields, Model, size
from autotune.models.quantisation import half_dtype
from autotune.models.untuned import listed_kinds

TYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_FIELDS = {
    "head_dim": ("mamba_head_dim", "mamba_d_head", "mamba_headdim"),
    "state": ("ssm_state_size", "mamba_d_state", "mamba_state_dim", "state_size"),
    "heads": ("mamba_num_heads", "mamba_n_heads", "n_mamba_heads"),
    "groups": ("mamba_n_groups", "mamba_ngroups", "n_groups"),
}


@dataclass(frozen=True)
class MambaLayer:
    """The defaults are Nemotron-3-Nano's."""

    head_dim: int = 64
    state: int = 128
    heads: int = 64
    groups: int = 8
    dtype: str = "bf16"
    cache_dtype: str = "fp32"


def mamba_layer(model: Model) -> MambaLayer | None:
    """Returns the model's whole Mamba layer, if it has one."""
    text = model.text
    head_dim, state, heads, groups = (size(text, _FIELDS[name]) for name in ("head_dim", "state", "heads", "groups"))
    if state is None:
        return None
    if model.is_of("mamba2"):
        head_dim = head_dim or size(text, ["head_dim"])
        heads = heads or size(text, ["num_heads"])
    expansion = size(text, ("mamba_expand", "expand")) or 2
    inner = size(text, ["mamba_d_ssm"]) or expansion * (size(text, ["hidden_size"]) or 0)
    heads = heads or inner // (head_dim or inner or 1)  # The first Mamba has one head, as wide as the layer.
    head_dim = head_dim or (heads and inner // heads)
    if not heads or not head_dim:
        raise model.missing("the width of a Mamba head", _FIELDS["head_dim"], "--head-dim")
    cache = text.get("mamba_ssm_cache_dtype") or ("float32" if model.is_of("nemotron_h") else None)
    dtype = half_dtype(model)
    return MambaLayer(head_dim, state, heads, groups or 1, dtype, TYPES.get(str(cache), dtype))


class State(NamedTuple):
    """What one whole recurrent layer keeps for a request."""

    channels: int  # of its convolution
    taps: int
    elements: int
    is_float32: bool


def _sizes(fields: Fields, *names: str) -> list[int]:
    return [size(fields, [name]) or 0 for name in names]


def state_of(model: Model, tp: int) -> State | None:
    """Returns None if the model has no recurrent layer of a kind that we know."""
    text = model.text
    if text.get("linear_num_value_heads"):  # the gated delta rule
        names = "num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim", "conv_kernel_dim"
        key_heads, key_dim, heads, value_dim, taps = _sizes(text, *(f"linear_{name}" for name in names))
        channels = 2 * key_heads * key_dim + heads * value_dim
        return State(channels, taps, heads * key_dim * value_dim, text.get("mamba_ssm_dtype") == "float32")
    if isinstance(kimi := text.get("linear_attn_config"), dict) or text.get("linear_num_heads"):  # Kimi's delta rule
        heads, width, taps = _sizes(text, "linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim")
        if isinstance(kimi, dict):
            heads, width, taps = _sizes(kimi, "num_heads", "head_dim", "short_conv_kernel_size")
        return State(3 * heads * width, taps, heads * width * width, is_float32=True)
    if mamba := mamba_layer(model):
        inner = mamba.heads * mamba.head_dim
        groups = 0 if mamba.heads == 1 else tp if mamba.groups % tp else mamba.groups  # The first Mamba has none.
        taps = size(text, ("conv_kernel", "mamba_d_conv", "mamba_conv_kernel")) or 4
        return State(inner + 2 * groups * mamba.state, taps, inner * mamba.state, mamba.cache_dtype == "fp32")
    if "conv" in listed_kinds(text):
        hidden, taps = _sizes(text, "hidden_size", "conv_L_cache")
        return State(hidden, taps, 0, is_float32=False)
    return None
