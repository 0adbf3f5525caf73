"""`autotune run`, on programs that know nothing of us."""

import signal
import subprocess
import sys

import pytest

import autotune
from tests.support import DEVICE, cli, package_folder, python, user_environment

INTERPRET = {"TRITON_INTERPRET": str(int(DEVICE.is_interpreter))}
PROGRAM = """
import subprocess, sys
import triton
from tests.decorator.kernels import HALF, configs, double, launch

if len(sys.argv) == 1:  # the kernel runs in a child, and nothing is guarded by __main__
    sys.exit(subprocess.call([sys.executable, __file__, "200"]))
kernel = triton.autotune([triton.Config({"BLOCK": 1024, "FAULT": HALF}), *configs(blocks=(8, 16))], ["n"])(double)
print([launch(kernel, int(n)) for n in sys.argv[1:]], "optuna" in sys.modules, "pyarrow" in sys.modules)
"""


def test_it_tunes_in_child_processes_then_serves_and_leaves_the_rest_to_triton(tmp_path, run):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    tuned = cli("run", "--tune", "--", sys.executable, program, **INTERPRET)
    assert tuned.stdout.startswith("[True]") and "1 of 3 configs" in tuned.stderr, tuned.stderr
    served = cli("run", sys.executable, program, 200, 1000, 1000, **INTERPRET)
    assert served.stderr == "" and served.stdout.startswith("[True, ") and served.stdout.endswith("] False False\n")
    assert "False] " in served.stdout or not DEVICE.is_interpreter
    assert autotune.load_trials()["run"].nunique() == 1 and "n=1000" in run("missing")[1]


def test_tuning_leaves_the_programs_main_module_alone(tmp_path):
    (program := tmp_path / "program.py").write_text(f"{PROGRAM}print(sys.modules['__main__'].__file__ == __file__)")
    assert cli("run", "--tune", "--", sys.executable, program, 200, **INTERPRET).stdout.endswith("\nTrue\n")


def test_arguments_streams_signals_and_the_exit_code_are_the_programs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    code = (
        "import signal, sitecustomize, sys; signal.signal(signal.SIGTERM, lambda *_: sys.exit(42)); "
        "print(sys.argv[1:], input(), sitecustomize.MARK, 'torch' in sys.modules, flush=True); signal.pause()"
    )
    words = ["--tune", "--batch-size", "1", "2", "a b", "--", "$x"]
    environment = user_environment()
    environment["PYTHONPATH"] += f":{tmp_path}"
    command = [sys.executable, "-m", "autotune", "run", "--", sys.executable, "-c", code, *words]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as ran:
        print("typed", file=ran.stdin, flush=True)
        line = ran.stdout.readline()
        ran.send_signal(signal.SIGTERM)
    assert line == f"{words} typed theirs False\n" and ran.returncode == 42


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-- absent.py", "python absent.py"),
        ("--jobs 0 -- x", "--jobs 0"),
        ("--timeout x -- x", "--timeout"),
        ("''", ""),
    ],
)
def test_bad_input(line, words):
    ran = subprocess.run(
        f"{sys.executable} -m autotune run {line}", shell=True, env=user_environment(), capture_output=True, text=True
    )
    assert ran.returncode == 2 and ran.stderr.startswith("error: ") and words in ran.stderr


NOTEBOOK = """
from IPython.core.interactiveshell import InteractiveShell

for cell in (
    "import torch, triton, autotune\\nimport triton.language as tl\\nfrom tests.decorator.kernels import *",
    "@triton.jit\\ndef twice(values):\\n    return 2 * values",
    '''
@autotune.autotune(configs(2), ["n"])
@triton.jit
def kernel(x, out, n, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, twice(tl.load(x + at, mask=at < n)) + FAULT, mask=at < n)
''',
    "print(launch(kernel))",
):
    InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()
"""


def test_a_notebooks_kernel_is_tuned_in_a_worker(home, tmp_path):
    package_folder("IPython")
    ran = python("-c", NOTEBOOK, IPYTHONDIR=str(tmp_path), **INTERPRET)
    assert ran.stdout == "True\n" and "1 of 4" in ran.stderr and "in this process" not in ran.stderr, ran.stderr
    assert [file.name.split(",")[1] for file in home.glob("*.json")] == ["kernel=notebook.kernel"]
