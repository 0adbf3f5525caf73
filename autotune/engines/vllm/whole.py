"""A whole vLLM engine with a server's defaults, in processes of its own as in a server, but with no HTTP before it."""

import os
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.llm_engine import LLMEngine

from autotune.engines.vllm import in_worker
from autotune.engines.whole import LIKELIEST, PROFILED_REQUESTS, Start

_STATES_BYTES = 192 << 20  # of a recurrent layer, for so many requests


def _keep_small(arguments: Any, cached_tokens: int) -> None:
    """vLLM would take most of the GPU for its cache, and capture some hundred graphs."""
    os.environ.setdefault("VLLM_DEEP_GEMM_WARMUP", "skip")  # It would build DeepGEMM's kernels for every size.
    model = arguments.create_model_config()
    text = model.hf_text_config
    token_bytes = 4 * model.get_total_num_kv_heads() * model.get_head_size()
    layer_bytes = cached_tokens * token_bytes
    if model.is_hybrid:  # Its pages are as large as a state, so much of each stays empty.
        layer_bytes = 3 * layer_bytes + _STATES_BYTES
    arguments.kv_cache_memory_bytes = arguments.kv_cache_memory_bytes or text.num_hidden_layers * layer_bytes
    arguments.gpu_memory_utilization = 0.01  # It must be free at the start, but limits nothing.
    arguments.max_num_seqs = arguments.max_num_seqs or max(PROFILED_REQUESTS)
    arguments.kernel_config.enable_jit_warmup = False  # It would compile every sampler, which takes a minute.
    if arguments.compilation_config.cudagraph_capture_sizes is None and arguments.speculative_config is None:
        arguments.cudagraph_capture_sizes = arguments.cudagraph_capture_sizes or list(PROFILED_REQUESTS)


def _arguments(start: Start) -> Any:
    """vLLM's own parser reads the line. Only what needs no tokenizer and no HTTP is used of it."""
    parser = FlexibleArgumentParser(exit_on_error=False)
    make_arg_parser(parser.add_subparsers().add_parser("serve", exit_on_error=False))
    given = parser.parse_args(["serve", *start.arguments])
    given.model = start.stand_in or given.model_tag or given.model
    given.skip_tokenizer_init = given.disable_log_stats = True
    given.language_model_only = True  # Its loads are text, and what reads images would need a tokenizer.
    given.reasoning_parser = ""
    given.enable_prefix_caching = given.enable_prefix_caching is not False
    given.worker_extension_cls = f"{in_worker.__name__}.{in_worker.Extension.__name__}"
    given.gpu_memory_utilization = start.memory_share or given.gpu_memory_utilization
    if start.stand_in:
        given.load_format, given.hf_config_path, given.tokenizer = in_worker.LOAD_FORMAT, None, None
    return EngineArgs.from_cli_args(given)


class WholeEngine:
    def __init__(self, start: Start) -> None:
        arguments = _arguments(start)
        if arguments.max_model_len is None:
            arguments.max_model_len = min(start.context, arguments.create_model_config().max_model_len)
        if start.cached_tokens is not None:
            _keep_small(arguments, start.cached_tokens)
        self._engine = LLMEngine.from_engine_args(
            arguments, UsageContext.OPENAI_API_SERVER, enable_multiprocessing=True
        )
        model = self._engine.model_config
        self.context, self.vocabulary, self._names = model.max_model_len, model.get_vocab_size(), map(str, count())

    def room_tokens(self) -> int:
        return min(self._engine.collective_rpc("autotune_room_tokens"))

    def said(self) -> list[str]:
        return self._engine.collective_rpc("autotune_said")[0]

    def watch(self, method: str, *args: Any) -> Any:
        """Calls a method of the `Watcher` in each worker, and returns the first one's result."""
        return self._engine.collective_rpc("autotune_watch", args=(method, *args))[0]

    def _outputs(self, prompts: Sequence[list[int]], new_tokens: int, **options: Any) -> Iterator[tuple[int, Any]]:
        """Each with its prompt's number, as they come."""
        sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, **options)
        numbers = {next(self._names): at for at in range(len(prompts))}
        for name, prompt in zip(numbers, prompts, strict=True):
            self._engine.add_request(name, tokens_input(prompt), sampling)
        while self._engine.has_unfinished_requests():
            yield from ((numbers[output.request_id], output.outputs[0]) for output in self._engine.step())

    def stream(self, prompts: Sequence[list[int]], new_tokens: int) -> Iterator[int]:
        """Yields a prompt's number whenever tokens of its answer arrive."""
        return (number for number, _ in self._outputs(prompts, new_tokens, output_kind=RequestOutputKind.DELTA))

    def answers(self, prompts: Sequence[list[int]], new_tokens: int) -> list[list[dict[int, float]]]:
        self._engine.reset_prefix_cache()  # or a prompt that was seen before would not be computed
        found = dict(self._outputs(prompts, new_tokens, logprobs=LIKELIEST, output_kind=RequestOutputKind.FINAL_ONLY))
        return [
            [{token: each.logprob for token, each in step.items()} for step in found[number].logprobs]
            for number in sorted(found)
        ]
