"""Reads those flags of a launch line that we need, as the engines' parsers would, without the engines."""

import argparse
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, NoReturn

from autotune.errors import InputError, printable
from autotune.planning.line import KeptOut
from autotune.store.files import read_text, user_path

Setting = tuple[object, str, Sequence[str], str]  # whether it applies, and the fields of a `KeptOut`
HALVES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16"}
THEIR_HALVES = {"bf16": "bfloat16", "fp16": "float16"}
FLOAT32 = ("float", "float32")
_PYTHON = re.compile(r"python[\d.]*")
_MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def arguments_after(command: Sequence[str], script: str, modules: Sequence[str]) -> list[str] | None:
    """Returns the words after `SCRIPT serve` or after `python -m MODULE`, or None if the command is neither."""
    program, *rest = command or [""]
    if PurePath(program).name == script:
        return rest[1:] if rest[:1] == ["serve"] else None
    while _PYTHON.fullmatch(PurePath(program).name) and rest and re.fullmatch("-[uOBsI]+", rest[0]):
        rest = rest[1:]
    for module in modules if _PYTHON.fullmatch(PurePath(program).name) else ():
        if rest[: len(start := ["-m", *module.split()])] == start:
            return rest[len(start) :]
    return None


def count(text: str) -> int:
    """Reads a whole number, which may be written as 32k for 32,000 or as 32K for 32,768."""
    number, unit = (text[:-1], text[-1]) if text[-1:] in _MULTIPLES else (text, "")
    try:
        return int(float(number) * _MULTIPLES[unit]) if unit else int(number)
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(f"{printable(text, 40)!r} is not a whole number") from None


def json_object(text: str) -> dict[str, Any]:
    """Its error does not show the text, which may hold a key."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise argparse.ArgumentTypeError("it is not a JSON object; put it in single quotes, with double ones inside")
    return document


def _words_in(name: str) -> list[str]:
    import yaml

    text = read_text(path := user_path(name))
    try:
        document = yaml.safe_load(text) or {}
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        raise InputError(f"--config {path} is not YAML{f' at line {mark.line + 1}' if mark else ''}.") from None
    if not isinstance(document, dict):
        raise InputError(f"--config {path} does not hold flags. Write one on each line, as in `port: 8000`.")
    words = []
    for key, value in document.items():
        if isinstance(value, bool):
            words += [f"--{key}"] * value
        elif isinstance(value, dict):
            words += [f"--{key}", json.dumps(value, default=str, skipkeys=True)]
        elif value not in (None, []):
            words += [f"--{key}", *map(str, value if isinstance(value, list) else [value])]
    return words


def with_config(words: Sequence[str]) -> list[str]:
    """Puts the flags of `--config FILE` before the others, which so override them."""
    if "--config" not in words:
        return list(words)
    at = words.index("--config")
    if at + 1 == len(words):
        raise InputError("--config at the end of the line names no file.")
    return [*_words_in(words[at + 1]), *words[:at], *words[at + 2 :]]


class Parser(argparse.ArgumentParser):
    """Knows only the flags that bear on a plan. Like the engines, it takes any beginning of a flag for the flag."""

    def __init__(self, valued: Mapping[str, Any], switches: Sequence[str], others: str) -> None:
        """A key of `valued` has a flag's spellings, and its value reads the flag's.

        `others` are flags of the engine's that we do not read, and that would pass for the beginning of one of ours.
        """
        super().__init__(add_help=False, argument_default=argparse.SUPPRESS)
        for names, kind in valued.items():
            self.add_argument(*names.split(), type=kind)
        for names in switches:
            self.add_argument(*names.split(), action=argparse.BooleanOptionalAction)
        for name in others.split():
            self.add_argument(name, nargs="*", dest="unread")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"The launch line cannot be read: {printable(message, 300)}.")

    def read(self, words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        """Returns the flags that were given, by their first spelling, and the words that are left."""
        given, rest = self.parse_known_args(words)
        return {f"--{name.replace('_', '-')}": value for name, value in vars(given).items() if name != "unread"}, rest


def types(given: Mapping[str, Any]) -> dict[str, str | None]:
    """Returns our flags for the types of the activations and of the cache, which both engines spell alike."""
    cache = given.get("--kv-cache-dtype", "auto")
    return {"dtype": HALVES.get(given.get("--dtype", "")), "kv_dtype": None if cache == "auto" else cache}


def shaping(given: Mapping[str, Any], kept_out: Sequence[KeptOut], idle: Sequence[str]) -> list[str]:
    """Returns the flags that shaped a plan, as a run prints them. `idle` are those that can only keep a hook out."""
    left = {*(names.split()[0] for names in idle), *(each.setting for each in kept_out)}
    return [
        flag if isinstance(value, bool | dict | list) else f"{flag} {shlex.quote(printable(value, 60))}"
        for flag, value in given.items()
        if value is not False and flag not in left
    ]


def above(given: Mapping[str, Any], flag: str, usual: int, ops: Sequence[str], why: str) -> Setting:
    """Returns a setting that applies if the flag is above its usual value. A switch that is on counts as 1."""
    return given.get(flag, usual) > usual, flag, ops, why


def those_that_apply(*settings: Setting) -> list[KeptOut]:
    return [KeptOut(flag, ops, why) for applies, flag, ops, why in settings if applies]
