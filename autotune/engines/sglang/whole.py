"""A whole SGLang engine with a server's defaults, in processes of its own, but with no HTTP before it."""

import json
import os
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
import wrapt
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers import scheduler
from sglang.srt.managers.io_struct import RpcReqInput, RpcReqOutput
from sglang.srt.model_loader import loader
from sglang.srt.server_args import prepare_server_args

from autotune.engines.sglang.line import with_model_flag
from autotune.engines.sglang.step_costs import step_costs
from autotune.engines.watching import Watcher
from autotune.engines.whole import LIKELIEST, PROFILED_REQUESTS, Start, listen, randomise

_STATIC = 0.85  # of an engine's share of the memory. Its steps need the rest.
_WATCH = "autotune_watch"


@cache
def _watcher(worker: Any) -> Watcher:
    return Watcher(partial(step_costs, worker.tp_worker.model_runner))


def _with_watcher(theirs: Any, worker: Any, args: Any, named: Any) -> Any:
    (request,) = args
    if request.method != _WATCH:
        return theirs(request)
    method, *arguments = json.loads(request.parameters["call"])
    return RpcReqOutput(success=True, message=json.dumps(getattr(_watcher(worker), method)(*arguments)))


def _run_scheduler(is_random: bool, *args: Any, **named: Any) -> Any:
    """This runs in each of SGLang's workers, in place of its own function."""
    said = listen()

    def with_said(theirs: Any, instance: Any, args: Any, named: Any) -> dict[str, Any]:
        return {**theirs(*args, **named), "autotune_said": said()}

    def with_our_weights(theirs: Any, instance: None, args: Any, named: Any) -> None:
        randomise(args[0], partial(theirs, *args, **named))

    wrapt.wrap_function_wrapper(scheduler.Scheduler, "get_init_info", with_said)
    wrapt.wrap_function_wrapper(scheduler.Scheduler, "handle_rpc_request", _with_watcher)
    if is_random:
        wrapt.wrap_function_wrapper(loader, "initialize_dummy_weights", with_our_weights)
    return scheduler.run_scheduler_process(*args, **named)


def _small(cached_tokens: int) -> list[str]:
    """SGLang would take most of the GPU for its cache, and capture some hundred graphs."""
    os.environ.setdefault("SGLANG_JIT_DEEPGEMM_PRECOMPILE", "0")  # It would build DeepGEMM's kernels for every size.
    limits = ["--max-total-tokens", cached_tokens, "--max-running-requests", max(PROFILED_REQUESTS)]
    return [*map(str, limits), "--cuda-graph-bs-decode", *map(str, PROFILED_REQUESTS)]


def _words(start: Start) -> list[str]:
    """Of two values for a flag, SGLang takes the later."""
    words = [*(_small(start.cached_tokens) if start.cached_tokens else ()), *with_model_flag(start.arguments)]
    words += ["--skip-tokenizer-init", "--grammar-backend", "none"]
    words = [word for word in words if word != "--enable-multimodal"] + ["--disable-multimodal"]  # Its loads are text.
    if start.stand_in:
        words += ["--model-path", start.stand_in, "--load-format", "dummy"]
    if start.memory_share:  # SGLang's fraction is of what is free as it starts.
        free, total = torch.cuda.mem_get_info()
        words += ["--mem-fraction-static", str(min(_STATIC, _STATIC * start.memory_share * total / free))]
    return words


def _sampling(new_tokens: int) -> dict[str, Any]:
    return {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}


class WholeEngine:
    def __init__(self, start: Start) -> None:
        Engine.run_scheduler_process_func = staticmethod(partial(_run_scheduler, start.stand_in is not None))
        self._engine = Engine(server_args=prepare_server_args(_words(start)))
        self._ready = self._engine._scheduler_init_result.scheduler_infos[0]
        self.context = min(start.context, self._ready["max_req_input_len"])
        self.vocabulary = self._engine.tokenizer_manager.model_config.vocab_size

    def room_tokens(self) -> int:
        return self._ready["max_total_num_tokens"]

    def said(self) -> list[str]:
        return self._ready.get("autotune_said", [])

    def watch(self, method: str, *args: Any) -> Any:
        """Calls a method of the `Watcher` in each worker, and returns the first one's result."""
        request = RpcReqInput(method=_WATCH, parameters={"call": json.dumps([method, *args])})
        replies = self._engine.loop.run_until_complete(self._engine.tokenizer_manager.rpc_communicator(request))
        return json.loads(replies[0].message)

    def stream(self, prompts: Sequence[list[int]], new_tokens: int) -> Iterator[int]:
        """Yields a prompt's number whenever tokens of its answer arrive."""
        chunks = self._engine.generate(input_ids=list(prompts), sampling_params=_sampling(new_tokens), stream=True)
        return (chunk.get("index", 0) for chunk in chunks)

    def answers(self, prompts: Sequence[list[int]], new_tokens: int) -> list[list[dict[int, float]]]:
        self._engine.flush_cache()  # or a prompt that was seen before would not be computed
        replies = self._engine.generate(
            input_ids=list(prompts),
            sampling_params=_sampling(new_tokens),
            return_logprob=True,
            top_logprobs_num=LIKELIEST,
        )
        return [
            [{token: logprob for logprob, token, _ in step} for step in reply["meta_info"]["output_top_logprobs"]]
            for reply in replies
        ]
