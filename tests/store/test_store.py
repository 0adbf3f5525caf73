import json
import subprocess
import sys
import weakref
from dataclasses import replace

import pytest

import autotune
from autotune import InputError
from autotune import device as devices
from autotune.moe.config import TiledConfig
from autotune.moe.problem import MoEProblem
from autotune.registry import OPERATIONS
from autotune.store import choices, folders, schema
from autotune.store.listing import list_files
from autotune.store.loader import Loader, completed
from tests.support import H100, python, store, user_environment

PROBLEMS = {name: operation.problem for name, operation in OPERATIONS.items()}
PROBLEM = MoEProblem(dtype="fp8")
A, B, C = (TiledConfig(up_stages=stages) for stages in (5, 6, 7))


def served(*sizes):
    loader = Loader(PROBLEM, H100)
    return [offer.config if offer.path else None for offer in map(loader.serve, sizes)]


def test_the_name_holds_the_operation_the_whole_shape_the_dtype_and_the_device():
    assert folders.file_name(PROBLEM, H100.name) == (
        "moe,experts=512,hidden=2048,intermediate=512,topk=10,dtype=fp8,block_shape=128x128,device=NVIDIA_H100_80GB_HBM3.json"
    )
    assert "/" not in folders.file_name(PROBLEM, "AMD Instinct MI250X/MI250")


def test_lookup_takes_the_nearest_bucket_and_the_default_beyond_twice_the_largest(home):
    store(home, PROBLEM, {128: A, 256: B, 4096: C}, H100)
    assert served(113, 192, 193, 384, 8192, 8193) == [A, A, B, B, C, None]


@pytest.mark.parametrize("tuned", [[1, 8], [100], [16384], [4096]])
def test_tuning_some_buckets_changes_what_no_other_bucket_is_served(tuned, home, tmp_path, monkeypatch):
    store(home, PROBLEM, {2: A, 64: A, 4096: A}, H100)
    others = [bucket for bucket in PROBLEM.buckets if bucket not in tuned]
    before = served(*others)
    monkeypatch.setenv("AUTOTUNE_CONFIG_DIR", str(tmp_path / "first"))
    for folder, config in ((home, B), (tmp_path / "first", C)):
        store(folder, PROBLEM, dict.fromkeys(tuned, config), H100)
        assert served(*others) == before
        assert served(*tuned) == [config] * len(tuned)


def test_a_merge_keeps_what_it_does_not_know(home):
    path = store(home, PROBLEM, {1: A}, H100)
    document = json.loads(path.read_text())
    document["note"] = document["buckets"]["1"]["note"] = "mine"
    path.write_text(json.dumps(document))
    after = json.loads(store(home, PROBLEM, {2: B}, H100).read_text())
    assert (after["note"], after["buckets"]["1"]) == ("mine", document["buckets"]["1"])


def test_runs_that_finish_together_lose_no_bucket_and_readers_see_no_half_file(home):
    program = """
import pathlib, sys
from autotune.moe.problem import MoEProblem
from autotune.store import schema
sys.stdin.read()
for bucket in range(int(sys.argv[2]), 101, 4):
    schema.merge(pathlib.Path(sys.argv[1]), MoEProblem(dtype="fp8"), sys.argv[3], {bucket: schema.Entry({})})
"""
    path = store(home, PROBLEM, {1: A}, H100)
    commands = ([sys.executable, "-c", program, home, str(first), H100.name] for first in (1, 2, 3, 4))
    writers = [subprocess.Popen(command, env=user_environment(), stdin=subprocess.PIPE) for command in commands]
    for writer in writers:
        writer.stdin.close()
    while any(writer.poll() is None for writer in writers):
        schema.read(path)
    assert list(schema.read(path).entries) == list(range(1, 101))


def test_a_write_that_fails_leaves_the_old_file(home, monkeypatch):
    path = store(home, PROBLEM, {1: A}, H100)
    before = path.read_bytes()
    monkeypatch.setattr("os.fsync", lambda descriptor: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        store(home, PROBLEM, {1: B}, H100)
    assert path.read_bytes() == before and not list(home.glob(".*.tmp"))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: "", "is not JSON"),
        (lambda text: text[:200], "is not JSON"),
        (lambda text: "[1]", "no format number"),
        (lambda text: '{"1": {"BLOCK_SIZE_M": 16}}', "no format number"),
        (lambda text: "[" * 100_000, "nested over 100"),
        (lambda text: "[" * 150 + "]" * 150, "nested over 100"),
        (lambda text: text + " " * (17 << 20), "over 16 MB"),
        (lambda text: text.replace('"format": 1', '"format": 3'), "Upgrade kernel-autotune"),
        (lambda text: text.replace('"buckets"', '"bukets"'), "'buckets' is missing"),
        (lambda text: text.replace('"1":', '"one":'), "not a count"),
        (lambda text: text.replace('"time_us": 1.0', '"time_us": "fast"'), "damaged time"),
        (lambda text: text.replace('"block_m": 16', '"block_m": [16]'), "block_m cannot be"),
        (lambda text: text.replace('"block_m"', '"BLOCK_M"'), "not a choice"),
        (lambda text: text.replace(H100.name, devices.INTERPRETER.name), "measured on Triton interpreter"),
        (lambda text: text.replace('"hidden": 2048', '"hidden": 1024'), "another shape"),
    ],
)
def test_a_bad_file_gives_one_warning_that_names_it_and_the_next_source_is_used(
    spoil, words, home, tmp_path, monkeypatch, caplog
):
    store(home, PROBLEM, {1: B}, H100)
    path = store(tmp_path / "first", PROBLEM, {1: A, 2: A}, H100)
    path.write_text(spoil(path.read_text()))
    monkeypatch.setenv("AUTOTUNE_CONFIG_DIR", str(path.parent))
    assert served(1, 2) == [B, None]
    (record,) = caplog.records
    assert str(path) in record.getMessage() and words in record.getMessage()
    first, second = list_files(H100, PROBLEMS)
    assert (first.served, second.served) == ([], [1]) and first.notes


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_on_windows_is_served(encoding, home):
    path = store(home, PROBLEM, {1: A}, H100)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert served(1) == [A]


