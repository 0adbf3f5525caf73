"""Names, files and folders against the real packages' own loaders. No kernel runs."""

import json
import os
from importlib import import_module

import pytest

from autotune import device as devices
from autotune.engines.tuned import files
from autotune.engines.tuned.config_file import EngineConfigFile
from autotune.engines.tuned.moe.kernel import problem_class
from autotune.engines.tuned.moe.names import parse_name
from autotune.errors import InputError
from autotune.registry import ENGINES, TUNED_KERNELS
from autotune.store import folders, schema
from autotune.store.schema import Entry
from tests.support import H100, package_folder, store

MODES = {
    "bf16": {},
    "fp16": {"dtype": "fp16"},
    "block": {"dtype": "fp8"},
    "channel": {"dtype": "fp8", "scales": "channel"},
    "tensor": {"dtype": "fp8", "scales": "tensor"},
    "int8": {"dtype": "int8_w8a16"},
    "int4": {"dtype": "int4_w4a16"},
}
CAUSES = {
    "backend=": "not the Triton one",
    "dtype=bf16": "never asks for dtype=bf16",
    "dtype=float8": "never asks for dtype=float8",
    "dtype=int8_w8a8": "vLLM never asks for dtype=int8_w8a8",
    "dtype=nvfp4_emulation": "reads this file for its emulation of NVFP4",
    "H20,block_shape": "never asks for a block_shape with this dtype",
    "device_name=,": "names no device",
    "=Radeon_8060S_Graphics": "calls this GPU AMD_Radeon_8060S",
    "Intel(R)_Arc": "GROUP_SIZE_M is missing",
}


@pytest.fixture(params=ENGINES)
def kind(request, monkeypatch):
    """The engine's problem, with the engine believing that it is on an H100."""
    package_folder(request.param)
    kind = problem_class(ENGINES[request.param])
    monkeypatch.delenv(kind.host.variable, raising=False)
    pretend(kind, H100.name, monkeypatch)
    yield kind
    kind().adapter().forget_files()


def pretend(kind, name, monkeypatch):
    adapter = kind().adapter()
    if kind.engine == "sglang":
        monkeypatch.setattr(adapter.loader, "get_device_name", lambda: name)
    else:
        platform = import_module("vllm.platforms").current_platform
        monkeypatch.setattr(type(platform), "get_device_name", classmethod(lambda cls, device_id=0: name))
        getattr(import_module("vllm.utils.platform_utils").get_device_name_as_file_name, "cache_clear", int)()


def winner(problem):
    stages = ("",) if problem.engine == "vllm" else ("up_", "down_")
    each = {"block_n": 32, "block_k": 64, "group": 7, "warps": 8}
    values = {stage + name: value for stage in stages for name, value in each.items()}
    return problem.structures[0](block_m=32, **values, **{f"{stages[-1]}stages": 5})


def served(problem, sizes):
    problem.adapter().forget_files()
    found = problem.adapter().served_configs(problem, sizes)
    return {size: found[size] for size in sizes}


def export(problem, device, monkeypatch, buckets=(8,)):
    file = EngineConfigFile(problem, device, None)
    file.folder.mkdir(parents=True, exist_ok=True)
    file.write({bucket: Entry(winner(problem).to_dict()) for bucket in buckets})
    variable, folder = file.advice(buckets, "").split("export ")[1].split("=", 1)
    monkeypatch.setenv(variable, folder)
    return file


@pytest.mark.extra
@pytest.mark.parametrize("mode", MODES)
def test_the_loader_gets_our_bucket_and_all_others_stay_as_served(kind, mode, monkeypatch):
    problem = kind(24, 1024, 384, 4, **MODES[mode])
    sizes = problem.buckets_up_to(16_384)
    before = served(problem, sizes)
    export(problem, H100, monkeypatch)
    assert before[8] != winner(problem)
    assert served(problem, sizes) == {**before, 8: winner(problem)}


