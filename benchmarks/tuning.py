"""Runs a tuning command from a cold compile cache with no known configs, and watches its time and GPU memory.

python benchmarks/tuning.py moe --experts 512 --dtype fp8 [--out DIR]

A TRITON_CACHE_DIR that does not exist yet is used, and so keeps the kernels for a later benchmark.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import pynvml
from pyarrow import parquet


def used_bytes() -> int:
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used


def main() -> None:
    pynvml.nvmlInit()
    with tempfile.TemporaryDirectory() as cold, tempfile.TemporaryFile() as printed:
        environment = {"AUTOTUNE_HOME": f"{cold}/home", **os.environ, "AUTOTUNE_SHIPPED": "0"}
        if os.path.exists(environment.get("TRITON_CACHE_DIR", cold)):
            environment["TRITON_CACHE_DIR"] = cold
        command = [sys.executable, "-m", "autotune", *sys.argv[1:], "--device", "cuda", "--json"]
        idle, started = used_bytes(), time.monotonic()
        samples = [idle]
        with subprocess.Popen(command, env=environment, stdout=printed) as process:
            while process.poll() is None:
                samples.append(used_bytes())
                time.sleep(0.25)
        seconds = time.monotonic() - started
        if process.returncode:
            sys.exit(process.returncode)
        printed.seek(0)
        (run,) = json.load(printed)["problems"]
        trials = parquet.read_table(run["table"], filters=[("phase", "=", "search"), ("status", "=", "ok")])
    after_trials = trials["memory_bytes"].to_numpy()
    quarters = ", ".join(f"{part.max() / 1e9:.2f}" for part in np.array_split(after_trials, 4))
    for result in run["results"]:
        print(f"{result['bucket']:6} {result['time_us']:8.1f} us, {result['gain'] or 0:.3f}x the default")
    print(f"{run['trials']} configs in {seconds:.1f} s on {os.cpu_count()} cores; failures: {run['failures']}")
    print(f"GPU memory: peak {(max(samples) - idle) / 1e9:.2f} GB; most in each quarter of the trials {quarters} GB")


if __name__ == "__main__":
    main()
