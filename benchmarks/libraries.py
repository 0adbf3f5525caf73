"""`autotune run` on unchanged libraries, beside their own tuning. It needs a GPU.

pip install flash-linear-attention liger-kernel
python benchmarks/libraries.py [--tokens 4096] [--only gated-delta-rule] [--csv FILE]

Each program runs in three new processes: as it is, under `autotune run --tune`, and under `autotune run`. The first two
start with a cold cache. The configs that the first and the last used are then timed head to head.
"""

import argparse
import gc
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from timing import Row, announce, timed, times, write_csv
from torch.nn import functional

from autotune import device as devices
from autotune.compat.kernels import innermost
from autotune.compat.tuner import Autotuner
from autotune.measure.timer import Timer

Program = Callable[[], list[torch.Tensor]]


def gated_delta_rule(tokens: int, normal: Callable[..., torch.Tensor]) -> Program:
    """The prefill of a linear-attention layer of Qwen3-Next."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    heads, width = 32, 128
    q, k, v = normal(3, 1, tokens, heads, width)
    decay, beta = -functional.softplus(normal(1, tokens, heads).float()) / 16, normal(1, tokens, heads).sigmoid()
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return lambda: list(chunk_gated_delta_rule(q, k, v, g=decay, beta=beta, **options))


def dynamic_tanh(tokens: int, normal: Callable[..., torch.Tensor]) -> Program:
    """Liger's stand-in for a norm, forward and backward."""
    from liger_kernel.ops.dyt import liger_dyt_bwd, liger_dyt_fwd

    width = 4096
    (x, slope), weights = normal(2, tokens, width), (normal(1), normal(width), normal(width))
    return lambda: [liger_dyt_fwd(x, *weights), *liger_dyt_bwd(slope, x, *weights)]


PROGRAMS = {"gated-delta-rule": gated_delta_rule, "dynamic-tanh": dynamic_tanh}


def program(name: str, tokens: int) -> Program:
    torch.manual_seed(0)
    return PROGRAMS[name](tokens, partial(torch.randn, dtype=torch.bfloat16, device="cuda"))


def tuners() -> dict[str, Any]:
    found = (each for each in gc.get_objects() if issubclass(type(each), Autotuner))
    return {f"{innermost(each).fn.__module__}.{innermost(each).fn.__name__}": each for each in found}


def first_call(name: str, tokens: int, record: Path) -> None:
    call, started = program(name, tokens), time.monotonic()
    results = [each.float().cpu() for each in call()]
    seconds, kernels = time.monotonic() - started, tuners()
    chosen = {
        kernel: {key: tuner.configs.index(config) for key, config in tuner.cache.items()}
        for kernel, tuner in kernels.items()
        if tuner.cache
    }
    tuned = sum(hasattr(tuner, "configs_timings") for tuner in kernels.values())
    record.write_bytes(pickle.dumps({"seconds": seconds, "results": results, "chosen": chosen, "timed": tuned}))


def three_processes(name: str, tokens: int, folder: Path) -> dict[str, Any]:
    run = [sys.executable, "-m", "autotune", "run"]
    ways = {"library": ([], "theirs"), "tuning": ([*run, "--tune", "--"], "ours"), "ours": ([*run, "--"], "ours")}
    for way, (prefix, cache) in ways.items():
        command = [sys.executable, __file__, "--only", name, "--tokens", str(tokens), "--record", str(folder / way)]
        places = {"AUTOTUNE_HOME": str(folder / "home"), "TRITON_CACHE_DIR": str(folder / f"cache-{cache}")}
        subprocess.run([*prefix, *command], env=os.environ | places, check=True)
    return {way: pickle.loads((folder / way).read_bytes()) for way in ways}


def compared(name: str, tokens: int) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        found = three_processes(name, tokens, Path(folder))
    row: Row = {"program": name, "tokens": tokens}
    for way, each in found.items():
        row[f"{way}_first_call_s"], row[f"{way}_kernels_tuned"] = each["seconds"], each["timed"]
        print(f"{name}, {way}: the first call took {each['seconds']:.1f} s, and tuned {each['timed']} kernels")
    for ours, theirs in zip(found["ours"]["results"], found["library"]["results"], strict=True):
        assert (ours - theirs).norm() <= 0.01 * theirs.norm()
    call, timer, recordings = program(name, tokens), Timer(torch.device("cuda")), {}
    kernels = tuners()
    for way in ("ours", "library"):
        for kernel, chosen in found[way]["chosen"].items():
            kernels[kernel].cache = {key: kernels[kernel].configs[at] for key, at in chosen.items()}
        call()
        recordings[way] = timer.record([call] * 4)
    row |= timed(timer, recordings, 31)
    print(f"{name}: {times(row)}", flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--only", choices=PROGRAMS)
    parser.add_argument("--record", type=Path, help="only make one call, and write what came of it here")
    parser.add_argument("--csv", type=Path)
    flags = parser.parse_args()
    if flags.record:
        return first_call(flags.only, flags.tokens, flags.record)
    announce(devices.select())
    write_csv(flags.csv, [compared(name, flags.tokens) for name in ([flags.only] if flags.only else PROGRAMS)])


if __name__ == "__main__":
    main()
