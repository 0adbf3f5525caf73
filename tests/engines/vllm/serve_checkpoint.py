"""Runs a whole vLLM engine with the plugin: python serve_checkpoint.py FOLDER. Writes FOLDER/served.json.

If FOLDER/before exists, the engine starts with that checkpoint and then reloads its weights from FOLDER.
Without a GPU it is vLLM's CPU worker, with every Triton kernel, vLLM's too, on the interpreter.
"""

import inspect
import json
import os
import sys
from collections import Counter
from pathlib import Path

from torch.fx.passes.split_module import split_module

from tests.engines.vllm.on_cpu import HAS_GPU, stand_in_for_cuda

LIMITS = {"max_num_seqs": 3, "max_num_batched_tokens": 16, "block_size": 16}


def main(folder):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    stand_in_for_cuda()
    from vllm import LLM, SamplingParams

    from autotune.attention import op as attention
    from autotune.engines.vllm.plugin import register
    from autotune.moe import op as moe

    register()
    launches, job = Counter(), json.loads((folder / "job.json").read_text())
    for module in (moe, attention):
        module.launch = lambda problem, *rest, real=module.launch, **named: (
            real(problem, *rest, **named),
            launches.update([problem.op]),
        )
    options = {}
    if not HAS_GPU:
        options = {
            "enforce_eager": True,
            "distributed_executor_backend": "uni",
            "compilation_config": {"custom_ops": ["none"]},
        }
    elif "tuple_return" not in inspect.signature(split_module).parameters:  # vLLM's compiler needs a newer torch
        options = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
    llm = LLM(
        str(folder / "before" if (folder / "before").exists() else folder),
        skip_tokenizer_init=True,
        max_model_len=64,
        kv_cache_memory_bytes=1 << 22,
        gpu_memory_utilization=0.02,
        **{**LIMITS, **options, **job["options"]},
    )
    sampling = SamplingParams(temperature=0, max_tokens=4, logprobs=5, ignore_eos=True, detokenize=False)
    if (folder / "before").exists():
        llm.generate([{"prompt_token_ids": job["prompts"][0]}], sampling, use_tqdm=False)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
        llm.reset_prefix_cache()
    answers = []
    for result in llm.generate([{"prompt_token_ids": ids} for ids in job["prompts"]], sampling, use_tqdm=False):
        (output,) = result.outputs
        steps = [[(token, each.logprob) for token, each in step.items()] for step in output.logprobs]
        answers.append({"tokens": list(output.token_ids), "logprobs": steps})
    (folder / "served.json").write_text(json.dumps({"answers": answers, "launches": launches}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
