"""Finds the engines' warnings of a missing config file in a log of any size, as people paste it."""

import codecs
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from autotune.engines.engine import Engine
from autotune.engines.tuned.kernel import TunedKernel, kernel_of

_CHUNK = 1 << 20
_OVERLAP = 8192  # more than a warning's length, so that one across two chunks is still found whole
# Colour codes, also as a pager or JSON shows them; then all that wrapping a line can put into it.
_NOISE = re.compile(r"(?:\x1b|\^\[|\\u001b|\\x1b|\\033|ESC)\[[0-9;]{0,40}[A-Za-z]|\\[nr]|[\s│|>]+")
# vLLM puts this before each part of a line.
_RANK = re.compile(r"(?m)^[ \t]{0,80}(?:\x1b\[[0-9;]{0,40}m){0,4}\([\w ]{1,80} pid=\d{1,9}\)")
# Every generation of the warnings has one of these, shortly before the file's path.
_OPENING = re.compile(r"Using(?:default)?(?:MoE|W8A8|Mamba)\w{0,20}config(?!from)|DownMoEconfig|Configfilenotfoundat")
_LONGEST_WARNING = 2000


@dataclass(frozen=True)
class Missed:
    name: str  # of the file, without spaces
    kernel: TunedKernel[Any, Any, Any]
    engine: Engine | None  # None if the warning could be either's


def _text(file: BinaryIO) -> Iterator[str]:
    data = file.read(_CHUNK)
    decoder = codecs.getincrementaldecoder(json.detect_encoding(data))(errors="replace")
    while data:
        yield decoder.decode(data)
        data = file.read(_CHUNK)


def missing_files(file: BinaryIO, kernels: Collection[TunedKernel[Any, Any, Any]]) -> list[Missed]:
    """Returns each file that the log says was not found, once."""
    names = re.compile(f"(?:{'|'.join(each.name_start for each in kernels)}),device_name=[^/]{{1,200}}?\\.json")
    engines = list(dict.fromkeys(engine for kernel in kernels for engine in kernel.engines))
    found: dict[str, Engine | None] = {}
    tail = ""
    for chunk in _text(file):
        text = tail + chunk
        tail = text[-_OVERLAP:]
        if "=" not in text:
            continue
        plain = _NOISE.sub("", _RANK.sub("", text))
        after_last = 0
        for match in names.finditer(plain):  # a warning's words stand between the file named last and its own
            start = max(after_last, match.start() - _LONGEST_WARNING)
            opening = _OPENING.search(plain, start, match.start())
            after_last = match.end()
            name = match[0].replace("_down.json", ".json")
            warning = plain[opening.start() if opening else start : match.end()]
            is_missing = opening and not re.search(r"config(?:uration)?from", warning)
            # vLLM lists the user's folder first, and only the path after it says whose warning this is.
            if is_missing or (name in found and warning.startswith(",")):
                found[name] = found.get(name) or next(
                    (each for each in engines if re.search(each.log_signs, warning)), None
                )
    return [Missed(name, kernel, engine) for name, engine in found.items() if (kernel := kernel_of(name, kernels))]
