import json
import shlex

import pytest

from autotune import MoEProblem
from autotune.audit.config_files import open_file
from autotune.measure.results import Timing
from autotune.moe.config import HopperConfig, TiledConfig
from autotune.registry import ENGINES
from autotune.search.verify import BucketReport, verify
from autotune.workers.runner import LocalRunner, Timeouts
from tests.search.broken import Choice, broken
from tests.support import DEVICE, H100, ROOT, shared, store

SMALL = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1, "num_warps": 4, "num_stages": 2}
LARGE = {**SMALL, "BLOCK_SIZE_M": 128, "BLOCK_SIZE_N": 256, "num_stages": 4}


def engine_file(folder, entries):
    (path := folder / "E=8,N=512,device_name=NVIDIA_GB10.json").write_text(json.dumps(entries))
    return path


def test_a_file_from_a_larger_gpu_fails_the_static_check_in_a_markdown_table(run, tmp_path):
    path = shlex.quote(str(engine_file(tmp_path, {"1": SMALL, "512": LARGE})))
    code, printed, said = run(f"verify {path} --static")
    assert code == 1 and "fails at 512" in said
    assert printed.endswith("| 512 | 147456 | needs more than the 101376 bytes that a block has |\n")
    assert run(f"verify {path} --static --device-name H100")[0] == 0


def test_every_shipped_file_passes_the_static_check(run):
    code, _, said = run(f"verify {shlex.quote(str(ROOT / 'configs'))} --static")
    assert code == 0, said


def test_the_gluon_gemms_fit_hopper_and_are_refused_elsewhere(run, home):
    path = shlex.quote(str(store(home, MoEProblem(2, 256, 128, 1), {4096: HopperConfig()}, H100)))
    assert "| 4096 | 196608 |" in run(f"verify {path} --static")[1]
    assert run(f"verify {path} --static --device-name 'NVIDIA GB10'")[0] == 1


def test_a_folder_is_verified_file_by_file_and_one_fault_fails_it(run, home):
    sound = store(home, MoEProblem(2, 64, 32, 1), {4: TiledConfig()}, H100)
    store(home, MoEProblem(2, 64, 32, 1), {4: TiledConfig()}, H100)  # what it replaces is no config
    assert run(f"verify {home} --static")[0] == 0
    (home / "vllm").mkdir()
    faulty = engine_file(home / "vllm", {"512": LARGE})
    code, printed, said = run(f"verify {home} --static")
    assert code == 1 and sound.name in printed and faulty.name in said
    assert f"reads it once VLLM_TUNED_CONFIG_FOLDER is {faulty.parent}" in run("list --device-name 'NVIDIA GB10'")[1]


def test_what_a_models_config_omits_is_said_once_for_a_folder(run, tmp_path, caplog):
    for width in (96, 160):  # no shares of this model's, so that nothing runs
        (tmp_path / f"E=256,N={width},device_name=NVIDIA_GB10.json").write_text(json.dumps({"1": SMALL}))
    for runs in (1, 2):
        _, _, said = run(
            f"verify {tmp_path} --device cpu --model {shared('models/sgl-project--DeepSeek-V4-Flash-FP8')}"
        )
        assert (said.count("is no share"), caplog.text.count("gives no swiglu_limit")) == (2, runs)


def test_a_key_that_would_crash_the_engine_is_named(run, tmp_path):
    code, _, said = run(f"verify {engine_file(tmp_path, {'1': {**SMALL, 'time_us': 3}})} --static")
    assert code == 2 and "time_us" in said


def test_an_engines_file_is_also_run_at_the_sizes_that_snap_to_it(tmp_path):
    opened = open_file(engine_file(tmp_path, {"96": SMALL, "1000": LARGE}), ENGINES["vllm"])
    served = opened.served(None)
    assert set(served) == {*MoEProblem.buckets, 1000}
    assert (served[1], served[4096]) == (opened.configs[96], opened.configs[1000])


def test_our_file_from_another_gpu_is_run_here(run, tmp_path):
    path = store(tmp_path, MoEProblem(2, 64, 32, 1), {4: TiledConfig()}, H100)
    printed = run(f"verify {path} --device {DEVICE.torch_name} --json")[1]
    (row,) = json.loads(printed)["buckets"]
    assert row["launches"] and row["correct"] and row["time_us"] > 0 and row["default_us"] > 0


