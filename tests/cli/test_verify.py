import json
import shlex

import pytest

from autotune import MoEProblem
from autotune.cli.config_files import open_file
from autotune.measure.results import Timing
from autotune.moe.config import TiledConfig
from autotune.registry import ENGINES
from autotune.search.verify import Verdict, verify
from autotune.workers.runner import LocalRunner, Timeouts
from tests.search.broken import Choice, broken
from tests.support import DEVICE, H100, store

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
    assert Verdict(1, None, Timing(time_us, spread_us), Timing(100)).is_slower == slower
