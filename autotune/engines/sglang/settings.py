"""What the hooks read of a running SGLang's settings. A lone layer has none."""

from sglang.srt.runtime_context import get_context, get_exec, get_lora, get_schedule

from autotune.engines.fallback import require_none
from autotune.engines.plugin import Plugin

_USUAL_STEP = 8192
_USUAL_REQUESTS = 4096


def is_known(part: str) -> bool:
    return get_context().is_config_namespace_published(part)


def most_tokens() -> int:
    return max(_USUAL_STEP, get_schedule().chunked_prefill_size or 0) if is_known("schedule") else _USUAL_STEP


def most_requests() -> int:
    return (is_known("schedule") and get_schedule().max_running_requests) or _USUAL_REQUESTS


def require_any_bits() -> None:
    is_deterministic = is_known("exec") and get_exec().deterministic.enable_deterministic_inference
    require_none({"with our kernel a token's bits may depend on its batch, and that is ruled out": is_deterministic})


def require_plain_steps(plugin: Plugin, op: str) -> None:
    """Raises for what keeps the short launches of a decode step from us."""
    require_any_bits()
    if not is_known("exec"):
        return
    given = get_exec()
    graphs = given.graph.cuda_graph_config
    is_graphed = not given.graph.disable_cuda_graph and (graphs is None or graphs.decode.backend != "disabled")
    require_none(
        {
            "the server has LoRA": is_known("lora") and get_lora().enable_lora,
            "its steps run as two halves at once": given.overlap.enable_two_batch_overlap,
            "its weights may be offloaded": given.offload.cpu_offload_gb > 0 or given.offload.offload_group_size > 0,
            "it runs without CUDA graphs, and ours was timed in one": not (is_graphed or op in plugin.switch.forced),
        }
    )
