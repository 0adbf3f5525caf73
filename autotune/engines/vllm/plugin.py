"""Our kernels inside vLLM, with AUTOTUNE_VLLM set. vLLM imports this in each of its processes, so it stays light."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any


def _in_a_worker(install: Callable[[], None]) -> None:
    """Importing the hooks takes seconds, and two processes that build no layer start before the first worker does."""
    import wrapt

    once = cache(install)

    def build(theirs: Callable[..., None], worker: Any, args: Any, named: dict[str, Any]) -> None:
        once()
        theirs(*args, **named)

    try:
        wrapt.wrap_function_wrapper("vllm.v1.worker.worker_base", "WorkerBase.__init__", build)
    except (ImportError, AttributeError):  # A later vLLM may have its workers elsewhere.
        once()


def register() -> None:
    """This is the entry point in the group `vllm.general_plugins`."""
    if os.environ.get("AUTOTUNE_VLLM"):
        from autotune.engines.plugin import start_plugin
        from autotune.engines.vllm.engine import VLLM

        start_plugin(VLLM, _in_a_worker)
