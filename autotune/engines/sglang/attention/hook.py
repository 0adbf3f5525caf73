"""Our decode attention in the place of the call that SGLang's back end makes to FlashAttention-3.

The cache write before that call, and all that is done with its result, stay SGLang's.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import Tensor

from autotune.attention.op import decode_attention
from autotune.attention.problem import DecodeProblem
from autotune.engines.fallback import require_none, unknown_settings
from autotune.engines.plugin import Plugin
from autotune.engines.sglang import settings
from autotune.engines.sglang.attention import BACKEND
from autotune.engines.steps import Part, Steps
from autotune.runtime.checks import HALVES
from autotune.runtime.warmup import warm_sizes

DEFAULT = "FA3"
_TYPES = {**HALVES, torch.float8_e4m3fn: "fp8"}
Call = Mapping[str, Any]  # the named arguments of `flash_attn_with_kvcache`
# The arguments that we follow, and those that only tune FlashAttention. Any other must be unset.
_KNOWN = """
    q k_cache v_cache page_table cache_seqlens cu_seqlens_q max_seqlen_q softmax_scale causal window_size softcap sinks
    k_descale v_descale out ver num_splits scheduler_metadata pack_gqa
"""


def _window(call: Call) -> int | None:
    """FlashAttention does not count the query's own key."""
    before = call["window_size"][0]
    return None if before < 0 else before + 1


class AttentionSteps(Steps[None, Call]):
    title = "An attention layer"

    def parts(self, step: Call) -> Mapping[None, Part]:
        settings.require_plain_steps(self.plugin, "decode")
        q, keys, values = step["q"], step["k_cache"], step["v_cache"]
        unknown = unknown_settings(step, _KNOWN)
        require_none(
            {
                "it is MLA": "qv" in step,
                f"it runs FlashAttention-{step['ver']}": step["ver"] != 3,
                f"its cache is {keys.dtype}": keys.dtype not in _TYPES,
                "its values are narrower than its keys": keys.shape != values.shape,
                f"it sets {', '.join(unknown)}, which we do not know": unknown,
            }
        )
        _, page_size, kv_heads, head_dim = keys.shape
        types = {"dtype": _TYPES[q.dtype], "kv_dtype": _TYPES[keys.dtype]}
        problem = DecodeProblem(q.shape[1], kv_heads, head_dim, None, page_size, _window(step), None, **types)
        self._window = problem.window
        return {None: Part(self.plugin.choice(problem, DEFAULT), settings.most_requests())}

    def _arguments(self, step: Call) -> dict[str, Any]:
        return {
            **{name: step[name] for name in ("q", "k_cache", "v_cache")},
            "block_table": step["page_table"],
            "seq_lens": step["cache_seqlens"],
            "scale": step["softmax_scale"],
            "window": self._window,
            "softcap": step["softcap"] or None,
            "sinks": step.get("sinks"),
            # SGLang repeats a layer's scales for each request.
            **{f"{name}_scale": scales[0] for name in "kv" if (scales := step.get(f"{name}_descale")) is not None},
        }

    def warm_up(self, key: None, step: Call, sizes: Sequence[int]) -> None:
        warm_sizes(decode_attention, sizes, {**self._arguments(step), "seq_lens": 0 * step["cache_seqlens"]})

    def run(self, step: Call) -> Tensor | None:
        """A later step may ask for more than the first, as one that checks a tree of drafts does."""
        requests = len(step["cache_seqlens"])
        is_plain = step["causal"] and step["max_seqlen_q"] == 1 and len(step["q"]) == requests
        if not (is_plain and self.choices[None].is_ours(requests)):
            return None
        if unknown_settings(step, _KNOWN) or _window(step) != self._window:
            return None
        return decode_attention(**self._arguments(step), out=step.get("out"))  # type: ignore[return-value]


def attend(steps: AttentionSteps, theirs: Callable[..., Any], *args: Any, **call: Any) -> Any:
    ours = None if args else steps.serve(call)
    return theirs(*args, **call) if ours is None else ours


_layers: WeakKeyDictionary[Any, AttentionSteps] = WeakKeyDictionary()


def _forward_decode(plugin: Plugin, theirs: Callable[..., Any], backend: Any, *args: Any, **named: Any) -> Any:
    """Prompts go through the same function of the back end, so ours stands in for it only during this call."""
    if torch.compiler.is_compiling():
        return theirs(backend, *args, **named)
    layer = named["layer"] if "layer" in named else args[3]
    if layer not in _layers:
        _layers[layer] = AttentionSteps(plugin)
    backend.flash_attn_with_kvcache = partial(attend, _layers[layer], backend.flash_attn_with_kvcache)
    try:
        return theirs(backend, *args, **named)
    finally:
        del backend.flash_attn_with_kvcache


def install(plugin: Plugin) -> None:
    target = f"{BACKEND.replace(':', '.')}.forward_decode"
    HookRegistry.register(target, partial(_forward_decode, plugin), HookType.AROUND)
