"""vLLM's own command line, with the stand-ins for CUDA in each of its processes: python serve_http.py serve ..."""

from tests.engines.vllm.on_cpu import HAS_GPU, stand_in_for_cuda

stand_in_for_cuda()

import os

from vllm.entrypoints.cli.main import main

if not HAS_GPU:  # The engine's process then holds the model itself, and starts no other.
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}

if __name__ == "__main__":
    main()
