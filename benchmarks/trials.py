"""Time and peak memory of a fresh process that reads a million trials, beside pandas' own reader. Needs no GPU."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

REAL = Path(__file__).parents[1] / "notebooks/data/qwen3-next-fp8-h100.parquet"
READERS = {"autotune.load_trials": "autotune", "pandas.read_parquet": "pandas"}
PROGRAM = """
import resource, sys, time
started = time.perf_counter()
import {module}
rows = len({reader}(sys.argv[1]))
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
print(f"{reader}: {{rows}} rows in {{time.perf_counter() - started:.1f}} s, imports included; peak {{peak:.2f}} GB")
"""


def main() -> None:
    real = parquet.read_table(REAL)
    configs = [json.loads(text) for text in real["config"].to_pylist()]
    with tempfile.TemporaryDirectory() as folder:
        for run in range(-(-1_000_000 // len(real))):  # no two runs share a config, which is the worst case
            changed = {
                "run": [str(run)] * len(real),
                "config": [json.dumps({**each, "up_warps": run}) for each in configs],
            }
            table = pa.table({name: changed.get(name, real[name]) for name in real.schema.names}, schema=real.schema)
            parquet.write_table(table, f"{folder}/{run}.parquet", compression="zstd")
        for reader, module in READERS.items():
            subprocess.run([sys.executable, "-c", PROGRAM.format(module=module, reader=reader), folder], check=True)


if __name__ == "__main__":
    main()
