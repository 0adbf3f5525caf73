"""Our kernels inside vLLM, with AUTOTUNE_VLLM set. vLLM imports this in each of its processes, so it stays light."""

import os
from importlib import import_module


def register() -> None:
    """The entry point in the group `vllm.general_plugins`."""
    if os.environ.get("AUTOTUNE_VLLM"):
        from autotune.engines.choosing import start_plugin
        from autotune.engines.vllm.engine import VLLM

        start_plugin(VLLM, lambda switch: import_module(f"{__name__}.hooks").install(switch))
