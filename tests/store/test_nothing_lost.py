"""What was tuned stays in force, and what cannot be used gives way."""

import json
import shlex
from dataclasses import replace

import pytest

import autotune
from autotune.moe import op
from autotune.moe.config import DirectConfig, TiledConfig
from autotune.registry import ENGINES, OPERATIONS
from autotune.search.plan import make_plan
from autotune.store import folders
from autotune.store.config_file import ConfigFile
from tests.moe.test_op import arguments
from tests.support import DEVICE, shared, store, store_choice

PROBLEM = autotune.MoEProblem(8, 64, 32, 2)


def timed_kinds(buckets, **flags):
    moe = OPERATIONS["moe"]
    return make_plan(moe.target(PROBLEM, moe.flags(**flags)), DEVICE, buckets, None, None).target.timed_kinds


@pytest.mark.parametrize("workload", ["skewed", "uniform+skewed"])
def test_a_stored_workload_is_kept_unless_another_is_asked_for(workload, home):
    store(home, PROBLEM, {1: TiledConfig()}, workload=workload)
    assert "+".join(timed_kinds([1])) == "+".join(timed_kinds([64])) == workload
    assert timed_kinds([1], routing="uniform") == ("uniform",)


def test_what_was_tuned_on_recorded_routing_is_not_replaced_unasked(home):
    store(home, PROBLEM, {1: TiledConfig()}, workload="recorded")
    with pytest.raises(autotune.InputError, match="--routing"):
        timed_kinds([1, 8])
    assert timed_kinds([8]) == ("skewed",)


def test_a_default_that_does_not_compile_gives_way_to_the_portable_kernel(monkeypatch, caplog):
    expected = autotune.fused_moe(**arguments(1, PROBLEM), config=PROBLEM.portable_config(1, DEVICE))
    assert isinstance(autotune.lookup(PROBLEM, 1), DirectConfig)

    def launch(problem, given, config, *others, launch=op.launch, **named):
        if isinstance(config, DirectConfig):
            raise AttributeError("module 'gluon' has no attribute 'gone'")
        launch(problem, given, config, *others, **named)

    monkeypatch.setattr(op, "launch", launch)
    for _ in range(2):
        assert autotune.fused_moe(**arguments(1, PROBLEM)).equal(expected)
    assert caplog.text.count("Using the portable one") == 1


def test_a_portable_kernels_fault_is_raised(monkeypatch):
    monkeypatch.setattr(op, "launch", lambda *given, **named: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        autotune.fused_moe(**arguments(1, PROBLEM))


@pytest.mark.parametrize("name", ["run-10:30", "plain"])
def test_the_advice_serves_any_folder(name, tmp_path, monkeypatch):
    config = replace(TiledConfig(), block_m=32, up_stages=2)
    store(tmp_path / name, PROBLEM, {1: config})
    for word in shlex.split(ConfigFile(PROBLEM, DEVICE, tmp_path / name).advice([1], "f").partition("export")[2]):
        monkeypatch.setenv(*word.split("=", 1))
    assert autotune.lookup(PROBLEM, 1) == config


def test_verify_reads_the_entries_of_every_triton(home, run):
    store(home, PROBLEM, {1: TiledConfig()}, triton="3.1.0")
    path = store(home, PROBLEM, {1: TiledConfig()}, triton="3.2.0")
    assert run(f"verify --static '{path}'")[0] == 0
    document = json.loads(path.read_text())
    document["buckets"]["1"]["others"][0]["config"]["structure"] = "nonsense"
    path.write_text(json.dumps(document))
    code, _, said = run(f"verify --static '{path}'")
    assert code == 2 and "nonsense" in said


@pytest.mark.parametrize("time", [5e-324, 1e308])
def test_a_choice_with_an_impossible_time_is_damaged(time, home, run, monkeypatch):
    monkeypatch.setattr(type(ENGINES["vllm"]), "version", lambda self: "9.0")
    store_choice(home, PROBLEM, "TRITON", {1: time})
    code, printed, _ = run("list")
    assert code == 0 and "damaged" in printed


def test_a_space_that_is_nested_deeply_is_refused_before_it_is_parsed(tmp_path, run):
    (tmp_path / "deep.toml").write_text("a." * 30_000 + "a = 1")
    code, _, said = run(f"moe --dry-run --space {tmp_path}/deep.toml")
    assert code == 2 and "nested over 100 deep" in said


@pytest.mark.parametrize(("given", "name"), [("H100", "NVIDIA H100 80GB HBM3"), ("NVIDIA H100 NVL", "NVIDIA H100 NVL")])
def test_a_plan_is_named_for_a_gpu_that_exists(given, name, run):
    (planned,) = json.loads(run(f"moe --dry-run --json --device-name '{given}'")[1])["problems"]
    assert planned["file"].endswith(f"device={folders.device_slug(name)}.json")


def test_the_help_of_model_gives_no_size_of_another_model(run):
    assert "default: 512" in run("moe --help")[1] and "default: 512" not in run("model --help")[1]


def test_a_kernel_that_a_log_shows_running_gets_no_warning_that_it_would_not(run):
    code, _, said = run(f"gemm --from-log {shared('cases-0.2/unnamed-amd.log')} --dry-run --json")
    assert code == 0 and "would not run" not in said
