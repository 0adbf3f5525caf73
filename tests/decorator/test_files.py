"""What is stored is served, until the kernel changes."""

import json
import runpy
import textwrap
import time

import pytest
import torch
import triton

import autotune
from autotune.store import schema
from tests.decorator.kernels import HALF, configs, double, grid, launch, numbers


def runs():
    return autotune.load_trials().groupby(["shape", "run"], observed=True).ngroups


def fresh(**options):
    """As the next process has it."""
    return autotune.autotune(configs(HALF), ["n"], **options)(double)


def test_a_file_can_be_committed_and_the_commands_know_it(home, tmp_path, monkeypatch, run):
    assert launch(first := fresh(folder=tmp_path / "repository"))
    (file,) = (tmp_path / "repository").glob("*.json")
    assert file.name.startswith("triton,kernel=tests.decorator.kernels.double,device=")
    assert str(tmp_path) not in file.read_text()
    monkeypatch.setenv("AUTOTUNE_CONFIG_DIR", str(file.parent))
    assert launch(second := fresh()) and second.best_config == first.best_config and runs() == 1
    assert "serves n=200, x=float32, out=float32" in run("list")[1]
    assert "| n=200, x=float32, out=float32 | BLOCK=" in run(f"verify {file.parent}")[1]
    assert run(f"report --out {tmp_path}/report.html")[0] == 0
    page = (tmp_path / "report.html").read_text()
    assert "kernels.double" in page and "wrong_result" in page and "did not finish" not in page


SOURCE = """
    import triton
    import triton.language as tl

    import autotune

    FACTOR = tl.constexpr(2)

    @triton.jit
    def helper(values):
        return values * FACTOR

    @autotune.autotune([triton.Config({"BLOCK": block}) for block in (64, 128)], key=["n"])
    @triton.jit
    def kernel(x, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, helper(tl.load(x + at, mask=at < n)), mask=at < n)
"""


@pytest.mark.parametrize(
    ("old", "new", "is_stale"),
    [
        ("FACTOR = ", "# a comment\n\nFACTOR = ", False),
        ("constexpr(2)", "constexpr(2.0)", True),
        ("values * FACTOR", "values * FACTOR + 0", True),
        ("out + at", "at + out", True),
        ("(64, 128)", "(32, 64, 128)", True),
    ],
)
def test_only_a_change_that_matters_makes_a_winner_stale(home, tmp_path, monkeypatch, run, old, new, is_stale):
    monkeypatch.chdir(tmp_path)
    for at, text in enumerate((textwrap.dedent(SOURCE), textwrap.dedent(SOURCE).replace(old, new))):
        (tmp_path / "mine.py").write_text(text)
        if at and old == "out + at":
            assert "source has changed" in run("list")[1] and run(f"verify {home}")[0] == 1
        (copy := tmp_path / f"{at}.py").write_text(text)  # Python keeps a file's lines
        assert launch(runpy.run_path(str(copy), run_name="mine")["kernel"])
    assert runs() == 1 + is_stale and run(f"verify {home}")[0] == 0


@pytest.mark.parametrize(("buckets", "count"), [((), 3), (["n"], 2), ({"n": [500]}, 1), ({"n": lambda n: 1}, 1)])
def test_a_new_length_in_a_bucket_is_not_tuned_again(buckets, count):
    kernel = fresh(buckets=buckets)
    assert all(launch(kernel, n) for n in (200, 256, 257)) and runs() == count


def test_a_buckets_winner_is_not_served_to_a_size_that_prunes_it():
    def prune(listed, named, **kwargs):
        return [each for each in listed if (each.kwargs["BLOCK"] < 64) == (named["n"] < 220)]

    for _ in range(2):
        kernel = autotune.autotune(configs(blocks=(16, 32, 64, 128)), ["n"], {"early_config_prune": prune}, buckets="n")
        kernel = kernel(double)
        assert launch(kernel, 200) and launch(kernel, 250) and kernel.best_config.kwargs["BLOCK"] >= 64
    assert runs() == 2


def test_offline_a_new_key_gets_the_first_config_and_not_another_keys_winner(home, monkeypatch, run):
    def first_is_slowest():
        times = iter([9.0, 5.0, 1.0])
        return autotune.autotune(configs(), ["n"], do_bench=lambda call, quantiles: next(times))(double)

    assert launch(kernel := first_is_slowest(), 400) and kernel.best_config == kernel.configs[2]
    monkeypatch.setenv("AUTOTUNE_ONLINE", "0")
    assert launch(kernel := first_is_slowest(), 300) and kernel.best_config == kernel.configs[0] and runs() == 1
    assert [row["key"]["n"] for row in json.loads(run("missing --json")[1])["problems"]] == [300]
    assert "autotune run --tune" in run("missing")[1]
    monkeypatch.delenv("AUTOTUNE_ONLINE")
    assert launch(first_is_slowest(), 300) and "Nothing is missing" in run("missing")[1]