@pytest.mark.extra
@pytest.mark.parametrize("name", ["NVIDIA H200 NVL", "NVIDIA GH200 480GB", "NVIDIA A100-SXM4-80GB"])
def test_each_engine_spells_the_device_its_own_way(kind, name, monkeypatch):
    pretend(kind, name, monkeypatch)
    problem = kind(24, 1024, 384, 4)
    export(problem, devices.named(name), monkeypatch)
    assert served(problem, [8]) == {8: winner(problem)}


@pytest.mark.extra
def test_after_the_export_a_shape_with_a_shipped_file_is_served_what_it_was(kind, monkeypatch):
    other = kind(8, 4096, 7168, 2)
    before = served(other, other.buckets)
    assert any(config != other.default_config(size, H100) for size, config in before.items())
    export(kind(24, 1024, 384, 4), H100, monkeypatch)
    assert served(other, other.buckets) == before


@pytest.mark.extra
@pytest.mark.parametrize("intermediate", [128, 512])
def test_vllm_serves_our_shipped_files_as_they_were_measured(intermediate, monkeypatch):
    package_folder("vllm")
    problem, folder = (
        problem_class(ENGINES["vllm"])(512, 2048, intermediate, 10, "fp8"),
        folders.shipped("configs") / "vllm",
    )
    pretend(type(problem), H100.name, monkeypatch)
    monkeypatch.setenv(problem.host.variable, str(folder))
    entries = schema.read(folder / folders.file_name(problem, H100.name)).entries
    measured = {bucket: problem.parse_config(entries[bucket].config) for bucket in problem.buckets}
    assert served(problem, problem.buckets) == measured


@pytest.mark.extra
def test_the_files_of_a_folder_that_was_exported_before_are_still_served(kind, monkeypatch, tmp_path):
    first, second = kind(24, 1024, 384, 4), kind(12, 1024, 384, 4)
    export(first, H100, monkeypatch)
    monkeypatch.setenv("AUTOTUNE_HOME", str(tmp_path / "another home"))
    file = EngineConfigFile(second, H100, None)
    file.folder.mkdir(parents=True)
    file.write({1: Entry(winner(second).to_dict())})
    os.environ[kind.host.variable] = str(file.folder)
    assert (served(first, [8]), served(second, [1])) == ({8: winner(first)}, {1: winner(second)})


@pytest.mark.extra
def test_a_second_run_keeps_the_first_ones_buckets_and_files_hold_only_the_engines_keys(kind, monkeypatch):
    problem = kind(24, 1024, 384, 4, "fp8")
    export(problem, H100, monkeypatch, [8])
    monkeypatch.delenv(kind.host.variable)
    file = export(problem, H100, monkeypatch, [100])
    assert served(problem, [8, 100]) == dict.fromkeys([8, 100], winner(problem))
    for path, entry in zip(problem.file_paths(H100.name), winner(problem).to_entries(), strict=True):
        table = json.loads((file.folder / path).read_text())
        assert table["100"] == entry and all(map(str.isdigit, table)) and "16384" in table
    assert len(list(file.path.parent.glob("moe,*.json"))) == 1


@pytest.mark.extra
def test_a_file_that_the_engine_cannot_load_is_named(kind, monkeypatch):
    problem = kind(24, 1024, 384, 4)
    file = export(problem, H100, monkeypatch)
    file.path.write_text("{")
    with pytest.raises(InputError, match=f"cannot load {file.path.name}"):
        file.incumbents([1])


@pytest.mark.extra
@pytest.mark.parametrize("engine", ENGINES)
def test_every_file_in_the_engines_wheel_is_read_or_refused_for_a_true_cause(engine):
    folder = {"vllm": "model_executor/layers/fused_moe", "sglang": "srt/layers/moe/moe_runner/triton_utils"}[engine]
    paths = sorted((package_folder(engine) / folder / "configs").rglob("E=*.json"))
    refused = {}
    for path in paths:
        try:
            TUNED_KERNELS["moe"].require_asked(parse_name(path.name), ENGINES[engine])
            assert files.read_configs(path, problem_class(ENGINES[engine]))
        except InputError as error:
            refused[path] = str(error)
    assert len(paths) - len(refused) > 300
    for path, cause in refused.items():
        assert any(sign in path.name and words in cause for sign, words in CAUSES.items()), cause
        if "is missing" in cause:
            assert any("GROUP_SIZE_M" not in entry for entry in json.loads(path.read_text()).values())


