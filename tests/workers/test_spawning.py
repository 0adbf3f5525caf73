"""Children that start before the command has imported torch."""

import os

import psutil

from autotune.workers.spawning import started_early
from autotune.workers.supervisor import Call, Supervised, wait_for_any
from tests.support import python


class Witness:
    def look(self):
        return os.getpid(), os.environ.get("SET_LATER")

    def is_spent(self):
        return False


def look(interpret):
    child = Supervised(Witness, (), {"TRITON_INTERPRET": interpret})
    child.submit(Call("look", (), 60))
    while not (ended := child.poll()):
        wait_for_any([child], 1)
    child.stop()
    return ended[0][1]


def test_an_early_child_serves_unless_it_must_interpret_and_none_is_left_over(monkeypatch):
    others = set(psutil.Process().children())
    with started_early(2):
        early = {child.pid for child in set(psutil.Process().children()) - others}
        monkeypatch.setenv("SET_LATER", "yes")
        assert look("1")[0] not in early
        pid, value = look("0")
        assert pid in early and value == "yes"
    assert len(early) == 2 and not any(map(psutil.pid_exists, early))


def test_starting_them_needs_no_torch_and_tuning_no_compiler_of_torchs():
    ran = python(
        "-c",
        "import sys, autotune.cli, autotune.device, autotune.workers.spawning; print('torch' in sys.modules);"
        "import autotune.cli.tuning, autotune.cli.operations; print('torch._dynamo' in sys.modules)",
    )
    assert ran.stdout.split() == ["False", "False"], ran.stderr
