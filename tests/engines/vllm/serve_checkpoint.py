"""Runs a whole vLLM engine with the plugin: python serve_checkpoint.py FOLDER. Writes FOLDER/served.json.

If FOLDER/before exists, the engine starts with that checkpoint and then reloads its weights from FOLDER.
Without a GPU it is vLLM's CPU worker, with every Triton kernel, vLLM's too, on the interpreter.
"""

import json
import os
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

from torch.utils._pytree import tree_leaves

from tests.engines.vllm.on_cpu import HAS_GPU, compile_as_on_a_gpu, stand_in_for_cuda

LIMITS = {"max_num_seqs": 3, "max_num_batched_tokens": 16, "block_size": 16, "kv_cache_memory_bytes": 1 << 22}


def count_launches(launches):
    """Returns a list that has the last launch's operation."""
    from autotune.moe import op, shared_expert
    from autotune.runtime import serving

    last, run = [], serving.run

    def counted(problem, size, device, given, launch, kind=None):
        run(problem, size, device, given, launch, kind)
        last[:] = [problem.op]
        forms = {
            "normed": kind == "normed",
            "norm to fp8": vars(problem).get("fp8"),
            "gated": vars(problem).get("gated"),
        }
        launches.update([problem.op, *filter(forms.get, forms)])

    def summing(problem, args, *others, launch=op.launch, **named):
        launches.update(["summed"] * (args.addend is not None))
        launch(problem, args, *others, **named)

    def joined(*args, launch=shared_expert.launch_direct):
        launches.update(["joined"])
        launch(*args)

    serving.run, op.launch, shared_expert.launch_direct = counted, summing, joined
    return last


def count_bytes_sent():
    """Returns a counter of the bytes that each kind of collective is given."""
    from vllm.distributed.parallel_state import GroupCoordinator

    sent = Counter()

    def counted(name, theirs):
        def collective(group, *args, **named):
            sent[name] += sum(each.nbytes for each in tree_leaves((args, named)) if hasattr(each, "nbytes"))
            return theirs(group, *args, **named)

        return collective

    for name in ("all_reduce", "all_gather", "all_gatherv", "reduce_scatter", "reduce_scatterv", "isend_tensor_dict"):
        setattr(GroupCoordinator, name, counted(name, getattr(GroupCoordinator, name)))
    return sent


def with_fault(op, launched):
    """Makes the first result of one operation a quarter too large. A shared expert that ours adds is left out."""
    from autotune.moe import op as moe
    from autotune.moe import shared_expert
    from autotune.runtime import launch_cache

    def without_shared(problem, args, w1, w2, config, out, shared, launch=shared_expert.launch_direct):
        launch(problem, args, w1, w2, config, out, shared._replace(args=shared.args._replace(w2=shared.args.w2 * 0)))

    def without_addend(problem, args, *others, launch=moe.launch, **named):
        launch(problem, args._replace(addend=None), *others, **named)

    if op == "summed":
        return patch.object(moe, "launch", without_addend)
    if op == "joined":
        return patch.object(shared_expert, "launch_direct", without_shared)

    def faulty(*call, run=launch_cache.run):
        results = run(*call)
        return (results[0].mul_(1.25 if launched == [op] else 1), *results[1:])

    return patch.object(launch_cache, "run", faulty)


def answers(llm, prompts, sampling):
    found = []
    for result in llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False):
        (output,) = result.outputs
        steps = [[(token, each.logprob) for token, each in step.items()] for step in output.logprobs]
        found.append({"tokens": list(output.token_ids), "logprobs": steps})
    return found


def main(folder):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    stand_in_for_cuda()
    from vllm import LLM, SamplingParams

    from autotune.engines import status
    from autotune.engines.vllm.plugin import register

    register()
    launches, job = Counter(), json.loads((folder / "job.json").read_text())
    launched = count_launches(launches)
    sent = count_bytes_sent() if (rank := os.environ.get("RANK", "")) else {}
    options = {}
    if not HAS_GPU and job["is_compiled"]:
        compile_as_on_a_gpu()
        options = {"distributed_executor_backend": "uni"}
    elif not HAS_GPU:
        options = {
            "enforce_eager": True,
            "distributed_executor_backend": "uni",
            "compilation_config": {"custom_ops": ["none"]},
        }
    llm = LLM(
        str(folder / "before" if (folder / "before").exists() else folder),
        skip_tokenizer_init=True,
        max_model_len=64,
        kernel_config={"enable_jit_warmup": False},
        gpu_memory_utilization=0.02,
        **{**LIMITS, **options, **job["options"]},
    )
    sampling = SamplingParams(temperature=0, max_tokens=4, logprobs=5, ignore_eos=True, detokenize=False)
    if (folder / "before").exists():
        llm.generate([{"prompt_token_ids": job["prompts"][0]}], sampling, use_tqdm=False)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
        llm.reset_prefix_cache()
    served = {"answers": answers(llm, job["prompts"], sampling), "launches": launches, "faulty": {}, "sent": sent}
    served["states"] = status.counts()
    for op in job["faults"]:
        with with_fault(op, launched):
            served["faulty"][op] = answers(llm, job["prompts"][:1], sampling)
    (folder / f"served{rank}.json").write_text(json.dumps(served))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
