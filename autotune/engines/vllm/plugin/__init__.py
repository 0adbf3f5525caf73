"""Our kernels inside vLLM, with AUTOTUNE_VLLM=1. vLLM imports this in each of its processes, so it stays light."""

import logging
import os
from importlib import metadata

from autotune.errors import summary

SWITCH = "AUTOTUNE_VLLM"
SERIES = "0.35"  # its layers and back ends are subclassed here, and change between releases


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "on", "yes")


def _install() -> str | None:
    """Returns why not, and then nothing has been changed."""
    if not (version := metadata.version("vllm")).startswith(f"{SERIES}."):
        return f"this is vLLM {version}, and the plugin is for {SERIES}"
    if _is_on("VLLM_BATCH_INVARIANT"):
        return "VLLM_BATCH_INVARIANT is set, and with our kernels a token's bits may depend on its batch"
    try:
        from autotune.engines.vllm.plugin import hooks
    except Exception as error:
        return f"the plugin could not be imported ({summary(error)})"
    return hooks.install()


def register() -> None:
    """The entry point in the group `vllm.general_plugins`."""
    if _is_on(SWITCH) and (reason := _install()):
        logging.getLogger("autotune").warning("autotune: vLLM keeps its own kernels, because %s.", reason)
