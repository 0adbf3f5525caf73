import json
import shlex
import time

import pytest
from pyarrow import parquet

import autotune
from autotune.cli import targets, tuning
from autotune.errors import AutotuneError
from autotune.store import folders, schema
from tests.support import DEVICE, cli, python

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_with_no_gpu_the_main_job_runs_a_small_shape_and_a_fresh_process_is_served_its_file(home):
    ran = cli("moe", "--experts", "512", "--dtype", "fp8", **NO_GPU)
    assert ran.returncode == 0, ran.stderr
    assert "hidden 2048, intermediate 512, topk 10, dtype fp8, block shape 128x128" in ran.stderr
    assert "No GPU was found" in ran.stderr
    (path,) = home.glob("*.json")
    assert path.name.endswith("device=Triton_interpreter.json") and str(path) in ran.stdout
    assert all(heading in ran.stdout for heading in ("default us", "tuned us", "gain", "of roofline"))

    file = schema.read(path)
    assert all(0 < entry.time_us <= entry.default_us and entry.provenance.triton for entry in file.entries.values())
    (table,) = home.rglob("*.parquet")
    assert set(parquet.read_table(table)["phase"].to_pylist()) == {"search", "race"}
    lookup = "autotune.lookup(autotune.MoEProblem(8, 256, 128, 2, 'fp8'), 8).to_dict()"
    served = python("-c", f"import autotune, json; print(json.dumps({lookup}))", TRITON_INTERPRET="1")
    assert (json.loads(served.stdout), served.stderr) == (file.entries[8].config, "")
    assert "serves 1, 8" in cli("list", **NO_GPU).stdout
    assert "not served: it is for Triton interpreter" in cli("list", "--device-name", "NVIDIA L4").stdout


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--experts 8", "--topk 10 is more than the 8 experts"),
        ("--experts 0", "--experts 0 is not a size"),
        ("--dtype fp4", "--dtype fp4 is not supported"),
        ("--dtype fp8 --dry-run --device-name 'NVIDIA A100-SXM4-80GB'", "(sm_80) lacks. Use --dtype bf16"),
        ("--dtype fp8 --block-shape 128x100", "a multiple of 32"),
        ("--dtype fp8 --block-shape big", "not a list of sizes"),
        ("--block-shape 128x128", "--dtype bf16 has no scales"),
        ("--batch-sizes 1,0", "not a list of sizes"),
        ("--batch-sizes 1 --max-tokens 8", "does not go with"),
        ("--budget soon", "not a length of time"),
        ("--trials 0", "must be above 0"),
        ("--routing skwed", "Did you mean skewed"),
        ("--space missing.toml", "missing.toml cannot be read"),
        ("--device tpu", "is not a device"),
        ("--device-name H100", "Add --dry-run"),
        ("--out /proc/autotune", "Cannot write to /proc/autotune"),
        (f"--out {shlex.quote(__file__)}", "it is a file, not a folder"),
    ],
)
def test_bad_input_is_refused_before_any_tuning(flags, words, run, home):
    code, out, err = run(f"moe {flags}")
    assert (code, out) == (2, "") and words in err
    assert not list(home.rglob("*.journal"))


def test_device_cuda_makes_a_missing_gpu_an_error():
    ran = cli("moe", "--device", "cuda", **NO_GPU)
    assert ran.returncode == 2 and "no GPU was found" in ran.stderr and "Traceback" not in ran.stderr


def test_a_file_of_a_later_format_is_not_tuned_over(run, home):
    home.mkdir()
    path = home / folders.file_name(autotune.MoEProblem(4, 64, 64, 2), DEVICE.name)
    path.write_text('{"format": 99}')
    code, _, err = run("moe --experts 4 --hidden 64 --intermediate 64 --topk 2")
    assert code == 2 and "format 99" in err and path.read_text() == '{"format": 99}'


@pytest.mark.gpu
def test_a_shape_that_will_not_fit_is_refused(run, home):
    code, _, err = run("moe --experts 4096 --hidden 8192 --intermediate 8192 --jobs 1")
    assert code == 2 and "GB free" in err
    assert not list(home.rglob("*.parquet"))


def test_a_dry_run_plans_for_a_named_device_and_writes_nothing(run, home):
    code, out, _ = run("moe --experts 512 --dtype fp8 --max-tokens 16384 --dry-run --json --device-name 'NVIDIA GB10'")
    (plan,) = json.loads(out)["problems"]
    assert code == 0 and not home.exists()
    assert [plan[key] for key in ("op", "experts", "hidden", "intermediate", "topk")] == ["moe", 512, 2048, 512, 10]
    assert plan["file"].endswith("device=NVIDIA_GB10.json")
    assert " ".join(map(str, plan["buckets"])) == (
        "1 2 4 8 16 24 32 48 64 96 128 256 512 1024 1536 2048 3072 4096 8192 16384"
    )


@pytest.mark.parametrize(
    "problem",
    [
        autotune.MoEProblem(8, 64, 32, 2, "fp16", global_experts=16),
        autotune.MoEProblem(dtype="fp8", block_shape=(1, 64)),
        autotune.MoEProblem(dtype="fp8", scales="tensor", static_scales=True),
    ],
)
def test_the_command_that_serving_suggests_writes_the_file_that_serving_reads(problem, run):
    _, out, _ = run(problem.command(20_000).removeprefix("autotune") + " --dry-run --json --device-name H100")
    (plan,) = json.loads(out)["problems"]
    assert plan["file"] == folders.file_name(problem, "NVIDIA H100 80GB HBM3") and plan["buckets"][-1] >= 20_000


def test_help_imports_nothing_heavy():
    ran = python("-X", "importtime", "-m", "autotune", "moe", "--help")
    assert "--experts" in ran.stdout
    assert not {"torch", "triton", "optuna", "numpy"} & {
        line.split("|")[-1].strip() for line in ran.stderr.splitlines()
    }


def test_a_budget_counts_what_the_command_did_before_tuning(run, monkeypatch):
    clock, describe, budgets = time.monotonic, targets.ours, []

    def describe_in_an_hour(*args):
        monkeypatch.setattr(time, "monotonic", lambda: clock() + 3600)
        return describe(*args)

    def note_the_budget(target, *, budget_s, **others):
        budgets.append(budget_s)
        raise AutotuneError("noted")

    monkeypatch.setattr(targets, "ours", describe_in_an_hour)
    monkeypatch.setattr(tuning, "tune", note_the_budget)
    run("moe --budget 3h")
    assert [round(seconds / 3600) for seconds in budgets] == [2]
