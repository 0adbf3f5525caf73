"""Decode speed of transformers' `generate`, on our kernels and on each of its own back ends. docs/benchmarks.md.

python benchmarks/in_transformers.py [--modes plain compiled] [--csv FILE]
"""

import argparse
import gc
import time
from contextlib import nullcontext
from itertools import product
from typing import Any

import torch
import transformers
from models import decode_parser, decode_row, model_config, print_gains
from timing import Row, announce, write_csv
from torch import Tensor

import autotune
from autotune import device as devices
from autotune.engines import fallback
from autotune.errors import summary

BACK_ENDS = {  # experts, attention
    "eager": ("eager", "sdpa"),
    "grouped_mm": ("grouped_mm", "sdpa"),
    "batched_mm": ("grouped_mm", "sdpa"),  # `generate` changes to it after the prompt, for which it has no room
    "ours": ("autotune", "autotune"),
}
MODES = {"plain": {"disable_compile": True}, "compiled": {"cache_implementation": "static"}}  # with CUDA graphs
LONGEST_S = 2  # of one entrant's further rounds


class Clock(list[float]):
    """A streamer. `generate` hands it the prompt, then each step's tokens once they have reached the host."""

    def put(self, tokens: Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def use(model: Any, back_end: str) -> None:
    experts, attention = BACK_ENDS[back_end]
    model.set_experts_implementation(experts)
    model.set_attn_implementation(attention)


def check(model: Any, ids: Tensor) -> None:
    """By the median token, since a rounding can tip the router for some."""
    logits = []
    for back_end in ("ours", "eager"):
        use(model, back_end)
        logits.append(model(ids).logits.float())
    error = ((logits[0] - logits[1]).norm(dim=-1) / logits[1].norm(dim=-1)).median().item()
    print(f"our logits are {error:.4f} from eager's")
    assert error < 0.05


def measure(model: Any, back_end: str, mode: str, ids: Tensor, flags: argparse.Namespace) -> Row:
    use(model, back_end)
    torch.compiler.reset()
    for kept in ("_compiled_call", "_optimize_model_for_decode"):  # from the entrant before
        vars(model).pop(kept, None)
    if back_end == "grouped_mm":
        model._optimize_model_for_decode = nullcontext
    gc.collect()

    def tokens_a_second() -> float:
        options = {"do_sample": False, "max_new_tokens": flags.steps + 1, **MODES[mode]}
        model.generate(ids, attention_mask=torch.ones_like(ids), streamer=(clock := Clock()), **options)
        return len(ids) * (len(clock) - 2) / (clock[-1] - clock[1])

    if ids.is_cuda:  # before the warm-up, since a graph takes its memory as it is captured
        torch.cuda.reset_peak_memory_stats()
    for _ in range(1 if mode == "plain" else 2):
        tokens_a_second()
    rates, deadline = [tokens_a_second()], time.monotonic() + LONGEST_S
    while len(rates) < flags.rounds and time.monotonic() + len(ids) * flags.steps / rates[-1] < deadline:
        rates.append(tokens_a_second())
    return decode_row(f"{back_end}, {mode}", len(ids), rates, torch.cuda.max_memory_allocated() if ids.is_cuda else 0)


@torch.no_grad()
def main() -> None:
    parser = decode_parser(__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    flags, device, rows = parser.parse_args(), devices.select(), []
    announce(device, f"transformers {transformers.__version__}")
    autotune.enable_transformers()
    torch.manual_seed(0)
    with torch.device(device.torch_name):
        model = transformers.AutoModelForCausalLM.from_config(model_config(flags.layers, device.is_interpreter)).eval()
        prompts = torch.randint(model.config.vocab_size, (max(flags.batches), flags.prompt))
    check(model, prompts[:1])
    for mode, batch, back_end in product(flags.modes, flags.batches, BACK_ENDS):
        if (back_end, mode) == ("eager", "compiled"):  # its loop asks the device which experts to run
            continue
        try:
            rows.append(measure(model, back_end, mode, prompts[:batch], flags))
        except Exception as error:
            if back_end == "ours":
                raise
            print(f"{back_end}, {mode} cannot run batch {batch}: {summary(error)}", flush=True)
        write_csv(flags.csv, rows)
    assert not fallback._said, "some layers did not run on our kernels"
    print_gains(rows)


if __name__ == "__main__":
    main()
