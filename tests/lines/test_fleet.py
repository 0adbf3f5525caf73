"""From a line to a fleet: `compare`, `check`, `export`, `renew`, `restore` and the report, on an engine of fakes."""

import json
import shlex
import shutil
from dataclasses import replace

import pytest

from autotune import MoEProblem, NormProblem
from autotune import device as devices
from autotune.audit import bundle
from autotune.engines import status
from autotune.engines.choosing import Choice
from autotune.engines.plugin import start_plugin
from autotune.engines.sglang.engine import SGLANG
from autotune.engines.vllm.engine import VLLM
from autotune.engines.vllm.graphs import running
from autotune.errors import AutotuneError
from autotune.models.files import read_model
from autotune.models.split import Split
from autotune.moe.config import TiledConfig
from autotune.planning.plan import plan_model
from autotune.planning.server import Server
from autotune.registry import ENGINES, HOSTS, TUNED_KERNELS
from autotune.store import choices, runs
from autotune.store.comparisons import Software
from tests.comparing.fake_engine import Fake
from tests.support import DEVICE, store, store_choice

PROBLEM = MoEProblem(4, 128, 64, 2)
SIZES = "--batch-sizes 1,2,4"


@pytest.fixture(autouse=True)
def engine(monkeypatch):
    fake = Fake()
    for registry in (ENGINES, HOSTS):
        monkeypatch.setitem(registry, "vllm", fake)
    monkeypatch.setattr("autotune.cli.server_flags.TUNED_KERNELS", {})
    monkeypatch.setattr("autotune.audit.gaps.installed_version", lambda name: "1.0")
    monkeypatch.setattr(status, "layers", {})
    monkeypatch.setattr(status, "faults", [])
    monkeypatch.setenv("FAKE_BACK_ENDS", "FLASHINFER_X SLOW")
    return fake


@pytest.fixture
def line(tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 64, "num_experts": 4, "num_experts_per_tok": 2}
    (folder := tmp_path / "my model").mkdir()
    (folder / "config.json").write_text(json.dumps({**sizes, "num_attention_heads": 2, "num_hidden_layers": 2}))
    return f"HF_TOKEN=SECRET vllm serve {shlex.quote(str(folder))} --api-key 'SECRET; $(id)'"


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.interpreter
def test_a_named_back_end_is_the_baseline_and_the_users_line_comes_back(run, line, home):
    line += " --moe_backend slow"
    code, printed, said = run(f"compare {SIZES} --json -- {line}")
    assert code == 0, said
    answer = json.loads(printed)
    (found,) = answer["comparisons"]
    assert (found["default"], found["ours_at"]) == ("SLOW", [1, 2, 4]) and "FLASHINFER_X" in found["not_run"]
    assert set(found["rows"]["1"]["times"]["SLOW"]) == {"uniform", "skewed"}
    assert answer["start"] == f"AUTOTUNE_VLLM=1 {line}"
    assert not any(b"SECRET" in data for data in files(home).values())
    assert run(f"check {SIZES} -- {line}")[0] == 0
    code, printed, _ = run(f"check {SIZES} -- {line.removesuffix(' --moe_backend slow')}")
    assert code == 1 and "FLASHINFER_X was not timed" in printed


def test_check_says_what_serves_each_size_and_fails_on_a_gap(run, line, home):
    def check():
        code, printed, _ = run(f"check {SIZES} --json -- {line}")
        return code, json.loads(printed)["layers"][0]

    code, layer = check()
    assert (code, layer["state"]) == (1, "uncompared") and not files(home)
    store_choice(home, PROBLEM, "SLOW", {1: 5, 2: 20, 4: 20})
    code, layer = check()
    assert (code, layer["state"], layer["ours_at"], layer["default"]) == (0, "shared", [[1, 1]], "SLOW")
    assert layer["gain"] == pytest.approx(2 ** (1 / 3))
    assert "1.26x" in run(f"check {SIZES} -- {line}")[1]
    store(home, PROBLEM, {1: TiledConfig(block_m=32, up_stages=2)})
    code, layer = check()
    assert code == 1 and "not compared with the configs that are served now" in layer["account"]


