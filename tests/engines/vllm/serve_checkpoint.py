"""Runs a whole vLLM engine with the plugin: python serve_checkpoint.py FOLDER. Writes FOLDER/served.json.

Without a GPU it is vLLM's CPU worker, with every Triton kernel, vLLM's too, on the interpreter.
"""

import inspect
import json
import os
import sys
from collections import Counter
from pathlib import Path

import torch
from torch.fx.passes.split_module import split_module

os.environ.update(AUTOTUNE_VLLM="1", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_USE_FLASHINFER_SAMPLER="0")
HAS_GPU = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
if not HAS_GPU:  # with no visible device, vLLM takes Triton to be usable
    os.environ.update(VLLM_TARGET_DEVICE="cpu", CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")


def write_latents(latents, ropes, cache, slots, *quantisation):
    rows, live = torch.cat([latents, ropes], -1)[: len(slots)], slots >= 0
    cache[slots[live] // cache.shape[1], slots[live] % cache.shape[1]] = rows[live]


def stand_in_for_cuda():
    from vllm.platforms import current_platform

    from autotune.engines.vllm.plugin import hooks

    platform = type(current_platform)
    platform.get_attn_backend_cls = staticmethod(lambda selected, config, heads: selected.get_path())
    platform.is_cuda = staticmethod(lambda: True)
    assert hooks.install() is None
    del platform.is_cuda
    platform.supports_fp8 = hooks.moe.Experts._supports_current_device = staticmethod(lambda: True)
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C_cache_ops.concat_and_cache_mla = write_latents


def main(folder):
    from vllm import LLM, SamplingParams

    from autotune.attention import op as attention
    from autotune.moe import op as moe

    launches, job = Counter(), json.loads((folder / "job.json").read_text())
    for module in (moe, attention):
        module.launch = lambda problem, *rest, real=module.launch: (real(problem, *rest), launches.update([problem.op]))
    options = {}
    if not HAS_GPU:
        stand_in_for_cuda()
        options = {
            "enforce_eager": True,
            "distributed_executor_backend": "uni",
            "compilation_config": {"custom_ops": ["none"]},
        }
    elif "tuple_return" not in inspect.signature(split_module).parameters:  # vLLM's compiler needs a newer torch
        options = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
    llm = LLM(
        str(folder),
        skip_tokenizer_init=True,
        max_model_len=64,
        max_num_seqs=3,
        max_num_batched_tokens=16,
        block_size=16,
        kv_cache_memory_bytes=1 << 22,
        gpu_memory_utilization=0.02,
        **options,
    )
    sampling = SamplingParams(temperature=0, max_tokens=4, logprobs=5, ignore_eos=True, detokenize=False)
    answers = []
    for result in llm.generate([{"prompt_token_ids": ids} for ids in job], sampling, use_tqdm=False):
        (output,) = result.outputs
        steps = [[(token, each.logprob) for token, each in step.items()] for step in output.logprobs]
        answers.append({"tokens": list(output.token_ids), "logprobs": steps})
    (folder / "served.json").write_text(json.dumps({"answers": answers, "launches": launches}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
