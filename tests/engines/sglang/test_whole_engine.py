"""A whole SGLang engine with every hook of ours, against transformers."""

import json
import re

import pytest
import torch

from tests.engines.small_models import checkpoint, largest_error
from tests.support import ROOT, package_folder, python


@pytest.mark.extra
@pytest.mark.gpu
@pytest.mark.slow
def test_log_probabilities_match_transformers(tmp_path):
    package_folder("sglang")
    pytest.importorskip("sgl_kernel")
    model = checkpoint("qwen3_moe", tmp_path, hidden_size=256, head_dim=64, initializer_range=0.05).bfloat16()
    model.save_pretrained(tmp_path)
    prompts = [torch.randint(128, (length,)).tolist() for length in (3, 37, 11)]
    (tmp_path / "prompts.json").write_text(json.dumps(prompts))
    ran = python(ROOT / "tests/engines/sglang/serve_checkpoint.py", tmp_path, AUTOTUNE_SGLANG="all")
    assert ran.returncode == 0 and "runs on the kernels of" not in ran.stderr, ran.stderr[-3000:]
    ours = set(re.findall(r"autotune: (\w+) .* runs on our kernel", ran.stderr))
    assert ours == {"moe", "decode", "linear", "norm", "route"}
    for prompt, answer in zip(prompts, json.loads((tmp_path / "served.json").read_text()), strict=True):
        assert (error := largest_error(model.float(), prompt, answer)) <= 0.08, error