@pytest.mark.parametrize(
    ("then", "now", "differences"),
    [
        (("0.36.0", None), ("0.36.0+cu129", {"flashinfer": "1"}), ""),
        (("0.36.0.post1", {"flashinfer": "1"}), ("0.36.0", {"flashinfer": "1.post2"}), ""),
        (("0.36.0", {}), ("0.36.0+g1234567", {}), "vllm 0.36.0, not 0.36.0+g1234567"),
        (("0.36.0", {}), ("0.36.0", {"flashinfer": "2"}), "flashinfer absent, not 2"),
    ],
)
def test_a_choice_holds_for_one_release_of_the_engine_and_its_libraries(then, now, differences):
    before, after = (Software("vllm", version, "3.8", 1, libraries) for version, libraries in (then, now))
    assert before.differences(after) == differences


@pytest.mark.parametrize("default", ["TRITON", "FLASHINFER_CUTLASS"])
def test_a_choice_of_the_last_release_holds_unless_it_timed_flashinfer_untuned(default, engine, home):
    store_choice(home, PROBLEM, default, {1: 5}, libraries=None)
    assert Choice(engine, PROBLEM, DEVICE, default, is_forced=False).is_ours(1) == (default == "TRITON")


@pytest.mark.parametrize("is_strict", [False, True])
def test_a_strict_server_stops_at_a_gap_and_only_there(is_strict, engine, home, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_STRICT", str(int(is_strict)))
    store_choice(home, PROBLEM, "SLOW", {1: 20})
    Choice(engine, PROBLEM, DEVICE, "SLOW", is_forced=False).announce(1)
    status.require_no_gaps()
    assert status.counts() == [("moe", "engine", 1)]
    for default in ("OTHER", "SLOW"):
        Choice(engine, PROBLEM, DEVICE, default, is_forced=False).announce(1)
    assert status.counts() == [("moe", "uncompared", 1)]
    if is_strict:
        with pytest.raises(AutotuneError, match="OTHER was not timed"):
            status.require_no_gaps()
    else:
        status.require_no_gaps()


def test_a_compiled_layer_is_ours_only_once_its_ranges_cover_every_size(engine):
    problem = NormProblem(24)
    running.run_for(None, largest=16)
    for first, last, state in [(1, 8, "shared"), (1, 12, "shared"), (13, 16, "ours")]:
        running._say(problem, first, last)
        assert status.counts() == [("norm", state, 1)]


def test_a_strict_server_stops_if_the_plugin_cannot_start(engine, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_STRICT", "1")
    monkeypatch.setenv("AUTOTUNE_VLLM", "moee")
    with pytest.raises(SystemExit, match="must be 1, all"):
        start_plugin(engine)


def test_an_export_serves_alone_what_several_folders_did(run, line, home, tmp_path, monkeypatch):
    export = f"export {SIZES} --no-kernels --out {tmp_path / 'out'} -- {line}"
    assert run(export)[0] == 1 and not (tmp_path / "out").exists()
    monkeypatch.setenv("AUTOTUNE_CONFIG_DIR", str(tmp_path / "other"))
    store(tmp_path / "other", PROBLEM, {1: TiledConfig(block_m=32, up_stages=2)})
    store(home, PROBLEM, {1: TiledConfig(block_m=64, up_stages=2), 4: TiledConfig(block_m=64, up_stages=2)})
    store(home, MoEProblem(8, 128, 64, 2), {1: TiledConfig()})
    store_choice(home, PROBLEM, "SLOW", {1: 5, 2: 5, 4: 5})
    code, printed, said = run(export)
    assert code == 0 and printed.endswith(f"AUTOTUNE_VLLM=1 AUTOTUNE_CONFIG_DIR={tmp_path / 'out'} {line}\n"), said
    assert "not an empty folder" in run(export)[2]
    assert len(found := files(tmp_path / "out")) == 2 and not any(b"SECRET" in data for data in found.values())
    shutil.rmtree(home)
    monkeypatch.setenv("AUTOTUNE_CONFIG_DIR", str((tmp_path / "out").rename(tmp_path / "moved")))
    assert json.loads(run(f"check {SIZES} --json -- {line}")[1])["layers"][0]["state"] == "ours"


@pytest.mark.slow
@pytest.mark.interpreter
def test_renewing_and_undoing_it(run, line, home, engine, monkeypatch):
    monkeypatch.setenv("FAKE_BACK_ENDS", "SLOW")
    store(home, PROBLEM, dict.fromkeys((1, 2, 4), TiledConfig()))
    path = store_choice(home, PROBLEM, "SLOW", {1: 5, 2: 5, 4: 5}, version="0.9")
    before = path.read_bytes()
    assert run(f"check {SIZES} -- {line}")[0] == 1
    assert "vllm 0.9, not 1.0" in run("renew --dry-run")[2] and path.read_bytes() == before
    assert run("renew")[0] == 0 and run(f"check {SIZES} -- {line}")[0] == 0
    assert "Nothing in" in run("renew")[1]
    assert choices.find(PROBLEM, DEVICE.name, replace(engine.software(PROBLEM), version="0.9"), "SLOW")
    assert run("restore")[0] == 0 and path.read_bytes() == before


def test_restore_undoes_all_that_a_run_wrote_one_run_at_a_time(run, home):
    def state():
        return {path: data for path, data in files(home).items() if path.suffix == ".json" and "undo" not in str(path)}

    states = [state()]
    for block_m in (32, 64):
        with runs.recording():
            for problem in (PROBLEM, PROBLEM, MoEProblem(block_m, 128, 64, 2)):
                store(home, problem, {len(states): TiledConfig(block_m=block_m, up_stages=2)})
            store_choice(home, PROBLEM, "SLOW", {1: block_m})
        states.append(state())
    for before in states[-2::-1]:
        assert run("restore")[0] == 0 and state() == before
    assert "No run is left" in run("restore")[2]
    assert set(states[-1].values()) <= set(files(home).values())


def test_restore_does_not_undo_a_run_under_a_later_write(run, home):
    with runs.recording():
        store(home, PROBLEM, {1: TiledConfig()})
    store(home, PROBLEM, {2: TiledConfig()})
    before = files(home)
    assert "replaced again" in run("restore")[2] and files(home) == before


def test_the_report_opens_with_the_comparisons(run, home, tmp_path):
    store_choice(home, PROBLEM, "<SLOW>", {1: 5})
    assert run(f"report --out {tmp_path / 'r.html'}")[0] == 0
    first = (tmp_path / "r.html").read_text().split("<section>")[1]
    assert "Against the engine" in first and "2.00" in first and "&lt;SLOW&gt; us" in first


@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_an_export_takes_only_this_models_files_for_the_engines_own_kernels(name, line, home, tmp_path, monkeypatch):
    engine = {"vllm": VLLM, "sglang": SGLANG}[name]
    server = Server(read_model(str(tmp_path / "my model")), Split(), devices.named("NVIDIA H200"))
    plan = plan_model(server, engine, {}, TUNED_KERNELS.values())
    monkeypatch.setenv(engine.variable, str(tmp_path / "named"))
    (shelf,) = (target.shelf(server.device, tmp_path / "named") for target in plan.theirs)
    shelf.path.parent.mkdir(parents=True)
    for path in (*shelf.paths, shelf.path.with_name("E=9,N=9,device_name=NVIDIA_B200.json")):
        path.write_text("{}")
    assert bundle.copy_engine_files(tmp_path / "out", engine, list(bundle.engine_files(engine, plan)))
    assert set(files(tmp_path / "out")) == {tmp_path / "out" / each.relative_to(shelf.folder) for each in shelf.paths}
