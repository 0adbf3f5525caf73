"""The engines' real kernels, through our adapters and correctness check."""

import json

import pytest

import autotune
from autotune.engines.tuned.moe.kernel import problem_class
from autotune.measure import correctness
from autotune.registry import ENGINES
from autotune.target import Case
from tests.engines.test_loaders import MODES
from tests.support import DEVICE, cli, package_folder, site

pytestmark = pytest.mark.gpu
LAYERS = {
    **MODES,
    "int8-groups": {"dtype": "int8_w8a16", "group_size": 64},
    "shared": {"dtype": "fp8", "shared_experts": 1},
    "expert-parallel": {"global_experts": 32},
    "ungated": {"ungated": True},
    "gelu": {"activation": "gelu_tanh"},
    "gpt-oss": {"activation": "swigluoai", "bias": True},
    "clamped": {"dtype": "fp8", "swiglu_limit": 10},
    "clamped-after": {"activation": "swiglustep"},
    "situ": {"activation": "situ"},
}


@pytest.mark.extra
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("engine", ENGINES)
def test_the_default_passes_the_check_and_a_spoiled_expert_does_not(engine, layer):
    package_folder(engine)
    target, here = autotune.EngineTarget(problem_class(ENGINES[engine])(16, 1024, 256, 4, **LAYERS[layer])), site()
    for tokens in (1, 300):
        inputs, config = target.inputs(Case(tokens, "uniform"), here), target.problem.default_config(tokens, DEVICE)
        expected = target.reference(inputs, config)
        with correctness.Poison():
            assert correctness.check(target.launch(inputs, config, DEVICE), expected) <= expected.tolerance
    inputs.packed.w2[3].copy_(inputs.packed.w2[4])
    with pytest.raises(correctness.WrongResultError):
        correctness.check(target.launch(inputs, config, DEVICE), expected)


@pytest.mark.extra
@pytest.mark.parametrize("engine", ENGINES)
def test_a_run_ends_with_the_export_and_its_file_verifies(engine, home):
    package_folder(engine)
    sizes = "--hidden", "1024", "--topk", "4", "--engine", engine, "--batch-sizes", "4,256"
    ran = cli("moe", "--experts", "16", "--intermediate", "256", "--dtype", "fp8", "--trials", "4", *sizes)
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.endswith(f"export {ENGINES[engine].variable}={home / engine}\n")
    checked = cli("verify", ran.stdout.split("Config: ")[1].splitlines()[0], "--json", *sizes)
    assert [row["correct"] for row in json.loads(checked.stdout)["buckets"]] == [True, True]