def test_a_merge_moves_a_corrupt_file_aside_and_refuses_to_touch_a_newer_one(home):
    path = store(home, PROBLEM, {1: A}, H100)
    path.write_text("{oops")
    store(home, PROBLEM, {2: B}, H100)
    assert path.with_suffix(".unusable-1").read_text() == "{oops" and served(2) == [B]
    path.write_text('{"format": 3}')
    with pytest.raises(InputError, match="format 3"):
        store(home, PROBLEM, {2: B}, H100)
    assert path.read_text() == '{"format": 3}'


def test_each_triton_series_keeps_its_entry_and_another_is_served_the_latest_as_untuned(home, use_triton):
    path = store(home, PROBLEM, {1: A}, H100, triton="3.6.0")
    assert json.loads(path.read_text())["format"] == 1
    for config, version in ((B, "3.8.0"), (C, "3.8.1")):
        store(home, PROBLEM, {1: config}, H100, triton=version)
    assert json.loads(path.read_text())["format"] == 2 and len(schema.read(path).versions[1]) == 2
    for series, expected in {"3.6": (A, True), "3.8": (C, True), "3.9": (C, False)}.items():
        use_triton(series)
        offer = Loader(PROBLEM, H100).serve(1)
        assert (offer.config, offer.is_tuned) == expected


def test_restore_goes_back_one_run_at_a_time_and_loses_nothing(home, run):
    for config in (A, B, C):
        path = store(home, PROBLEM, {1: config}, H100)
    latest = path.read_bytes()
    for config in (B, A):
        assert run(f"restore {path}")[0] == 0 and served(1) == [config]
    code, _, err = run(f"restore {path}")
    assert code == 2 and "nothing to bring back" in err and served(1) == [A]
    assert latest in [each.read_bytes() for each in home.glob("replaced/*/*")]


def test_a_file_from_another_triton_is_served_and_marked(home, use_triton):
    use_triton("9.9")
    store(home, PROBLEM, {1: A}, H100, triton="3.0.0")
    store(home, PROBLEM, {1: B}, devices.INTERPRETER, triton="9.9")
    assert served(1) == [A]
    ours, other = list_files(H100, PROBLEMS)
    assert (ours.served, ours.notes) == ([1], ["stale: tuned with Triton 3.0.0, and this is 9.9"])
    assert (other.served, other.notes) == ([], ["not served: it is for Triton interpreter"])


def test_every_shipped_file_is_whole_and_of_todays_kernel(monkeypatch, use_triton):
    monkeypatch.delenv("AUTOTUNE_SHIPPED")
    paths = sorted(folders.shipped("configs").glob("*.json"))
    assert paths
    for path in paths:
        file = schema.read(path)
        device = replace(devices.named(file.device), name=file.device)
        (triton,) = {entry.provenance.triton for entry in file.entries.values()}
        use_triton(triton.rpartition(".")[0])
        (item,) = (item for item in list_files(device, PROBLEMS) if item.path == path)
        assert (item.served, item.notes) == (sorted({*PROBLEMS[file.op].buckets, *file.entries}), [])


def test_every_shipped_choice_was_timed_with_the_shipped_configs(monkeypatch, use_triton):
    monkeypatch.delenv("AUTOTUNE_SHIPPED")
    paths = sorted(folders.shipped("configs").glob("choices/*/*.json"))
    assert paths
    for file in map(schema.read, paths):
        problem, device = PROBLEMS[file.op](**file.document["shape"]), devices.named(file.device)
        for comparison in choices.comparisons_in(file):
            use_triton(comparison.software.triton)
            configs = Loader(problem, replace(device, name=file.device))
            assert comparison.software.kernel == problem.kernel_version and comparison.has_timed(comparison.default)
            assert all(
                completed(problem, row.config) == configs.serve(at).to_dict() for at, row in comparison.rows.items()
            )


def test_the_store_imports_no_torch():
    program = "import sys, autotune.store.listing, autotune.registry; print('torch' in sys.modules)"
    assert python("-c", program).stdout.strip() == "False"


def test_a_problem_that_is_made_anew_for_each_lookup_is_not_kept_each_time():
    problems = [autotune.MoEProblem(experts=16) for _ in range(2)]
    assert autotune.lookup(problems[0], 4) is autotune.lookup(problems[1], 4)
    second = weakref.ref(problems.pop())
    assert second() is None
