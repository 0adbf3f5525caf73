"""Asks SGLang which back ends it gives the user's model. A server settles them before it builds any layer."""

import json
import os
from collections.abc import Mapping
from functools import cache
from typing import Any
from unittest.mock import patch

from sglang.srt.server_args import prepare_server_args

from autotune.engines.engine import SERVER_ARGUMENTS
from autotune.engines.sglang.line import with_model_flag


@cache
def _flags(arguments: str | None) -> Mapping[str, Any]:
    """Returns none where there is no model, as in `autotune missing`, or where that server could not start here."""
    if arguments is None:
        return {}
    try:
        with patch.dict(os.environ):  # SGLang sets variables as it goes.
            given = prepare_server_args([*with_model_flag(json.loads(arguments)), "--log-level", "error"])
            given.resolve_once()
    except (Exception, SystemExit):
        return {}
    return given.resolved_dict()


def _flag(name: str) -> str | None:
    return _flags(os.environ.get(SERVER_ARGUMENTS)).get(name)


def moe_runner() -> str | None:
    """Returns None if the choice is left to each layer."""
    runner = _flag("moe_runner_backend")
    return None if runner == "auto" else runner


def decode_attention() -> str | None:
    return _flag("decode_attention_backend") or _flag("attention_backend")
