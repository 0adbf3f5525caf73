"""Finds the engines' "Using default MoE config" warnings in a log of any size, as people paste it."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from typing import BinaryIO

from autotune.store.files import encoding_of

_CHUNK = 1 << 20
_OVERLAP = 8192  # more than a warning's length, so that one across two chunks is still found whole
# Colour codes, also as a pager or JSON shows them; then all that wrapping a line can put into it.
_NOISE = re.compile(r"(?:\x1b|\^\[|\\u001b|\\x1b|\\033|ESC)\[[0-9;]*[A-Za-z]|\\[nr]|[\s│|>]+")
_RANK = re.compile(r"(?m)^\s*(?:\x1b\[[0-9;]*m)*\([\w ]+ pid=\d+\)")  # vLLM puts this before each part of a line
_WARNING = re.compile(
    r"(UsingdefaultMoEconfig|UsingdefaultMoEkernelconfig|DownMoEconfigfilenotfound|Configfilenotfoundat)"
    r".{0,2000}?(E=\d+,N=\d+,device_name=[^/]{1,200}?\.json)"
)


def _text(file: BinaryIO) -> Iterator[str]:
    data = file.read(_CHUNK)
    decoder = codecs.getincrementaldecoder(encoding_of(data))(errors="replace")
    while data:
        yield decoder.decode(data)
        data = file.read(_CHUNK)


def missing_files(file: BinaryIO) -> list[tuple[str, str]]:
    """Each engine and file name that the log says was not found, once."""
    found: dict[str, str] = {}
    tail = ""
    for chunk in _text(file):
        text = tail + chunk
        tail = text[-_OVERLAP:]
        if "=" not in text or ("found" not in text and "default" not in text and "Using" not in text):
            continue
        plain = _NOISE.sub("", _RANK.sub("", text))
        for match in _WARNING.finditer(plain):
            is_sglang = match[1] in ("UsingdefaultMoEkernelconfig", "DownMoEconfigfilenotfound") or bool(
                re.search(r"triton_\d+_\d+_\d+/", match[0])
            )
            found.setdefault(match[2].replace("_down.json", ".json"), "sglang" if is_sglang else "vllm")
    return [(engine, name) for name, engine in found.items()]
