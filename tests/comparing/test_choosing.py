"""From stored times to what is served, and to what the user is told to start."""

import json
from dataclasses import replace

import pytest

from autotune import InputError, MoEProblem, VarlenProblem
from autotune.cli import comparing
from autotune.comparing import advice
from autotune.engines.choosing import Choice, takes_layer
from autotune.engines.plugin import Switch, start_plugin
from autotune.engines.vllm.engine import VLLM, Vllm
from autotune.moe.config import TiledConfig
from autotune.registry import OPERATIONS
from autotune.store import choices
from autotune.store.comparisons import OURS, Comparison, Row, Software
from autotune.store.loader import Loader
from tests.support import DEVICE, store, store_choice

PROBLEM = MoEProblem(4, 256, 128, 2)


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.setattr(Vllm, "version", lambda self: "0.36.0")
    monkeypatch.setattr("autotune.audit.gaps.installed_version", lambda name: "0.36.0")


def choice(default="TRITON", device=DEVICE):
    return Choice(VLLM, PROBLEM, device, default, is_forced=False)


def taken(*sizes, **named):
    return list(filter(choice(**named).is_ours, sizes))


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [
        ([(9.7, 0), (9.7, 0)], "wins"),
        ([(9.9, 0), (9.9, 0)], "ties"),
        ([(9.5, 0.6), (9.5, 0.6)], "ties"),
        ([(5, 0), (10.2, 0)], "loses"),
        ([(5, 0), (10.2, 0.3)], "wins"),
    ],
)
def test_to_win_ours_must_be_clearly_faster_and_slower_at_no_kind_of_batch(ours, verdict):
    row = Row({}, True, {OURS: dict(zip("ab", ours, strict=True)), "X": {"a": (10, 0), "b": (10, 0)}})
    assert row.verdict(OURS, "X") == verdict and row.verdict(OURS, "never timed") == "loses"


@pytest.mark.parametrize(("on_gpu_us", "verdict"), [(40, "ties"), (70, "loses")])
def test_a_slower_launch_is_no_loss_where_it_saves_the_gpu_far_more(on_gpu_us, verdict):
    pairs = (150, 140), (on_gpu_us, 85)
    times, gpu_times = ({OURS: {"a": (ours, 0)}, "INDUCTOR": {"a": (its, 0)}} for ours, its in pairs)
    assert Row({}, False, times, gpu_times).verdict(OURS, "INDUCTOR") == verdict


@pytest.mark.parametrize(("on_gpu_us", "is_taken"), [(3, True), (4, True), (4.2, False)])
def test_a_quick_launch_does_not_hide_a_slower_kernel(on_gpu_us, is_taken, home, capsys):
    times, gpu_times = ({OURS: {"a": (ours, 0)}, "TRITON": {"a": (its, 0)}} for ours, its in [(5, 10), (on_gpu_us, 4)])
    rows = {64: Row(Loader(PROBLEM, DEVICE).serve(64).to_dict(), False, times, gpu_times)}
    comparison = Comparison(VLLM.software(PROBLEM), "", "TRITON", {}, ["TRITON"], {}, rows)
    path, _ = choices.write(home, PROBLEM, DEVICE.name, comparison)
    assert choice().is_ours(64) == is_taken
    comparing._print(VLLM, PROBLEM, comparison, path)
    assert ("so is not used: 4.2 us against 4.0 at 64 (a)." in capsys.readouterr().out) != is_taken


def test_only_sizes_near_a_bucket_that_was_won_are_ours(home):
    store_choice(home, PROBLEM, "TRITON", {1: 5, 2: 20, 64: 5, 4096: 5})
    assert taken(1, 2, 4, 56, 57, 80, 81, 4096, 8192, 8193, 1 << 30) == [1, 57, 80, 4096, 8192]


def test_a_kind_of_batch_that_the_host_can_tell_is_chosen_by_itself(home, caplog):
    problem, ours = (
        VarlenProblem(4, 2, 64, causal=True, page_size=64),
        {"full": 9, "uneven": 12, "cached": 11, "mixed": 5},
    )
    times = {OURS: {kind: (time, 0) for kind, time in ours.items()}, "A": dict.fromkeys(ours, (10, 0))}
    rows = {64: Row(Loader(problem, DEVICE).serve(64).to_dict(), False, times)}
    comparison = Comparison(VLLM.software(problem), "", "A", {}, ["A"], {}, rows, problem.told_kinds)
    choices.write(home, problem, DEVICE.name, comparison)
    chosen = Choice(VLLM, problem, DEVICE, "A", is_forced=False)
    assert [chosen.is_ours(64, kind) for kind in (None, "cached", "mixed")] == [False, False, True]
    assert chosen.sizes_to_warm(64) and advice.plugin_gain(comparison) == pytest.approx(2**0.25)
    chosen.announce(64)
    assert "runs on our kernel in mixed batches at 1 to 64 tokens, and" in caplog.text
    assert not takes_layer([(chosen, 64)])