@pytest.mark.slow
def test_each_bucket_gets_its_own_verdict(tmp_path):
    target = broken(tmp_path, ["none"])
    configs = {2: Choice("none", 1), 4: Choice("wrong"), 8: Choice("refused"), 16: Choice("wrong_when_odd")}
    with LocalRunner(target, DEVICE, 16, 0, 1, Timeouts()) as runner:
        verdicts = verify(target, configs, DEVICE, runner)
    assert [(verdict.launches, verdict.failure is None) for verdict in verdicts] == [
        (True, True),
        (True, False),
        (False, False),
        (True, False),
    ]


@pytest.mark.parametrize(("time_us", "spread_us", "slower"), [(150, 1, True), (101.5, 0, False), (110, 12, False)])
def test_slower_means_beyond_two_percent_and_the_spread(time_us, spread_us, slower):
    assert BucketReport(1, None, Timing(time_us, spread_us), Timing(100)).is_slower == slower


FP8 = "E=48,N=512,device_name=NVIDIA_H20,dtype=fp8_w8a8,block_shape=[128,{}128].json"
L40S, AMD = "E=48,N=512,device_name=NVIDIA_L40S.json", "E=48,N=512,device_name=AMD_Instinct_MI300X.json"
NO_N = {key: value for key, value in SMALL.items() if key != "BLOCK_SIZE_N"}


@pytest.mark.parametrize(
    ("entry", "refused", "words", "accepted"),
    [
        (SMALL | {"BLOCK_SIZE_K": 256}, ("sglang", FP8.format(" ")), "wrong numbers", ("vllm", FP8.format(""))),
        (NO_N, ("vllm", L40S), "BLOCK_SIZE_N is missing", ("vllm", L40S.replace(".json", ",dtype=int4_w4a16.json"))),
        (SMALL | {"waves_per_eu": 0, "kpack": 1}, ("vllm", L40S), "AMD's Triton", ("vllm", AMD)),
        (SMALL | {"SPLIT_K": 1}, ("sglang", L40S), "SPLIT_K", ("vllm", L40S)),
        (SMALL, ("vllm", name := L40S.replace("L40S", "H200_NVL")), "NVIDIA_H200", ("sglang", name)),
        (SMALL, ("vllm", name := AMD.replace("300X", "300X_VF")), "never load", ("sglang", name)),
        (SMALL, ("vllm", FP8.format(" ")), "never load", ("sglang", FP8.format(" "))),
        (SMALL, ("vllm", L40S.replace("E=48", "E=0")), "sizes from 1", ("vllm", L40S)),
    ],
    ids=["k-over-scale-block", "no-block-n", "amd-keys", "split-k", "h200-nvl", "amd-vf", "spelling", "no-experts"],
)
def test_a_file_that_would_crash_or_never_be_read_is_refused_and_its_neighbour_is_not(
    entry, refused, words, accepted, run, tmp_path
):
    def check(engine, name):
        (tmp_path / name).write_text(json.dumps({"1": SMALL, "64": entry}))
        code, *output = run(f"verify {shlex.quote(str(tmp_path / name))} --static --engine {engine}")
        return code, "".join(output)

    code, output = check(*refused)
    assert code != 0 and words in output
    assert check(*accepted)[0] == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_we_can_read_and_the_engine_cannot_is_refused(encoding, run, tmp_path):
    (tmp_path / L40S).write_text(json.dumps({"1": SMALL}), encoding)
    code, _, said = run(f"verify {tmp_path / L40S} --static")
    assert code == 2 and "byte-order mark" in said


def test_the_activation_that_is_asked_for_is_the_one_that_is_checked(run, tmp_path):
    path = store(tmp_path, MoEProblem(2, 64, 32, 1), {4: TiledConfig()}, H100)
    code, _, said = run(f"verify {path} --static --activation nonsense")
    assert code == 2 and "nonsense" in said
    assert open_file(path, None).target(None, {"activation": "gelu"}).problem.activation == "gelu"
