"""Times a server from its start until it answers, without the plugin and with it. Run `autotune model` first.

python benchmarks/start_time.py [--port 8000] [--csv FILE] -- vllm serve MODEL ...

Each side starts twice: with empty compile caches of the engine's and Inductor's, and then with those that it left.
Before them comes a start that is not counted. It builds FlashInfer's and DeepGEMM's kernels, which both sides share.
"""

import argparse
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

from timing import Row, write_csv


def seconds_to_answer(command: Sequence[str], variables: Mapping[str, str], port: int) -> float:
    started = time.monotonic()
    with subprocess.Popen(command, env={**os.environ, **variables}, start_new_session=True) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                    return time.monotonic() - started
                time.sleep(0.2)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
    raise SystemExit(f"The server ended with status {server.returncode} before it answered on port {port}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", nargs="+")
    parser.add_argument("--port", type=int, default=8000, help="on which the line's server listens")
    parser.add_argument("--csv", type=Path)
    flags, rows = parser.parse_args(), list[Row]()
    os.environ.setdefault("DG_JIT_CACHE_DIR", str(Path.home() / ".cache/vllm/deep_gemm"))
    seconds_to_answer(flags.command, {"AUTOTUNE_VLLM": "0"}, flags.port)
    for side, switch in (("without", "0"), ("with", "1")):
        with tempfile.TemporaryDirectory() as cache:
            variables = {
                "VLLM_CACHE_ROOT": cache,
                "TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor",
                "AUTOTUNE_VLLM": switch,
            }
            cold, warm = (seconds_to_answer(flags.command, variables, flags.port) for _ in range(2))
        rows.append({"side": side, "cold_s": cold, "warm_s": warm})
        write_csv(flags.csv, rows)
    for row in rows:
        print("{side:>7} us: {cold_s:.1f} s cold, {warm_s:.1f} s warm".format_map(row))


if __name__ == "__main__":
    main()
