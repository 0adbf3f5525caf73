"""Our MoE kernel inside SGLang, with AUTOTUNE_SGLANG set. SGLang imports this in each process, so it stays light."""

import os


def register() -> None:
    """This is the entry point in the group `sglang.srt.plugins`."""
    if os.environ.get("AUTOTUNE_SGLANG"):
        from autotune.engines.plugin import start_plugin
        from autotune.engines.sglang.engine import SGLANG

        start_plugin(SGLANG)
