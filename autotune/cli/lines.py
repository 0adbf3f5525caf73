"""Turns a launch line after `--` into the flags that a command would otherwise have been given."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from autotune.cli.options import Shared, Typed
from autotune.engines.engine import Engine
from autotune.errors import InputError, printable
from autotune.models.split import Split
from autotune.planning.line import Line, Reading
from autotune.registry import ENGINES

COMMANDS = ("model", "compare", "bench", "profile", "check", "export")
_SAID_BY_A_LINE = (
    *("model", "dtype", "kv_dtype", "page_size", "queries", "num_speculative_tokens", "speculative_config"),
    *("max_tokens", "max_requests", "disable_shared_experts_fusion", "engine_flags"),
)
Run = Callable[[Shared, Typed], None]


def cut_off(words: list[str]) -> tuple[list[str], list[str]]:
    """Returns our own words, and a hidden flag that holds the line. Its variables are set here, for our workers too."""
    if not (words and words[0] in COMMANDS and "--" in words):
        return words, []
    line = Line(words[(at := words.index("--")) + 1 :])
    if len(line.words) == 1 and line.words[0] not in ENGINES and " serve " not in line.words[0]:
        return words, []  # It is a model, whose name may begin with a dash.
    os.environ.update(line.variables)
    return words[:at], ["--line", json.dumps(line.words)]


def _read(line: Line) -> tuple[Engine, Reading]:
    for engine in ENGINES.values():
        if (arguments := engine.arguments_in(line)) is not None:
            return engine, engine.read(line, arguments)
    program = re.split(r"\s", line.command[0])[0] if line.command else ""  # Later words may be keys.
    raise InputError(
        f"The words after -- start {printable(program, 60)!r}, and not a server that we know. Give `vllm serve MODEL "
        "...`, `sglang serve ...` or `python -m sglang.launch_server ...`, with no quotes around it."
    )


def taking_a_line(run: Run) -> Run:
    """`run` then finds the line's `Reading` among its typed flags."""

    def run_with_line(shared: Shared, typed: Typed) -> None:
        if "line" not in typed:
            if "model" not in typed:
                raise InputError("Give a model, or your launch line after --, as in: -- vllm serve MODEL")
            return run(shared, typed)
        engine, reading = _read(Line(json.loads(typed["line"])))
        doubled = [f"--{name.replace('_', '-')}" for name in _SAID_BY_A_LINE if name in typed]
        doubled += ["the split over GPUs"] * (shared.split != Split())
        doubled += ["--engine"] * (shared.engine not in (None, engine.name))
        if doubled:
            what = " and ".join(doubled).replace("--model", "the model")
            raise InputError(f"The launch line says how the model is served. Drop {what} before the --.")
        os.environ.update({"HF_TOKEN": reading.hub_token} if reading.hub_token else {})
        flags: dict[str, Any] = {name: value for name, value in reading.flags.items() if value is not None}
        return run(replace(shared, engine=engine.name), {**typed, **flags, "model": reading.model, "reading": reading})

    return run_with_line


def account(reading: Reading | None) -> dict[str, Any]:
    """Returns the keys that a line adds to --json."""
    if reading is None:
        return {}
    kept_out = [{"by": each.setting, "ops": list(each.ops), "why": each.why} for each in reading.kept_out]
    return {"command": list(reading.line.words), "shaped_by": list(reading.shaping), "kept_out": kept_out}
