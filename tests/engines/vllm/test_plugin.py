"""The plugin's entry point. The files named `*_checks.py` have what needs vLLM's own classes."""

import json
import subprocess
import sys

import pytest

from tests.support import ROOT, package_folder, passes_apart, python, user_environment

REGISTER = "import sys; from autotune.engines.{}.plugin import register; register(); print('torch' in sys.modules)"


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_switched_off_it_says_nothing_and_imports_nothing_heavy(engine):
    ran = python("-c", REGISTER.format(engine))
    assert (ran.stdout, ran.stderr) == ("False\n", "")


@pytest.mark.extra
@pytest.mark.slow
@pytest.mark.parametrize("checks", ["layer", "step", "safety", "plan", "line"])
def test_in_vllms_own_layers(checks):
    package_folder("vllm")
    passes_apart(f"engines/vllm/{checks}_checks.py")


@pytest.mark.extra
@pytest.mark.slow
def test_two_ranks_with_unlike_folders_decide_alike(tmp_path):
    package_folder("vllm")
    command = [sys.executable, ROOT / "tests/engines/vllm/two_ranks.py", tmp_path]
    options = {"env": user_environment(TRITON_INTERPRET="1"), "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([*command, str(rank)], **options) for rank in range(2)]
    first, second = (json.loads(rank.communicate(timeout=300)[0].splitlines()[-1]) for rank in ranks)
    assert first == second == {"both win": True, "one has no comparison": False, "one has no plugin": False}
