"""A whole vLLM engine with a server's defaults, in processes of its own as in a server, but with no HTTP before it."""

import time
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.llm_engine import LLMEngine

from autotune.engines.vllm import in_worker

_CONTEXT = 32_768
_LIKELIEST = 20


class WholeEngine:
    def __init__(self, words: Sequence[str], is_random: bool, memory_share: float | None) -> None:
        """`words` are those of `vllm serve MODEL ...`."""
        parser = EngineArgs.add_cli_args(FlexibleArgumentParser(exit_on_error=False))
        ours = ["--skip-tokenizer-init", "--enable-prefix-caching", "--disable-log-stats"]
        ours += ["--worker-extension-cls", f"{in_worker.__name__}.{in_worker.Extension.__name__}"]
        ours += ["--load-format", in_worker.LOAD_FORMAT] if is_random else []
        ours += ["--gpu-memory-utilization", str(memory_share)] if memory_share else []
        arguments = EngineArgs.from_cli_args(parser.parse_args(["--model", words[2], *ours, *words[3:]]))
        if arguments.max_model_len is None:
            arguments.max_model_len = min(_CONTEXT, arguments.create_model_config().max_model_len)
        self._engine = LLMEngine.from_engine_args(
            arguments, UsageContext.OPENAI_API_SERVER, enable_multiprocessing=True
        )
        model = self._engine.model_config
        self.context, self.vocabulary, self._names = model.max_model_len, model.get_vocab_size(), map(str, count())

    def room_tokens(self) -> int:
        return min(self._engine.collective_rpc("autotune_room_tokens"))

    def said(self) -> list[str]:
        return self._engine.collective_rpc("autotune_said")[0]

    def _outputs(self, prompts: Sequence[list[int]], new_tokens: int, **options: Any) -> Iterator[tuple[int, Any]]:
        """Each with its prompt's number, as they come."""
        sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, **options)
        numbers = {next(self._names): at for at in range(len(prompts))}
        for name, prompt in zip(numbers, prompts, strict=True):
            self._engine.add_request(name, tokens_input(prompt), sampling)
        while self._engine.has_unfinished_requests():
            yield from ((numbers[output.request_id], output.outputs[0]) for output in self._engine.step())

    def run(self, prompts: Sequence[list[int]], new_tokens: int) -> tuple[float, float]:
        """The seconds in all, and the mean of those until a request has its first token."""
        started, first = time.perf_counter(), dict[int, float]()
        for number, _ in self._outputs(prompts, new_tokens, output_kind=RequestOutputKind.DELTA):
            first.setdefault(number, time.perf_counter() - started)
        return time.perf_counter() - started, sum(first.values()) / len(first)

    def answers(self, prompts: Sequence[list[int]], new_tokens: int) -> list[list[dict[int, float]]]:
        self._engine.reset_prefix_cache()  # or a prompt that was seen before would not be computed
        found = dict(self._outputs(prompts, new_tokens, logprobs=_LIKELIEST, output_kind=RequestOutputKind.FINAL_ONLY))
        return [
            [{token: each.logprob for token, each in step.items()} for step in found[number].logprobs]
            for number in sorted(found)
        ]