@pytest.mark.parametrize("edit", ["the kernel", "the configs", "nothing, but it has a folder"])
def test_a_note_ends_when_its_key_is_tuned(edit, home, tmp_path, monkeypatch, run):
    options = {"folder": tmp_path / "own"} if "folder" in edit else {}
    monkeypatch.setenv("AUTOTUNE_ONLINE", "0")
    assert launch(autotune.autotune(configs(), ["n"], **options)(double)) and "n=200" in run("missing")[1]
    monkeypatch.delenv("AUTOTUNE_ONLINE")
    kernel = triton.heuristics({})(double) if edit == "the kernel" else double
    if edit == "the kernel":
        kernel.values["num_ctas"] = lambda named: 1
    assert launch(
        autotune.autotune(configs(blocks=(32, 64, 16 if "configs" in edit else 128)), ["n"], **options)(kernel)
    )
    assert "Nothing is missing" in run("missing")[1]


def test_two_tuners_of_one_function_keep_each_others_winners(home):
    def start():
        guided = triton.heuristics({"num_ctas": lambda named: 1})(double)
        return all(launch(autotune.autotune(configs(), ["n"])(kernel)) for kernel in (double, guided))

    assert start() and start() and runs() == 2 and not (home / "replaced").exists()


def test_a_file_is_read_again_only_when_it_has_changed(home, monkeypatch):
    kernel, read, plain = fresh(), [], schema.read
    assert all(launch(kernel, n) for n in (10, 11, 12))
    monkeypatch.setattr(schema, "read", lambda path: (read.append(path), plain(path))[1])
    kernel = fresh()
    assert all(launch(kernel, n) for n in (10, 11, 12)) and len(read) == 1


def test_restore_undoes_all_that_one_run_replaced(home, monkeypatch, run):
    def tune(fastest):
        for n in (10, 11, 12):
            times = iter([1.0 + (block != fastest) for block in (32, 64, 128)])
            kernel = autotune.autotune(configs(), ["n"], do_bench=lambda call, quantiles, times=times: next(times))
            assert launch(kernel(double), n)

    def stored():
        return [each["config"]["BLOCK"] for each in json.loads(file.read_text())["winners"].values()]

    tune(32)
    (file,) = home.glob("*.json")
    monkeypatch.setenv("AUTOTUNE_RUN", "retune")
    for fastest in (64, 128):
        monkeypatch.setenv("AUTOTUNE_RUN_STARTED", str(time.time_ns()))
        tune(fastest)
    tune(32)  # As another rank of the same run, it takes what the first has found.
    assert stored() == [128] * 3
    for before in (64, 32):
        assert run(f"restore '{file}'")[0] == 0 and stored() == [before] * 3


def test_a_key_that_cannot_be_stored_is_still_checked(home, caplog):
    kernel, x = autotune.autotune(configs(HALF), ["x"])(double), numbers()
    for _ in range(2):
        kernel[grid](x, out := torch.zeros_like(x), 200)
    assert torch.equal(out, 2 * x) and caplog.text.count("x is a Tensor") == 1 and not list(home.glob("*.json"))


def test_a_home_that_cannot_be_written_gives_one_message(home, caplog):
    home.write_text("")  # which stops even root
    kernel = fresh()
    assert launch(kernel) and launch(kernel, 100) and caplog.text.count("cannot be written to") == 1


@pytest.mark.parametrize("damage", [lambda text: text[:50], lambda text: text.replace('"key"', '"kye"')])
def test_a_damaged_file_is_named_and_set_aside(home, caplog, run, damage):
    assert launch(fresh())
    (file,) = home.glob("*.json")
    file.write_text(damaged := damage(file.read_text()))
    assert "not served" in run("list")[1] and run(f"verify {file}")[0] == 2
    assert launch(fresh()) and caplog.text.count(str(file)) == 1
    assert [each.read_text() for each in home.glob("*.unusable-*")] == [damaged]


def test_a_file_cannot_bring_in_a_config_that_the_kernel_lacks(home):
    assert launch(fresh())
    (file,) = home.glob("*.json")
    file.write_text(file.read_text().replace('"FAULT": 0', '"FAULT": 2'))
    assert launch(fresh()) and runs() == 2


def test_each_series_of_triton_keeps_its_own_winners(home, monkeypatch):
    for version in ("3.1.0", triton.__version__, "3.1.4", triton.__version__):
        monkeypatch.setattr(triton, "__version__", version)
        assert launch(fresh())
    assert runs() == 2
