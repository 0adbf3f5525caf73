import io
import json
import textwrap

import pytest

from autotune.engines.tuned.logs import missing_files
from autotune.registry import TUNED_KERNELS

NAME = "E=512,N=128,device_name=NVIDIA_GB10,dtype=fp8_w8a8,block_shape=[128,128].json"
VLLM = (
    "\x1b[1;36m(Worker_TP0 pid=41)\x1b[0;0m WARNING 03-04 10:00:01 [fused_moe.py:1090] Using default MoE config. "
    f"Performance might be sub-optimal! Config file not found at /opt/tuned/{NAME}, "
    f"/lib/vllm/model_executor/layers/fused_moe/configs/{NAME}\n"
)
SGLANG = (
    "[2026-03-04 10:00:01 TP0] Using default MoE kernel config. Performance might be sub-optimal! Config file not "
    f"found at /lib/sglang/configs/triton_3_6_0/{NAME.replace(',128]', ', 128]')}, you can create them with a script\n"
)


def missed(data):
    return [
        (each.engine and each.engine.name, each.name)
        for each in missing_files(io.BytesIO(data), TUNED_KERNELS.values())
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("width", [None, 37, 80])
@pytest.mark.parametrize(("engine", "line"), [("vllm", VLLM), ("sglang", SGLANG)], ids=["vllm", "sglang"])
def test_a_warning_as_people_paste_it(engine, line, width, encoding):
    text = "started\r\n" + 4 * (textwrap.fill(line, width).replace("\n", "\r\n") + "\r\n" if width else line)
    assert missed(text.encode(encoding)) == [(engine, NAME)]


def test_a_warning_across_two_chunks_of_a_large_log():
    assert missed(b"x" * ((3 << 20) - 150) + VLLM.encode()) == [("vllm", NAME)]


def test_the_command_plans_the_very_file_that_was_missed_and_guesses_nothing(run, tmp_path):
    (log := tmp_path / "server.log").write_text(VLLM)
    code, _, said = run(f"moe --from-log {log} --dry-run")
    assert code == 2 and "--hidden N and --topk N" in said
    _, printed, _ = run(f"moe --from-log {log} --hidden 2048 --topk 10 --dry-run --json")
    assert [problem["file"] for problem in json.loads(printed)["problems"]] == [NAME]
    log.write_text("all is well\n")
    assert "holds no" in run(f"moe --from-log {log} --dry-run")[2]
