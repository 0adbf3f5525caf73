"""Compiles each kernel's default configs for one architecture. It needs a process without the interpreter."""

import json
import sys

from autotune import MoEProblem, MoETarget, device
from autotune.measure.compiler import Compiler


def cases(arch):
    yield MoETarget(MoEProblem(8, 4096, 7168, 2, "bf16")), (1, 64, 128, 4096)
    if arch.fp8_dtype:
        yield MoETarget(MoEProblem(dtype="fp8")), (1, 8, 64, 1024, 4096)


def main():
    absent, outcomes = device.named(sys.argv[1]), []
    for target, buckets in cases(absent.arch):
        compiler = Compiler(target, absent)
        for bucket in buckets:
            config = target.problem.default_config(bucket, absent)
            outcome = compiler.compile(config, [bucket])
            fault = target.problem.obstacle(config, absent) or (outcome.failure and outcome.failure.cause)
            outcomes.append({"case": f"{target.problem} at {bucket}", "fault": fault, "shared": outcome.shared_bytes})
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
