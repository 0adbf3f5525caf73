"""Whole vLLM engines of two ranks, which talk over gloo, on the CPU or on one GPU. `test_server.py` has a pipeline."""

import json
import socket
import subprocess
import sys

import pytest
import torch

from tests.engines.small_models import checkpoint, largest_error
from tests.engines.vllm import one_gpu
from tests.support import DEVICE, ROOT, package_folder, user_environment

pytestmark = [pytest.mark.slow, pytest.mark.extra, pytest.mark.release]
SPLITS = {
    "TP": {"tensor_parallel_size": 2},
    "TP with EP": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    "DP with EP": {"data_parallel_size": 2, "enable_expert_parallel": True},
}
OURS = "moe,decode,varlen"


def serve(folder, switches):
    """Returns what each rank served, with its own value of AUTOTUNE_VLLM."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    command, ranks = [sys.executable, ROOT / "tests/engines/vllm/serve_checkpoint.py", folder], []
    try:
        for rank, switch in enumerate(switches):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank), "AUTOTUNE_VLLM": switch, one_gpu.VARIABLE: "1"}
            own["TRITON_INTERPRET"] = str(int(DEVICE.is_interpreter))
            with (folder / f"{rank}.log").open("w") as log:
                ranks.append(subprocess.Popen(command, env=user_environment(**meeting, **own), stdout=log, stderr=log))
        for rank, process in enumerate(ranks):
            assert process.wait(300) == 0, (folder / f"{rank}.log").read_text()[-3000:]
    finally:
        for process in ranks:
            process.kill()
    return [json.loads((folder / f"served{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("split", SPLITS)
def test_two_ranks_answer_as_one_model_and_send_no_more_with_us(split, tmp_path):
    package_folder("vllm")
    model = checkpoint("qwen3_moe", tmp_path).float()
    prompts = [torch.randint(128, (length,)).tolist() for length in (3, 19)]
    options = {**SPLITS[split], "distributed_executor_backend": "external_launcher", "seed": 0}
    options |= {"enforce_eager": True, "disable_custom_all_reduce": True, "moe_backend": "triton"}
    job = {"prompts": prompts, "options": options, "is_compiled": False, "faults": []}
    (tmp_path / "job.json").write_text(json.dumps(job))
    both, first_only, second_only = serve(tmp_path, [OURS, OURS]), *serve(tmp_path, [OURS, "0"])
    for served in (*both, first_only, second_only):
        for prompt, answer in zip(prompts, served["answers"], strict=True):
            assert largest_error(model, prompt, answer) <= 0.01
    assert [set(each["launches"]) for each in (*both, second_only)] == [set(OURS.split(","))] * 2 + [set()]
    assert both[0]["sent"] and both[0]["sent"] == first_only["sent"] and both[1]["sent"] == second_only["sent"]
