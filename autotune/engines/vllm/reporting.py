"""Once vLLM has warmed up, stops a strict server that lacks a choice, and adds our gauges to its metrics."""

from collections.abc import Callable
from typing import Any

import wrapt

from autotune.engines import status
from autotune.engines.plugin import Plugin
from autotune.errors import summary
from autotune.log import log

_WORKERS = {"vllm.v1.worker.gpu_worker": "Worker", "vllm.v1.worker.cpu_worker": "CPUWorker"}


def _warm_up(theirs: Callable[..., Any], worker: Any, args: Any, named: dict[str, Any]) -> Any:
    """By its end, each layer has met a step."""
    result = theirs(*args, **named)
    status.require_no_gaps()
    return result


def _extend_worker(module: Any) -> None:
    worker = getattr(module, _WORKERS[module.__name__])
    worker.autotune_counts = staticmethod(status.counts)
    wrapt.wrap_function_wrapper(worker, "compile_or_warm_up_model", _warm_up)


def _started_every_worker(parallel: Any) -> bool:
    """Only those workers are sure to have the plugin. A call that some rank fails would upset vLLM's queues."""
    is_local = parallel.nnodes == 1 and parallel.data_parallel_size_local == parallel.data_parallel_size
    return is_local and "ray" not in (parallel.data_parallel_backend, parallel.distributed_executor_backend)


async def _supported_tasks(theirs: Callable[..., Any], client: Any, args: Any, named: dict[str, Any]) -> Any:
    """The process that serves the metrics asks this once the engine is ready, and it has no layers of its own."""
    if not hasattr(client, "autotune_has_published"):
        client.autotune_has_published = True
        try:
            can_ask = _started_every_worker(client.vllm_config.parallel_config)
            ranks = await client.collective_rpc("autotune_counts") if can_ask else []
            status.publish(tuple(each) for rank in ranks for each in rank)
        except Exception as error:
            log.warning("autotune: vLLM's metrics lack our gauges, because of %s.", summary(error))
    return await theirs(*args, **named)


def install(plugin: Plugin) -> None:
    def extend_client(module: Any) -> None:
        wrapt.wrap_function_wrapper(module.AsyncLLM, "get_supported_tasks", _supported_tasks)

    for module in _WORKERS:  # Importing one here could start CUDA too early.
        wrapt.register_post_import_hook(_extend_worker, module)
    wrapt.register_post_import_hook(extend_client, "vllm.v1.engine.async_llm")
