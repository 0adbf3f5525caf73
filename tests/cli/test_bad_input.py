"""Bad input gets one line with the cause, and exit code 2, even in a dry run."""

import pytest

from tests.support import cli

DRY = "--dry-run --device-name H100"
HUGE, LONG = 10**400, "n" * 300


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"moe --out ~nosuchuser {DRY}", "nosuchuser"),
        ("verify ~nosuchuser/a.json --static", "nosuchuser"),
        (f"model ~nosuchuser/a {DRY}", "nosuchuser"),
        (f"moe --space ~nosuchuser/a {DRY}", "nosuchuser"),
        (f"moe --from-log ~nosuchuser/a {DRY}", "nosuchuser"),
        (f"moe --routing ~nosuchuser/a {DRY}", "nosuchuser"),
        (f"model ./{LONG} {DRY}", "255 bytes"),
        (f"moe --out {LONG} {DRY}", "255 bytes"),
        (f"verify {LONG}.json --static", "255 bytes"),
        (f"report --out {LONG}.html", "255 bytes"),
        (f"moe --experts {HUGE} --topk {HUGE} {DRY}", "at most"),
        (f"moe --experts 1000000000000 {DRY}", "at most"),
        (f"moe --experts 65536 --hidden 1000000 --intermediate 1000000 {DRY}", "1 TiB"),
        (f"moe --tp {HUGE} {DRY}", "--tp"),
        (f"moe --max-tokens {HUGE} {DRY}", "--max-tokens"),
        (f"moe --batch-sizes 999999999 {DRY}", "999999999"),
        (f"decode --heads {HUGE} {DRY}", "at most"),
        (f"decode --page-size {HUGE} {DRY}", "at most"),
        (f"mla --max-requests -1 {DRY}", "--max-requests"),
        (f"varlen --head-dim 0 {DRY}", "head"),
        (f"moe --trials -1 {DRY}", "--trials"),
        (f"moe --jobs 0 {DRY}", "--jobs"),
        (f"moe --budget soon {DRY}", "--budget"),
        (f"moe --swiglu-limit nan {DRY}", "limit"),
        (f"moe --out a-file {DRY}", "a-file"),
        (f"moe --out a-file/below {DRY}", "a-file"),
        ("moe --engine sglang --dry-run --device-name a/../../../../x", "slash"),
        (f"moe --dry-run --device-name {LONG}", "name"),
        ("moe --dry-run --device-name ''", "name"),
    ],
    ids=lambda text: text[:40],
)
def test_it_is_refused(line, words, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a-file").touch()
    code, _, said = run(line)
    assert code == 2 and words in said and len(said.splitlines()) == 1 and len(said) < 1000
    assert [path.name for path in tmp_path.iterdir()] == ["a-file"]


@pytest.mark.parametrize("engine", ["native", "vllm"])
def test_a_devices_name_never_leaves_the_folder(engine, run, home):
    code, printed, _ = run(f"moe --engine {engine} --dry-run --device-name a/../../../../x --json")
    assert code == 0 and f'"path": "{home}' in printed and "/../" not in printed.partition('"path"')[2].splitlines()[0]


def test_a_byte_that_is_no_text_in_a_name():
    ran = cli("moe", "--dry-run", "--device-name", "a\udcffb", PYTHONIOENCODING="utf-8")
    assert ran.returncode == 2 and "Traceback" not in ran.stderr


@pytest.mark.slow
@pytest.mark.interpreter
def test_a_byte_that_is_no_text_in_the_users_folder(tmp_path):
    home = tmp_path / "a\udcffb"
    flags = ["--heads", "2", "--kv-heads", "1", "--head-dim", "16", "--trials", "1", "--batch-sizes", "1"]
    ran = cli("decode", *flags, PYTHONIOENCODING="utf-8", AUTOTUNE_HOME=str(home))
    assert ran.returncode == 0 and len(list(home.rglob("decode,*.json"))) == 1, ran.stderr
