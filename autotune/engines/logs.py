"""Finds the engines' warnings of a missing config file in a log of any size, as people paste it."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

from autotune.engines.engine import Engine

_CHUNK = 1 << 20
_OVERLAP = 8192  # more than a warning's length, so that one across two chunks is still found whole
# Colour codes, also as a pager or JSON shows them; then all that wrapping a line can put into it.
_NOISE = re.compile(r"(?:\x1b|\^\[|\\u001b|\\x1b|\\033|ESC)\[[0-9;]{0,40}[A-Za-z]|\\[nr]|[\s│|>]+")
# vLLM puts this before each part of a line.
_RANK = re.compile(r"(?m)^[ \t]{0,80}(?:\x1b\[[0-9;]{0,40}m){0,4}\([\w ]{1,80} pid=\d{1,9}\)")
_FILE = re.compile(
    r"(?:E=\d{1,20},N=\d{1,20}|N=\d{1,9},K=\d{1,9}|headdim=\d{1,9},dstate=\d{1,9}),device_name=[^/]{1,200}?\.json"
)
# Every generation of the warnings has one of these, shortly before the file's path.
_OPENING = re.compile(r"Using(?:default)?(?:MoE|W8A8|Mamba)\w{0,20}config(?!from)|DownMoEconfig|Configfilenotfoundat")
_LONGEST_WARNING = 2000


@dataclass(frozen=True)
class Missed:
    name: str  # of the file, without spaces
    engine: Engine | None  # None if the warning could be either's

    @property
    def layer(self) -> str:
        return {"E": "moe", "N": "gemm", "h": "mamba"}[self.name[0]]


def _text(file: BinaryIO) -> Iterator[str]:
    data = file.read(_CHUNK)
    decoder = codecs.getincrementaldecoder(json.detect_encoding(data))(errors="replace")
    while data:
        yield decoder.decode(data)
        data = file.read(_CHUNK)


def missing_files(file: BinaryIO, engines: Iterable[Engine]) -> list[Missed]:
    """Each file that the log says was not found, once."""
    found: dict[str, Engine | None] = {}
    tail, engines = "", list(engines)
    for chunk in _text(file):
        text = tail + chunk
        tail = text[-_OVERLAP:]
        if "=" not in text:
            continue
        plain, after_last = _NOISE.sub("", _RANK.sub("", text)), 0
        for match in _FILE.finditer(plain):  # a warning's words stand between the file named last and its own
            start = max(after_last, match.start() - _LONGEST_WARNING)
            opening = _OPENING.search(plain, start, match.start())
            after_last, name = match.end(), match[0].replace("_down.json", ".json")
            warning = plain[opening.start() if opening else start : match.end()]
            is_missing = opening and not re.search(r"config(?:uration)?from", warning)
            # vLLM lists the user's folder first, and only the path after it says whose warning this is.
            if is_missing or (name in found and warning.startswith(",")):
                found[name] = found.get(name) or next(
                    (each for each in engines if re.search(each.log_signs, warning)), None
                )
    return [Missed(name, engine) for name, engine in found.items()]