@pytest.mark.parametrize(("version", "words"), [(None, "there is none"), ("0.9.2", "0.9.2 is not supported")])
def test_a_missing_or_old_engine_gets_a_clear_message(version, words, monkeypatch):
    from importlib import metadata

    def installed(name):
        if version is None:
            raise metadata.PackageNotFoundError(name)
        return version

    monkeypatch.setattr(metadata, "version", installed)
    with pytest.raises(InputError, match=words):
        problem_class(ENGINES["vllm"])().adapter()


@pytest.mark.extra
def test_a_file_that_another_model_shares_by_name_is_not_tuned_over(kind, monkeypatch):
    first = export(kind(), H100, monkeypatch)
    first.require_own()
    second = EngineConfigFile(kind(hidden=4096), H100, None)
    assert second.path == first.path
    with pytest.raises(InputError, match="--out"):
        second.require_own()
    first.record.unlink()
    second.require_own()


@pytest.mark.extra
@pytest.mark.parametrize(
    "command", ["moe --dtype fp8 --experts 48", "moe --dtype int4_w4a16", "mamba", "gemm --n 256 --k 512"]
)
def test_a_file_of_an_older_engine_is_marked_with_the_command_that_renews_it(command, run, monkeypatch):
    package_folder("vllm")
    planned = []
    monkeypatch.setattr("autotune.cli.tuning.run_jobs", lambda jobs, *others: planned.extend(jobs))
    run(f"{command} --engine vllm --dry-run --device-name '{H100.name}'")
    file = planned[0].shelf(H100, None)
    config = file.problem.default_config(1, H100)
    store(file.folder, file.problem, {1: config}, H100, engine="vllm 0.1.0")
    file.path.write_text(json.dumps({"1": config.to_entries()[0]}))
    (item,) = json.loads(run(f"list --json --device-name '{H100.name}'")[1])["engine_files"]
    assert "stale: tuned with vllm 0.1.0" in item["notes"][-1]
    renewal = item["notes"][-1].partition("To renew it: autotune ")[2]
    assert run(f"{renewal} --dry-run --device-name '{H100.name}'")[0] in (0, None), renewal
    assert planned[1].problem == file.problem


@pytest.mark.extra
@pytest.mark.parametrize("has_own_folder", [False, True])
def test_renew_tunes_a_file_of_an_older_engine_where_it_lies(kind, has_own_folder, run, home, monkeypatch):
    problem, folder = kind(experts=48), home / "named" if has_own_folder else None
    file = EngineConfigFile(problem, H100, folder)

    def tuned_with(version):
        configs = {bucket: problem.default_config(bucket, H100) for bucket in (1, 64)}
        store(file.path.parent, problem, configs, H100, engine=f"{problem.host.name} {version}")
        file.path.write_text(json.dumps({str(bucket): config.to_entries()[0] for bucket, config in configs.items()}))

    asked = []
    monkeypatch.setattr("autotune.cli.tuning.run_jobs", lambda jobs, *others, places: asked.append((jobs, places)))
    monkeypatch.setattr("autotune.device.select", lambda name: H100)
    monkeypatch.setattr("autotune.device.select_kinds", lambda name: [[H100]])
    tuned_with("0.1.0")
    assert f"it was tuned with {problem.host.name} 0.1.0" in run(f"renew {folder or ''}")[2]
    ((jobs, places),) = asked
    assert [(target.problem, buckets, places[target]) for target, buckets in jobs.items()] == [
        (problem, [1, 64], file.folder)
    ]
    tuned_with(problem.host.version())
    assert "Nothing in" in run(f"renew {folder or ''}")[1]
