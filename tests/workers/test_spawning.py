"""Children that start before the command has imported torch, and those that are forked."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from autotune.errors import MachineError
from autotune.workers.spawning import TUNING, forking_for_tuning, started_early
from autotune.workers.supervisor import Call, Supervised, call_all
from tests.search.test_faults import is_gone, wait_until
from tests.support import python


class Witness:
    def look(self):
        return os.getpid(), os.environ.get("SET_LATER")

    def has_torch_with_no_gpu_in_use(self):
        return "torch" in sys.modules and not sys.modules["torch"].cuda._is_in_bad_fork()

    def start_a_program(self):
        return subprocess.Popen(["sleep", "600"]).pid

    def crash(self):
        print("its last words", flush=True)
        os.kill(os.getpid(), signal.SIGSEGV)

    def is_spent(self):
        return False


def ask(child, method):
    return call_all({child: Call(method, (), 60)})[child]


def look(interpret):
    child = Supervised(Witness, (), {"TRITON_INTERPRET": interpret})
    try:
        return ask(child, "look")
    finally:
        child.stop()


def test_an_early_child_serves_unless_it_must_interpret_and_none_is_left_over(monkeypatch):
    others = set(psutil.Process().children())
    with started_early(2, TUNING, (), {}):
        early = {child.pid for child in set(psutil.Process().children()) - others}
        monkeypatch.setenv("SET_LATER", "yes")
        assert look("1")[0] not in early
        pid, value = look("0")
        assert pid in early and value == "yes"
    assert len(early) == 2 and not any(map(psutil.pid_exists, early))


def test_a_forked_child_is_replaced_stopped_and_missed_like_any_other(monkeypatch):
    others = set(psutil.Process().children())
    with forking_for_tuning():
        (server,) = set(psutil.Process().children()) - others
        monkeypatch.setenv("SET_LATER", "yes")
        child = Supervised(Witness, (), {"TRITON_INTERPRET": "0"})
        assert ask(child, "crash").cause == "the process died of SIGSEGV: its last words"
        pid, value = ask(child, "look")
        assert psutil.Process(pid).parent() == server and value == "yes"
        assert ask(child, "has_torch_with_no_gpu_in_use")
        program = psutil.Process(ask(child, "start_a_program"))
        child.stop()
        assert not psutil.pid_exists(pid)
        wait_until(lambda: is_gone(program))

        child = Supervised(Witness, (), {"TRITON_INTERPRET": "0"})
        orphan = psutil.Process(ask(child, "look")[0])
        server.kill()
        wait_until(lambda: is_gone(orphan))
        with pytest.raises(MachineError, match="was killed"):
            ask(child, "look")
        with pytest.raises(MachineError, match="was killed"):
            look("0")
    assert set(psutil.Process().children()) == others


def test_starting_them_needs_no_torch_and_tuning_no_compiler_of_torchs():
    ran = python(
        "-c",
        "import sys, autotune.cli, autotune.device, autotune.workers.spawning; print('torch' in sys.modules);"
        "import autotune.cli.tuning, autotune.cli.operations; print('torch._dynamo' in sys.modules)",
    )
    assert ran.stdout.split() == ["False", "False"], ran.stderr
