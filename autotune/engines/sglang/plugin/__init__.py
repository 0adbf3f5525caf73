"""Our MoE kernel inside SGLang, with AUTOTUNE_SGLANG set. SGLang imports this in each process, so it stays light."""

import os
from importlib import import_module


def register() -> None:
    """The entry point in the group `sglang.srt.plugins`."""
    if os.environ.get("AUTOTUNE_SGLANG"):
        from autotune.engines.choosing import start_plugin
        from autotune.engines.sglang.engine import SGLANG

        start_plugin(SGLANG, lambda switch: import_module(f"{__name__}.moe").install(switch))
