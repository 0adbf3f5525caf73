"""What a line that starts SGLang means to it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from autotune.engines import line_flags
from autotune.engines.line_flags import FLOAT32, Parser, count, json_object
from autotune.errors import InputError
from autotune.models.split import Split
from autotune.planning.line import KeptOut, Line, Reading

MODULES = ("sglang.launch_server",)
_SHORT = ("linear", "norm", "route")  # the launches of a decode step
_ALL = ("moe", "decode", *_SHORT)
_USUAL_DRAFTS = 4  # SGLang's count for nearly all models. It includes the request's own token.
_SHAPING = {
    "--model-path --model": str,
    "--revision": str,
    "--json-model-override-args": json_object,
    "--dtype": str,
    "--quantization": str,
    "--kv-cache-dtype": str,
    "--page-size": count,
    "--tp-size --tensor-parallel-size": count,
    "--dp-size --data-parallel-size": count,
    "--attn-dp-size --attention-data-parallel-size": count,
    "--ep-size --expert-parallel-size --ep": count,
    "--pp-size --pipeline-parallel-size": count,
    "--moe-dense-tp-size": count,
    "--shared-experts-tp-size": count,
    "--ep-num-redundant-experts": count,
    "--chunked-prefill-size": count,
    "--max-running-requests": count,
    "--speculative-algorithm": str,
    "--speculative-num-draft-tokens": count,
    "--moe-runner-backend": str,
    "--fp8-gemm-backend": str,
    "--bf16-gemm-backend": str,
}
_KEEPING_OUT = {
    "--attention-backend": str,
    "--decode-attention-backend": str,
    "--moe-a2a-backend": str,
    "--moe-dp-size --moe-data-parallel-size": count,
    "--attn-cp-size --attention-context-parallel-size": count,
    "--dcp-size --decode-context-parallel-size": count,
    "--cuda-graph-backend-decode": str,
    "--cpu-offload-gb": count,
    "--offload-group-size": count,
    "--lora-paths": str,
}
# SGLang 1.0 refuses the first of each list, which its older recipes have. We read them as they were meant.
_SWITCHES_THAT_SHAPE = ("--enable-dp-attention", "--disable-shared-experts-fusion")
_SWITCHES_THAT_KEEP_OUT = (
    "--disable-cuda-graph",
    "--disable-decode-cuda-graph",
    "--enable-lora",
    "--enable-two-batch-overlap",
    "--enable-deterministic-inference",
)
PARSER = Parser({**_SHAPING, **_KEEPING_OUT}, (*_SWITCHES_THAT_SHAPE, *_SWITCHES_THAT_KEEP_OUT), "")


def _sends_tokens(given: Mapping[str, Any]) -> bool:
    return bool(given.get("--moe-a2a-backend", "none") != "none")


def _split(given: Mapping[str, Any]) -> tuple[Split, int]:
    """Returns the split of one replica, and the replicas. SGLang's --tp counts all the GPUs of one."""
    gpus, replicas, groups = (given.get(flag, 1) for flag in ("--tp-size", "--dp-size", "--attn-dp-size"))
    if given.get("--enable-dp-attention"):
        groups, replicas = max(groups, replicas), 1
    ep = gpus if _sends_tokens(given) else given.get("--ep-size", 1)
    for flag, parts in (("--attn-dp-size", groups), ("--ep-size", ep)):
        if parts < 1 or Split(gpus).tp % parts:
            raise InputError(f"{flag} {parts} does not divide --tp-size {gpus}, which counts all GPUs of a replica.")
    mlp_tp = given.get("--moe-dense-tp-size", gpus)
    shared_tp = given.get("--shared-experts-tp-size", 1 if _sends_tokens(given) else gpus)
    return Split(gpus // groups, ep, groups, given.get("--ep-num-redundant-experts", 0), mlp_tp, shared_tp), replicas


def _attention_flag(given: Mapping[str, Any]) -> str:
    return "--decode-attention-backend" if "--decode-attention-backend" in given else "--attention-backend"


def _backends(given: Mapping[str, Any]) -> dict[str, str]:
    """Returns the named back ends with which ours can take turns. Any other keeps ours out."""
    ours_beside = {"moe": ("--moe-runner-backend", "triton"), "decode": (_attention_flag(given), "fa3")}
    return {op: f"{flag} {name}" for op, (flag, name) in ours_beside.items() if given.get(flag) == name}


def _kept_out(given: Mapping[str, Any]) -> list[KeptOut]:
    attention = _attention_flag(given)
    has_own_layout = given.get("--moe-runner-backend", "auto") not in ("auto", "triton")
    offloaded, adapters = "ours was timed on weights in the GPU's memory", "our kernels take no adapters"
    ungraphed, split_context = "ours was timed in a CUDA graph", "a request's context is split over GPUs"
    above = partial(line_flags.above, given)
    return line_flags.those_that_apply(
        above("--enable-deterministic-inference", 0, _ALL, "with our kernels a token's bits may depend on its batch"),
        (given.get("--dtype") in FLOAT32, "--dtype", _ALL, "our kernels take 16-bit activations"),
        above("--enable-lora", 0, ("moe", *_SHORT), adapters),
        ("--lora-paths" in given, "--lora-paths", ("moe", *_SHORT), adapters),
        above("--cpu-offload-gb", 0, _SHORT, offloaded),
        above("--offload-group-size", 0, _SHORT, offloaded),
        above("--enable-two-batch-overlap", 0, _SHORT, "its steps run as two halves at once"),
        above("--disable-cuda-graph", 0, _SHORT, ungraphed),
        above("--disable-decode-cuda-graph", 0, _SHORT, ungraphed),
        (given.get("--cuda-graph-backend-decode") == "disabled", "--cuda-graph-backend-decode", _SHORT, ungraphed),
        (given.get(attention, "fa3") != "fa3", attention, ["decode"], "we serve only beside fa3"),
        above("--attn-cp-size", 1, ["decode"], split_context),
        above("--dcp-size", 1, ["decode"], split_context),
        (_sends_tokens(given), "--moe-a2a-backend", ["moe"], "its tokens arrive by all-to-all"),
        above("--moe-dp-size", 1, ["moe"], "we do not plan for copies of the experts"),
        (has_own_layout, "--moe-runner-backend", ["moe"], "that runner holds the weights its own way"),
    )


def with_model_flag(arguments: Sequence[str]) -> list[str]:
    """`sglang serve` takes the model alone as its first word, and SGLang's parser does not."""
    return ["--model-path", *arguments] if arguments and not arguments[0].startswith("-") else list(arguments)


def read(line: Line, arguments: Sequence[str]) -> Reading:
    arguments = with_model_flag(arguments)
    given, _ = PARSER.read(line_flags.with_config(arguments))
    if (model := given.pop("--model-path", None)) is None:
        raise InputError("The launch line does not show which model it serves. Add --model-path MODEL to it.")
    (split, replicas), kept_out = _split(given), _kept_out(given)
    tokens, requests = (max(0, given.get(flag, 0)) for flag in ("--chunked-prefill-size", "--max-running-requests"))
    drafts = given.get("--speculative-num-draft-tokens", _USUAL_DRAFTS) if "--speculative-algorithm" in given else None
    kernels = {"fp8_gemm_runner_backend": "--fp8-gemm-backend", "bf16_gemm_backend": "--bf16-gemm-backend"}
    return Reading(
        line=line,
        arguments=arguments,
        model=model,
        split=split,
        stages=given.get("--pp-size", 1) * replicas,
        revision=given.get("--revision"),
        overrides=given.get("--json-model-override-args", {}),
        quantization=given.get("--quantization"),
        flags={
            **line_flags.types(given),
            "page_size": given.get("--page-size"),
            "queries": drafts,
            "max_tokens": tokens or None,
            "max_requests": max(1, requests // split.dp) if requests else None,
            "disable_shared_experts_fusion": given.get("--disable-shared-experts-fusion"),
        },
        backends=_backends(given),
        layer_settings={name: given[flag] for name, flag in kernels.items() if flag in given},
        kept_out=kept_out,
        shaping=line_flags.shaping(given, kept_out, (*_KEEPING_OUT, *_SWITCHES_THAT_KEEP_OUT)),
    )
