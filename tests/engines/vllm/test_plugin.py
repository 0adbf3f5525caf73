"""The plugin's entry point. `layer_checks.py` has what needs vLLM's own classes."""

import pytest

from tests.support import package_folder, passes_apart, python

REGISTER = "import sys; from autotune.engines.{}.plugin import register; register(); print('torch' in sys.modules)"


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_switched_off_it_says_nothing_and_imports_nothing_heavy(engine):
    ran = python("-c", REGISTER.format(engine))
    assert (ran.stdout, ran.stderr) == ("False\n", "")


@pytest.mark.extra
@pytest.mark.slow
def test_in_vllms_own_layers():
    package_folder("vllm")
    passes_apart("engines/vllm/layer_checks.py")
