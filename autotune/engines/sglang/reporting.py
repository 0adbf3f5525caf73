"""Once SGLang has warmed up, stops a strict server that lacks a choice, and adds our gauges to its metrics."""

from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from autotune.engines import status
from autotune.engines.plugin import Plugin
from autotune.errors import summary
from autotune.log import log


def _is_ready(result: Any, scheduler: Any) -> None:
    """Each scheduler writes its metrics to a folder, from which the server gathers them."""
    status.require_no_gaps()
    try:
        status.publish(status.counts())
    except Exception as error:
        log.warning("autotune: SGLang's metrics lack our gauges, because of %s.", summary(error))


def install(plugin: Plugin) -> None:
    HookRegistry.register("sglang.srt.managers.scheduler.Scheduler.get_init_info", _is_ready, HookType.AFTER)
