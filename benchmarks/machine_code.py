"""Prints a digest of the machine code of every shipped config and of every default, for Hopper. It needs no GPU.

A change that only renames or moves kernel code must leave this output as it is:

    python benchmarks/machine_code.py > after.txt
    PYTHONPATH=OTHER_CHECKOUT python benchmarks/machine_code.py > before.txt
"""

import hashlib
import os
from collections.abc import Iterator
from multiprocessing import get_context

os.environ["TRITON_DISABLE_LINE_INFO"] = "1"

import torch

import autotune
from autotune import device as devices
from autotune.compat.ahead_of_time import compile_instead_of_launching
from autotune.registry import OPERATIONS
from autotune.store import folders, schema
from autotune.store.listing import problem_of

Job = tuple[autotune.Problem, str, int, autotune.Config]
TARGETS = {"moe": autotune.MoETarget, "sparse-mla": autotune.SparseMLATarget}


def jobs() -> Iterator[Job]:
    for path in sorted(folders.shipped("configs").glob("*.json")):
        file = schema.read(path)
        problem = problem_of(file, OPERATIONS[file.op].problem)
        for bucket, entry in file.entries.items():
            usual, by_kind = entry.configs(problem)
            for config in (usual, *by_kind.values()):
                yield problem, file.device, bucket, config
    for operation in OPERATIONS.values():
        for problem, sizes in operation.samples().items():
            for size in sizes:
                yield problem, "sm_90", size, problem.default_config(size, devices.named("sm_90"))


def digest(job: Job) -> str:
    problem, device_name, size, config = job
    device = devices.named(device_name)
    kernels = compile_instead_of_launching(device.arch)
    target = TARGETS.get(problem.op, autotune.AttentionTarget)(problem)
    case = autotune.Case(size, target.timed_kinds[0])
    target.launch(target.inputs(case, autotune.Site(device, torch.device("meta"))), config, device)
    digests = (hashlib.sha256(kernel.asm["cubin"]).hexdigest()[:12] for kernel in kernels)
    return f"{problem.in_words()} on {device_name} at {size}, {config.structure}: {' '.join(digests)}"


if __name__ == "__main__":
    with get_context("spawn").Pool() as pool:
        for line in pool.imap(digest, jobs()):
            print(line, flush=True)
