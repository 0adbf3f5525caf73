"""Our kernels inside vLLM, with AUTOTUNE_VLLM set. vLLM imports this in each of its processes, so it stays light."""

import os


def register() -> None:
    """This is the entry point in the group `vllm.general_plugins`."""
    if os.environ.get("AUTOTUNE_VLLM"):
        from autotune.engines.plugin import start_plugin
        from autotune.engines.vllm.engine import VLLM

        start_plugin(VLLM)
