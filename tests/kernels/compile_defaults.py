"""Compiles each kernel's default configs for one architecture. It needs a process without the interpreter."""

import json
import sys

from triton import knobs

from autotune import AttentionTarget, DecodeProblem, MLAProblem, MoEProblem, MoETarget, VarlenProblem, device
from autotune.measure.compiler import Compiler


def cases(arch):
    yield MoETarget(MoEProblem(8, 4096, 7168, 2, "bf16")), (1, 64, 128, 4096)
    for problem in (DecodeProblem(), DecodeProblem(8, 2, 512, page_size=32), MLAProblem(), MLAProblem(latent=256)):
        yield AttentionTarget(problem), (8,)
    for problem in (VarlenProblem(head_dim=72), VarlenProblem(16, 2, 256, causal=True, page_size=16)):
        yield AttentionTarget(problem), (1024,)
    if arch.fp8_dtype:
        yield AttentionTarget(MLAProblem(heads=128, kv_dtype="fp8")), (8,)
        yield MoETarget(MoEProblem(dtype="fp8")), (1, 8, 64, 1024, 4096)


def main():
    absent, outcomes = device.named(sys.argv[1]), []
    knobs.runtime.jit_post_compile_hook = lambda **what: None  # as vLLM sets one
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
