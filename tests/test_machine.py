import os
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest
import torch
from triton.backends.nvidia import compiler

from autotune import InputError, machine
from autotune import device as devices
from autotune.compat.ptxas import settle_assembler
from autotune.machine import installed_version
from autotune.registry import ENGINES
from tests.support import H100

GB10 = devices.ARCHITECTURES["sm_121"]


def program(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """Triton has an old ptxas, and the system a new one."""
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path / "bin")})
    old = program(tmp_path / "triton/ptxas-blackwell", "echo \"'sm_120','sm_120a'\"")
    monkeypatch.setattr(compiler, "get_ptxas", lambda arch: SimpleNamespace(path=old))
    return old, program(tmp_path / "bin/ptxas", "echo \"'sm_120a','sm_121a'\"")


def test_the_systems_ptxas_stands_in_only_for_one_that_is_too_old(tools):
    assert settle_assembler.__wrapped__(devices.ARCHITECTURES["sm_120"]).path == tools[0]
    assert "TRITON_PTXAS_BLACKWELL_PATH" not in os.environ
    assert settle_assembler.__wrapped__(GB10).knows and os.environ["TRITON_PTXAS_BLACKWELL_PATH"] == tools[1]


def test_the_users_choice_of_ptxas_is_kept(tools):
    os.environ["TRITON_PTXAS_BLACKWELL_PATH"] = tools[0]
    assert not settle_assembler.__wrapped__(GB10).knows
    assert os.environ["TRITON_PTXAS_BLACKWELL_PATH"] == tools[0]


def test_tritons_real_ptxas_knows_the_h100():
    assert settle_assembler(H100.arch).knows


@pytest.mark.parametrize(
    ("percent", "pids", "words"),
    [(0, [os.getpid()], None), (None, [], None), (87, [], "87% busy"), (0, [41], "server (pid 41)")],
    ids=["only-us", "not-supported", "at-work", "held"],
)
def test_a_busy_gpu(percent, pids, words, monkeypatch):
    def utilisation(handle):
        if percent is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(gpu=percent)

    for name, answer in {
        "nvmlInit": int,
        "nvmlShutdown": int,
        "nvmlDeviceGetHandleByIndex": int,
        "nvmlDeviceGetUtilizationRates": utilisation,
        "nvmlDeviceGetComputeRunningProcesses": lambda handle: [SimpleNamespace(pid=pid) for pid in pids],
        "nvmlSystemGetProcessName": lambda pid: "/bin/server",
    }.items():
        monkeypatch.setattr(pynvml, name, answer)
    busy = machine.why_busy(replace(H100, index=0))
    assert busy is None if words is None else words in busy


def test_a_gpu_that_shares_the_hosts_memory_has_what_the_host_has_free(monkeypatch):
    monkeypatch.setattr(os, "sysconf", {"SC_AVPHYS_PAGES": 1000, "SC_PAGE_SIZE": 4096}.get)
    assert machine.free_bytes(replace(H100, name="NVIDIA GB10", index=0)) == 4_096_000


def test_unlike_gpus_are_grouped_and_each_kind_is_planned_its_own_file(monkeypatch, run):
    gpus = [
        replace(devices.named(name), index=at) for at, name in enumerate(["NVIDIA H200", "NVIDIA L4", "NVIDIA H200"])
    ]
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(devices, "gpu", gpus.__getitem__)
    assert devices.select_kinds("all") == [[gpus[0], gpus[2]], [gpus[1]]]
    assert devices.select_kinds("cuda:2, cuda:0") == [[gpus[2], gpus[0]]]
    with pytest.raises(InputError, match="each GPU once"):
        devices.select_kinds("cuda:1,cuda:1")
    printed = run("moe --device all --dry-run")[1]
    assert printed.count("device=NVIDIA_H200.json") == printed.count("device=NVIDIA_L4.json") == 1


def test_doctor_names_the_versions_and_the_folders(run, home):
    code, printed, _ = run("doctor")
    assert code == 0 and f"torch {torch.__version__}" in printed and str(home) in printed
    assert printed.count("The plugin for") == sum(map(bool, map(installed_version, ENGINES)))
    assert "Did you mean sm_121?" in run("doctor --arch sm121")[2]
