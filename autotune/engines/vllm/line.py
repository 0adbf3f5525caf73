"""What a line that starts vLLM means to it."""

import argparse
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from autotune.engines import line_flags
from autotune.engines.line_flags import FLOAT32, Parser, count, json_object
from autotune.engines.status import is_on
from autotune.errors import InputError, printable
from autotune.models.split import Split
from autotune.planning.line import KeptOut, Line, Reading

MODULES = ("vllm.entrypoints.openai.api_server", "vllm.entrypoints.cli.main serve")
ATTENTION = ("decode", "varlen", "mla", "sparse-mla")
SHORT = ("linear", "norm", "rope", "route", "activate", "delta")  # the launches of a decode step
_ALL = ("moe", *ATTENTION, *SHORT)
_GATHERING = ("allgather_reducescatter", "naive", "pplx")  # vLLM takes the last two for the first.
_SHAPING = {
    "--model": str,
    "--hf-config-path": str,
    "--revision": str,
    "--hf-overrides": json_object,
    "--dtype": str,
    "--quantization -q": str,
    "--kv-cache-dtype": str,
    "--block-size": count,
    "--tensor-parallel-size -tp": count,
    "--data-parallel-size -dp": count,
    "--pipeline-parallel-size -pp": count,
    "--eplb-config": json_object,
    "--max-num-batched-tokens": count,
    "--max-num-seqs": count,
    "--speculative-config -sc": json_object,
    "--spec-method": str,
    "--spec-model": str,
    "--spec-tokens": count,
    "--moe-backend": str,
    "--linear-backend": str,
    "--attention-backend": str,
    "--attention-config -ac": json_object,
    "--kernel-config": json_object,
}
_KEEPING_OUT = {
    "--decode-context-parallel-size -dcp": count,
    "--prefill-context-parallel-size -pcp": count,
    "--all2all-backend": str,
    "--cpu-offload-gb": float,
    "--offload-group-size": count,
    "--ubatch-size": count,
    "--optimization-level": str,
    "--compilation-config -cc": str,
    "--quantization-config": str,
}
_SWITCHES_THAT_SHAPE = (
    "--enable-expert-parallel -ep",
    "--disable-expert-parallel",
    "--enable-eplb",
    "--enable-flashinfer-autotune",
    "--disable-flashinfer-autotune",
)
_SWITCHES_THAT_KEEP_OUT = ("--enable-lora", "--enable-dbo", "--enforce-eager", "--monokernel")
PARSER = Parser({**_SHAPING, **_KEEPING_OUT}, (*_SWITCHES_THAT_SHAPE, *_SWITCHES_THAT_KEEP_OUT), "-dc")
PARSER.add_argument("--hf-token", nargs="?")


