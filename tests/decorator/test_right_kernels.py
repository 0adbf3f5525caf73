"""A program that works under `triton.autotune` works under ours."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from multiprocessing import get_context

import pytest
import torch
import triton
import triton.language as tl

import autotune
from autotune.compat.tuner import wall_clock
from autotune.decorator import tuner
from tests.decorator.kernels import configs, double, grid, launch, numbers
from tests.support import DEVICE, HERE, cli, python, user_environment

BLOCKS = [triton.Config({"BLOCK": block}) for block in (32, 64, 128)]
INTERPRET = {"TRITON_INTERPRET": str(int(DEVICE.is_interpreter))}


def test_a_warm_up_on_zeros_matches_its_reference_and_proves_nothing(home):
    x, out = torch.zeros(200, device=HERE), torch.zeros(200, device=HERE)
    autotune.autotune(configs(), ["n"], reference=lambda x: 2 * x)(double)[grid](x, out, 200)
    assert not out.any() and not list(home.glob("*.json"))


def test_a_reference_takes_two_names_of_one_tensor_for_one_output(home):
    x = numbers()
    autotune.autotune(configs(), ["n"], reference=lambda x: 2 * x)(double)[grid](x, x, 200)
    assert torch.equal(x, 2 * numbers()) and list(home.glob("*.json"))


@triton.jit
def advect(position, field, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    here = tl.load(position + at, mask=at < n, other=0.0)
    tl.store(position + at, here + tl.load(field + here.to(tl.int32)), mask=at < n)


def twice(call, quantiles):
    call()
    call()
    return 1.0


@pytest.mark.parametrize(("speed", "options"), [(1.0, {}), (1.5e9, {"restore_value": ["position"], "do_bench": twice})])
def test_floats_that_are_indices_never_get_values_that_the_program_would_not_give_them(speed, options, home):
    start = torch.arange(1.0, 101, device=HERE)
    field, position = speed * (torch.arange(128, device=HERE) % 2), start.clone()
    autotune.autotune(BLOCKS, ["n"], **options)(advect)[grid](position, field, 100)
    assert torch.equal(position, start + field[1:101]) and list(home.glob("*.json"))


@triton.jit
def sampler(x, grid, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + tl.load(grid + at, mask=at < n, other=0)), mask=at < n)


def test_an_argument_may_be_named_grid(home, caplog):
    x, places, out = numbers(), torch.arange(199, -1, -1, device=HERE), numbers()
    autotune.autotune(BLOCKS, ["n"])(sampler)[grid](x, places, out, 200)
    assert torch.equal(out, x.flip(0)) and list(home.glob("*.json")) and not caplog.text


@triton.jit
def from_starts(x, out, starts, n, BLOCK: tl.constexpr):
    at = tl.load(starts + tl.program_id(0)) + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) + 1, mask=at < n)


def test_a_call_whose_grid_function_fills_a_table_goes_to_tritons_tuner(home, caplog):
    def filling(meta):
        starts[: 256 // meta["BLOCK"]] = torch.arange(0, 256, meta["BLOCK"])
        return (256 // meta["BLOCK"],)

    x, out, starts = numbers(256), torch.zeros(256, device=HERE), torch.zeros(8, dtype=torch.int32, device=HERE)
    autotune.autotune(BLOCKS, ["n"])(from_starts)[filling](x, out, starts, 256)
    assert torch.equal(out, x + 1) and not list(home.glob("*.json"))
    assert ["prepares starts for each config" in line for line in caplog.messages] == [True]


@triton.jit
def from_afar(first, table, out, n, BLOCK: tl.constexpr, IS_ADDRESS: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(table).to(tl.pointer_type(tl.float32)) if IS_ADDRESS else first + tl.load(table) + (1 << 50)
    tl.store(out + at, tl.load(source + at, mask=at < n), mask=at < n)


@pytest.mark.parametrize("is_address", [True, False], ids=["an address beside -1", "a distance from a base"])
def test_a_kernel_that_reaches_beyond_its_arguments_goes_to_tritons_tuner(is_address, home, caplog):
    first, far, out = numbers(4), numbers(1 << 24), torch.zeros(200, device=HERE)
    entry = far.data_ptr() if is_address else (far.data_ptr() - first.data_ptr()) // 4 - (1 << 50)
    table = torch.tensor([entry, -1], device=HERE)
    autotune.autotune(BLOCKS[:2], ["n"])(from_afar)[grid](first, table, out, 200, IS_ADDRESS=is_address)
    assert torch.equal(out, far[:200]) and "Mend" not in caplog.text and len(caplog.messages) <= 1


def test_a_stored_winner_leaves_the_timings_that_triton_does():
    for _ in range(2):
        assert launch(kernel := autotune.autotune(configs(), ["n"])(double))
        assert kernel.configs_timings.keys() == set(configs())
        assert min(kernel.configs_timings, key=kernel.configs_timings.get) == kernel.best_config or HERE != "cpu"


def rank(barrier):
    def together(call, quantiles):
        barrier.wait(100)
        return wall_clock(call, quantiles)

    sys.exit(not launch(autotune.autotune(configs(), ["n"], do_bench=together)(double)) or barrier.broken)


@pytest.mark.slow
def test_ranks_whose_do_bench_waits_at_a_barrier_both_end():
    program = (
        "from multiprocessing import get_context; from tests.decorator.test_right_kernels import rank;"
        "spawning = get_context('spawn'); barrier = spawning.Barrier(2);"
        "ranks = [spawning.Process(target=rank, args=[barrier]) for _ in range(2)];"
        "[each.start() for each in ranks]; print([each.join() or each.exitcode for each in ranks])"
    )
    assert python("-c", program, **INTERPRET).stdout == "[0, 0]\n"


def fork_while_tuning():
    def tuning():
        with tuner._lock:
            is_holding.set()
            is_done.wait()

    is_holding, is_done = threading.Event(), threading.Event()
    threading.Thread(target=tuning).start()
    is_holding.wait()
    child = get_context("fork").Process(target=lambda: os._exit(not tuner._lock.acquire(timeout=5)))
    child.start()
    child.join()
    is_done.set()
    return child.exitcode


@pytest.mark.slow
def test_a_child_that_is_forked_while_another_thread_tunes_can_tune():
    """It needs a process of its own: other tests map so much memory into this one that it may fail to fork."""
    program = "from tests.decorator.test_right_kernels import *; print(fork_while_tuning())"
    assert python("-c", program, **INTERPRET).stdout == "0\n"


@pytest.mark.parametrize("error", [TimeoutError, ValueError])
def test_what_a_signal_handler_raises_reaches_the_program(error, monkeypatch):
    def handler(number, frame):
        raise error("the program's own")

    before = signal.signal(signal.SIGUSR1, handler)
    monkeypatch.setattr("autotune.decorator.job.Job.save", lambda *job: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(error, match="the program's own"):
        launch(autotune.autotune(configs(), ["n"])(double))
    assert signal.signal(signal.SIGUSR1, before) is handler


def test_the_tensors_of_a_killed_program_are_gone_after_the_next_tuning(tmp_path, monkeypatch):
    program = (
        "import os, autotune; from tests.decorator.kernels import *; from autotune.decorator.contest import Contest;"
        "Contest.vote = lambda self: os.kill(os.getpid(), 15); launch(autotune.autotune(configs(), ['n'])(double))"
    )
    (temporary := tmp_path / "temporary").mkdir()
    assert python("-c", program, TMPDIR=str(temporary), **INTERPRET).returncode == -15
    assert list(temporary.glob("*/memory-0"))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    assert launch(autotune.autotune(configs(), ["n"])(double)) and not list(temporary.glob("autotune-*"))


def test_a_program_may_have_a_module_of_its_own_under_our_name(tmp_path):
    (tmp_path / "autotune.py").write_text("import triton\nMARK = 'its own'")
    (tmp_path / "main.py").write_text("from autotune import MARK\nprint(MARK)")
    ran = cli("run", "--", sys.executable, tmp_path / "main.py")
    assert ran.stdout == "its own\n" and "stay Triton's" in ran.stderr


def test_a_signal_that_the_caller_ignores_stays_ignored():
    line = f"trap '' TERM; {sys.executable} -m autotune run -- sh -c 'kill -TERM $$; echo alive'"
    assert subprocess.run(["sh", "-c", line], env=user_environment(), capture_output=True).stdout == b"alive\n"
