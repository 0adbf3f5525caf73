"""Decode speed of a whole vLLM engine with dummy weights, with the plugin on and off. docs/benchmarks.md.

python benchmarks/in_vllm.py [--no-compile] [--csv FILE]
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import torch
from models import decode_parser, decode_row, model_config, print_gains
from timing import Row, announce, write_csv

from autotune import device as devices


def tokens_a_second(llm: Any, batch: int, flags: argparse.Namespace) -> float:
    """Over the steps from when every request has its first token until one of them ends."""
    from vllm import SamplingParams

    engine, lengths, marks = llm.llm_engine, dict.fromkeys(map(str, range(batch)), 0), []
    sampling = SamplingParams(temperature=0, max_tokens=flags.steps + 1, ignore_eos=True, detokenize=False)
    for name in lengths:
        ids = torch.randint(llm.model_config.get_vocab_size(), (flags.prompt,)).tolist()
        engine.add_request(name, {"prompt_token_ids": ids}, sampling)
    while engine.has_unfinished_requests():
        lengths |= {output.request_id: len(output.outputs[0].token_ids) for output in engine.step()}
        if min(lengths.values()) > 0 and max(lengths.values()) <= flags.steps:
            marks.append((time.perf_counter(), sum(lengths.values())))
    return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])


def measure(model: str, is_on: bool, flags: argparse.Namespace) -> list[Row]:
    """In a process of its own, which holds the whole engine, so that its memory can be read."""
    os.environ.update(AUTOTUNE_VLLM=str(int(is_on)), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"  # greedy decoding has no use for it, and it may not be installed
    from vllm import LLM

    from autotune.engines import declining
    from autotune.runtime import serving

    most, rows = max(flags.batches), []
    llm = LLM(
        model,
        load_format="dummy",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=flags.prompt + flags.steps + 1,
        max_num_seqs=most,
        max_num_batched_tokens=most * flags.prompt,
        kv_cache_memory_bytes=2 << 30,
        gpu_memory_utilization=0.25,
        compilation_config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"} if flags.no_compile else {},
    )
    llm.apply_model(spread_routing)
    torch.manual_seed(0)
    for batch in flags.batches:
        rates = [tokens_a_second(llm, batch, flags) for _ in range(1 + flags.rounds)][1:]
        rows.append(decode_row("ours" if is_on else "vLLM", batch, rates, torch.cuda.max_memory_allocated()))
    served = {problem.op for problem, _ in serving._loaders}
    assert served >= {"moe", "decode"} and not declining._said if is_on else not served, f"we served {served}"
    return rows


def spread_routing(model: torch.nn.Module) -> None:
    """Dummy weights are so small that all tokens could take the same experts."""
    for name, weights in model.named_parameters():
        if "norm" in name:
            weights.data.fill_(1)
        elif name.endswith(("gate.weight", "embed_tokens.weight", "lm_head.weight")):
            weights.data.normal_(std=0.02, generator=torch.Generator(weights.device).manual_seed(len(name)))


def main() -> None:
    parser = decode_parser(__doc__)
    parser.add_argument(
        "--no-compile", action="store_true", help="only CUDA graphs: vLLM's compiler needs its own torch"
    )
    flags, rows = parser.parse_args(), []
    announce(devices.select("cuda"))
    with tempfile.TemporaryDirectory() as model:
        model_config(flags.layers).save_pretrained(model)
        for is_on in (False, True):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                rows += process.submit(measure, model, is_on, flags).result()
            write_csv(flags.csv, rows)
    print_gains(rows)


if __name__ == "__main__":
    main()