def _dotted_value(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(argparse.ArgumentTypeError):
        return count(text)
    return text


def _in_plain_spelling(words: Sequence[str]) -> list[str]:
    """Turns underscores in a flag into dashes, -O3 into its long form, and dotted keys into one JSON object."""
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    rest = iter(words)
    for word in rest:
        if not (found := re.fullmatch(r"(--?[A-Za-z][\w-]*)((?:\.[\w-]+)*)(\+?)(?:=(.*))?", word, re.DOTALL)):
            plain.append(word)
            continue
        flag, keys, is_list, value = found[1].replace("_", "-"), found[2].split(".")[1:], found[3], found[4]
        if flag.startswith("-O"):
            plain += ["--optimization-level", flag[2:] or value or next(rest, "")]
        elif keys:
            text, place = next(rest, "") if value is None else value, objects.setdefault(flag, {})
            for key in keys[:-1]:
                place[key] = place[key] if isinstance(place.get(key), dict) else {}
                place = place[key]
            place[keys[-1]] = text.split(",") if is_list else _dotted_value(text)
        else:
            plain.append(flag if value is None else f"{flag}={value}")
    return plain + [word for flag, members in objects.items() for word in (flag, json.dumps(members))]


def _model_among(words: Sequence[str]) -> str:
    """Finds a model that stands among flags which we do not know, by its being a folder or an id on the Hub."""
    found = [
        word
        for word in words
        if os.path.exists(os.path.join(word, "config.json"))
        or (re.fullmatch(r"\w[\w.-]*/[\w.-]+", word) and not os.path.lexists(word))
    ]
    if len(found) != 1:
        raise InputError("The launch line does not show which model it serves. Put the model right after `serve`.")
    return found[0]


def _number(flag: str, settings: Mapping[str, Any], key: str, usual: int) -> int:
    value = usual if settings.get(key) is None else settings[key]
    if not re.fullmatch(r"\d{1,9}", str(value)):
        raise InputError(f"{flag} gives {key} as {printable(value, 40)!r}. It must be a whole number.")
    return int(value)


def _drafts(given: Mapping[str, Any]) -> int | None:
    """Where the line gives no count, vLLM takes the draft model's, and one for multi-token prediction is usual."""
    if given.keys().isdisjoint(("--speculative-config", "--spec-method", "--spec-model", "--spec-tokens")):
        return None
    config = given.get("--speculative-config", {})
    return _number("--speculative-config", config, "num_speculative_tokens", given.get("--spec-tokens", 1))


def _compilation(given: Mapping[str, Any]) -> dict[str, str]:
    """vLLM takes a mode alone for this flag too."""
    text = given.get("--compilation-config", "{}")
    try:
        return {key: str(value).upper() for key, value in json_object(text).items()}
    except argparse.ArgumentTypeError:
        return {"mode": text}


def _kept_out(given: Mapping[str, Any], split: Split) -> list[KeptOut]:
    compilation, plugins = _compilation(given), os.environ.get("VLLM_PLUGINS", "autotune").split(",")
    is_invariant = is_on("VLLM_BATCH_INVARIANT")
    sends_tokens = split.ep > 1 and split.dp > 1 and given.get("--all2all-backend", "naive") not in _GATHERING
    has_monokernel = given.get("--monokernel") or given.get("--kernel-config", {}).get("monokernel")
    is_unoptimised = given.get("--optimization-level") == "0" and "cudagraph_mode" not in compilation
    offloaded, halves = "ours was timed on weights in the GPU's memory", "its steps run as two halves at once"
    ungraphed, split_context = "ours was timed in a CUDA graph", "a request's context is split over GPUs"
    above = partial(line_flags.above, given)
    return line_flags.those_that_apply(
        ("autotune" not in plugins, "VLLM_PLUGINS", _ALL, "it does not list autotune"),
        (is_invariant, "VLLM_BATCH_INVARIANT", _ALL, "with our kernels a token's bits may depend on its batch"),
        (has_monokernel, "--monokernel", _ALL, "the model then has kernels of its own"),
        (given.get("--dtype") in FLOAT32, "--dtype", _ALL, "our kernels take 16-bit activations"),
        above("--cpu-offload-gb", 0, ("moe", *SHORT), offloaded),
        above("--offload-group-size", 0, ("moe", *SHORT), offloaded),
        above("--enable-lora", 0, ("moe", *SHORT), "our kernels take no adapters"),
        above("--enable-dbo", 0, SHORT, halves),
        above("--ubatch-size", 1, SHORT, halves),
        above("--enforce-eager", 0, SHORT, ungraphed),
        (is_unoptimised, "--optimization-level", SHORT, ungraphed),
        (compilation.get("cudagraph_mode") in ("0", "NONE"), "--compilation-config", SHORT, ungraphed),
        (compilation.get("mode") in ("0", "NONE"), "--compilation-config", ["rope"], "ours enters compiled graphs"),
        above("--decode-context-parallel-size", 1, ATTENTION, split_context),
        above("--prefill-context-parallel-size", 1, (*ATTENTION, "moe"), split_context),
        (sends_tokens, "--all2all-backend", ["moe"], "its tokens arrive by all-to-all"),
        ("--quantization-config" in given, "--quantization-config", ("moe", "linear"), "we cannot read its formats"),
    )


def _split(given: Mapping[str, Any]) -> Split:
    tp, dp = given.get("--tensor-parallel-size", 1), given.get("--data-parallel-size", 1)
    has_ep = given.get("--enable-expert-parallel") and not given.get("--disable-expert-parallel")
    eplb = given.get("--eplb-config", {}) if given.get("--enable-eplb") else {}
    # With all three, the tokens of an MoE block are split over the GPUs, and each holds the whole shared expert.
    shared_tp = 1 if has_ep and min(tp, dp) > 1 else None
    redundant = _number("--eplb-config", eplb, "num_redundant_experts", 0)
    return Split(tp, Split(tp, 1, dp).gpus if has_ep else 1, dp, redundant, shared_tp=shared_tp)


def _backends(given: Mapping[str, Any]) -> dict[str, str]:
    named = {
        "--moe-backend": (given.get("--kernel-config", {}).get("moe_backend"), ["moe"]),
        "--attention-backend": (given.get("--attention-config", {}).get("backend"), ATTENTION),
    }
    return {
        op: f"{flag} {name}"
        for flag, (in_config, ops) in named.items()
        if (name := str(given.get(flag) or in_config or "auto").lower().replace("-", "_")) != "auto"
        for op in ops
    }


def _layer_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns members of vLLM's `EngineArgs`."""
    kernels = given.get("--kernel-config", {})
    is_autotuned = not given["--disable-flashinfer-autotune"] if "--disable-flashinfer-autotune" in given else None
    settings = {
        "linear_backend": given.get("--linear-backend", kernels.get("linear_backend")),
        "enable_flashinfer_autotune": given.get(
            "--enable-flashinfer-autotune", kernels.get("enable_flashinfer_autotune", is_autotuned)
        ),
    }
    return {name: value for name, value in settings.items() if value is not None}


def read(line: Line, arguments: Sequence[str]) -> Reading:
    has_model_first = bool(arguments) and not arguments[0].startswith("-")
    given, rest = PARSER.read(_in_plain_spelling(line_flags.with_config(arguments[has_model_first:])))
    in_flag, token = given.pop("--model", None), given.pop("--hf-token", None)
    model = arguments[0] if has_model_first else in_flag or _model_among(rest)
    split = _split(given)
    kept_out = _kept_out(given, split)
    return Reading(
        line=line,
        arguments=arguments,
        model=given.get("--hf-config-path", model),
        split=split,
        stages=given.get("--pipeline-parallel-size", 1) * given.get("--prefill-context-parallel-size", 1),
        hub_token=token,
        revision=given.get("--revision"),
        overrides=given.get("--hf-overrides", {}),
        quantization=given.get("--quantization"),
        flags={
            **line_flags.types(given),
            "page_size": given.get("--block-size"),
            "num_speculative_tokens": _drafts(given),
            "max_tokens": given.get("--max-num-batched-tokens"),
            "max_requests": given.get("--max-num-seqs"),
        },
        backends=_backends(given),
        layer_settings=_layer_settings(given),
        flash_attention=_number("--attention-config", given.get("--attention-config", {}), "flash_attn_version", 0)
        or None,
        kept_out=kept_out,
        shaping=line_flags.shaping(given, kept_out, (*_KEEPING_OUT, *_SWITCHES_THAT_KEEP_OUT)),
    )
