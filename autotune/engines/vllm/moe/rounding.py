"""Tells when 4-bit experts may multiply fp8 rows in vLLM. That rounds more coarsely, so it is never our own idea."""

import json
import os
from pathlib import Path

from autotune.errors import InputError, printable

ACTIVATION_VARIABLE = "AUTOTUNE_ACTIVATION_DTYPE"
_HUMMING_VARIABLE = "VLLM_HUMMING_INPUT_QUANT_CONFIG"


def humming_rounds(dtype: str) -> bool:
    """Tells whether the server has Humming round the rows for these weights. The option has no effect on int4."""
    text = os.environ.get(_HUMMING_VARIABLE, "").strip()
    if not text or dtype not in ("mxfp4", "nvfp4"):
        return False
    try:
        return "16" not in json.loads(text if text.startswith("{") else Path(text).read_bytes())["dtype"]
    except (OSError, ValueError, KeyError, TypeError):
        return False  # vLLM says what is wrong with it.


def activation_dtype(dtype: str, runs_humming: bool) -> str | None:
    """Returns the field of that name for experts in this format."""
    asked = os.environ.get(ACTIVATION_VARIABLE, "").strip().lower()
    if asked not in ("", "fp8"):
        raise InputError(f"{ACTIVATION_VARIABLE} is {printable(asked, 40)!r}, and must be fp8 or empty")
    is_packed = dtype in ("mxfp4", "nvfp4", "int4")
    return "fp8" if is_packed and (asked or (runs_humming and humming_rounds(dtype))) else None
