"""One of the engines of `autotune bench`, on one small load: python bench_worker.py STAND_IN LINE..."""

from tests.engines.vllm import serve_http  # noqa: F401 (it puts the stand-ins in place)

# isort: split
import json
import sys
from pathlib import Path

from autotune.comparing.servers import EngineWorker
from autotune.engines.vllm.engine import VLLM
from autotune.engines.whole import Start

if __name__ == "__main__":
    worker = EngineWorker(VLLM)
    worker.start(Start(sys.argv[2:], sys.argv[1]))
    sample = worker.run([[1, 2, 3], [4, 5]], 3)
    Path(sys.argv[1], "seen.json").write_text(json.dumps([worker._engine.said(), sample]))
