"""Serves a small checkpoint in a whole vLLM engine, and compares the answers with transformers'."""

import json
import re

import torch

from tests.engines.small_models import largest_error
from tests.support import DEVICE, ROOT, package_folder, python


def assert_served_like(model, tmp_path, kernels, tolerance, switch="all", is_compiled=False, faults=(), **options):
    """Returns the engine's log. A fault is then planted in each operation of `faults`, and must show in the answers.

    On a GPU the engine is always compiled, unless the options say otherwise, and its graphs take no fault.
    The option `kept` names the layers that the log must leave to vLLM.
    """
    package_folder("vllm")
    # A step takes 16 tokens, so prompts are cut and mixed with decode steps. The last shares a page with the second.
    prompts = [torch.randint(128, (length,)).tolist() for length in options.pop("lengths", (3, 37, 11))]
    prompts.append([*prompts[1][:18], 5])
    kept = options.pop("kept", [])
    job = {
        "prompts": prompts,
        "options": options,
        "is_compiled": is_compiled,
        "faults": [] if not DEVICE.is_interpreter else list(faults),
    }
    (tmp_path / "job.json").write_text(json.dumps(job))

    script, interpret = ROOT / "tests/engines/vllm/serve_checkpoint.py", str(int(DEVICE.is_interpreter))
    ran = python(script, tmp_path, TRITON_INTERPRET=interpret, AUTOTUNE_VLLM=switch)
    assert ran.returncode == 0, ran.stderr[-3000:]
    served = json.loads((tmp_path / "served.json").read_text())
    model.float()
    for prompt, answer in zip(prompts, served["answers"], strict=True):
        assert (error := largest_error(model, prompt, answer)) <= tolerance, error
    for op, (answer,) in served["faulty"].items():
        assert largest_error(model, prompts[0], answer) > tolerance, op
    assert set(served["launches"]) == kernels, served["launches"]
    fallen_back = re.findall(".*runs on the kernels of.*", ran.stdout + ran.stderr)
    assert [re.sub(".*autotune: | runs on the kernels of.*", "", line) for line in fallen_back] == kept, fallen_back
    return ran.stdout + ran.stderr