def test_a_choice_holds_only_for_the_config_the_device_and_the_default_that_were_timed(home):
    store_choice(home, PROBLEM, "TRITON", {1: 5, 64: 5})
    assert taken(1, 64) == [1, 64]
    assert taken(1, default="FLASHINFER_CUTLASS") == [] == taken(1, device=replace(DEVICE, name="NVIDIA X1"))
    store(home, PROBLEM, {64: TiledConfig(up_stages=2)})
    assert taken(1, 64) == [1]


@pytest.mark.parametrize(
    ("other", "words"),
    [({"version": "0.35.0"}, "vllm 0.35.0, not 0.36.0"), ({"triton": "3.0"}, "Triton 3.0"), ({"kernel": 0}, "kernel")],
)
def test_one_of_other_software_is_stale_and_a_new_one_does_not_destroy_it(other, words, home, run):
    path = store_choice(home, PROBLEM, "TRITON", {1: 5}, **other)
    choice().announce(1)
    assert taken(1) == [] and words in run("missing")[1]
    store_choice(home, PROBLEM, "TRITON", {1: 5})
    assert taken(1) == [1] and run("missing")[1].startswith("Nothing is missing")
    assert len(json.loads(path.read_text())["comparisons"]) == (1 if "kernel" in other else 2)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("[5, 0]", "[0, 0]"),
        ("[5, 0]", "[NaN, 0]"),
        ("[5, 0]", '"5"'),
        ('"1":', '"x":'),
        ('"rows"', '"r"'),
        ("{", "["),
        ('"gpu_times": {}', '"gpu_times": {"TRITON": {"b": [1, 0]}}'),
    ],
)
def test_a_damaged_file_serves_nothing_and_is_set_aside_by_the_next(old, new, home, run):
    path = store_choice(home, PROBLEM, "TRITON", {1: 5})
    path.write_text(spoilt := path.read_text().replace(old, new))
    assert taken(1) == [] and str(path) in choice().gap and "not served" in run("list")[1]
    store_choice(home, PROBLEM, "TRITON", {1: 5})
    assert taken(1) == [1] and path.with_suffix(".unusable-1").read_text() == spoilt


def test_a_later_comparison_keeps_the_other_buckets_and_can_be_undone(home, run):
    store_choice(home, PROBLEM, "TRITON", {1: 5, 2: 5})
    path = store_choice(home, PROBLEM, "TRITON", {2: 20})
    assert taken(1, 2) == [1]
    assert run(f"restore {path}")[0] == 0 and taken(1, 2) == [1, 2]
    assert choices.find(PROBLEM, DEVICE.name, VLLM.software(PROBLEM), None).buckets_won("TRITON") == [1, 2]


@pytest.mark.parametrize(
    ("times", "largest", "is_taken"),
    [({1: 5, 2: 10}, 2, True), ({1: 10, 2: 10}, 2, False), ({1: 5, 2: 11}, 2, False), ({1: 5, 2: 5}, 4, False)],
)
def test_a_whole_layer_needs_a_win_and_no_loss_or_gap(times, largest, is_taken, home):
    store_choice(home, PROBLEM, "TRITON", times)
    assert takes_layer([(choice(), largest)]) == is_taken


@pytest.mark.parametrize(
    ("text", "switch"),
    [
        ("0", None),
        ("1", Switch(True)),
        ("moe, Decode", Switch(False, frozenset({"moe", "decode"}))),
        ("1,moe", Switch(True, frozenset({"moe"}))),
        ("all", Switch(False, frozenset(OPERATIONS))),
    ],
)
def test_the_switch(text, switch, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_VLLM", text)
    assert Switch.of(VLLM) == switch


def test_a_misspelt_switch_is_named():
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="a list of: moe, decode"):
        patch.setenv("AUTOTUNE_VLLM", "moee")
        Switch.of(VLLM)


def test_whatever_stops_the_plugin_costs_one_line(monkeypatch, caplog):
    monkeypatch.setenv("AUTOTUNE_VLLM", "1")
    monkeypatch.setattr(Vllm, "plugin_obstacle", lambda self: 1 / 0)
    monkeypatch.setattr(Vllm, "version", lambda self: "0.36.0")
    start_plugin(VLLM)
    (line,) = caplog.messages
    assert line.startswith("autotune: vLLM keeps its own kernels") and "ZeroDivisionError" in line


def layer(**times):
    """With two buckets, at each of which the default takes 10 us."""
    rows = {
        at: Row({}, True, {name: {"a": (each[at], 0)} for name, each in {"A": (10, 10), **times}.items()})
        for at in (0, 1)
    }
    return Comparison(Software("vllm", "1", "3.8", 1), "", "A", {"A": "--x a", "B": "--x b"}, ["A"], {}, rows)


@pytest.mark.parametrize(
    ("layers", "advised"),
    [
        ([layer(B=(9, 9), autotune=(5, 20))], (True, [])),
        ([layer(B=(5, 5), autotune=(9, 9))], (False, ["--x b"])),
        ([layer(B=(1, 11), autotune=(10, 10))], (False, [])),
        ([layer(B=(5, 5), autotune=(9, 9)), layer(B=(10, 11), autotune=(9, 9))], (True, [])),
    ],
)
def test_a_flag_is_advised_only_if_it_loses_in_no_layer_and_gains_more_than_the_plugin(layers, advised):
    assert advice.recommended(layers) == advised
