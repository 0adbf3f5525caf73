import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from autotune import device as devices
from autotune.registry import ENGINES
from autotune.store import choices, schema
from autotune.store.comparisons import OURS, Comparison, Row
from autotune.store.loader import Loader
from autotune.target import Site

ROOT = Path(__file__).parents[1]
DEVICE = devices.select()
HERE = torch.device(DEVICE.torch_name)
H100 = devices.named("NVIDIA H100 80GB HBM3")


def shared(name):
    """Outside files, which are not ours to ship."""
    if not (path := ROOT.parent / "shared" / name).exists():
        pytest.skip(f"needs ../shared/{name}, which is absent")
    return path


def package_folder(name):
    if (found := find_spec(name)) is None:
        pytest.skip(f"needs {name}, which is not installed")
    return Path(found.origin).parent


def site(seed=0):
    return Site(DEVICE, HERE, seed)


def user_environment(**extra):
    """As a user's shell has it: the interpreter is not switched on, and no earlier test has silenced vLLM."""
    ours = "TRITON_INTERPRET", "VLLM_LOGGING_LEVEL"
    environment = {name: value for name, value in os.environ.items() if name not in ours}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**environment, "PYTHONPATH": path, **extra}


def python(*args, **environment):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, env=user_environment(**environment), capture_output=True, text=True, timeout=1500)


def passes_apart(module):
    """Runs a file of tests that change an engine's classes, which those of this process must not see."""
    interpret = str(int(DEVICE.is_interpreter))
    ran = python("-m", "pytest", "-q", "--tb=short", ROOT / "tests" / module, TRITON_INTERPRET=interpret)
    assert ran.returncode == 0, ran.stdout[-12000:]


def cli(*args, **environment):
    return python("-m", "autotune", *args, **environment)


def store(folder, problem, configs, device=DEVICE, **provenance):
    """Write a config file, as a tuning run would."""
    folder.mkdir(parents=True, exist_ok=True)
    origin = schema.Provenance(**{"kernel": problem.kernel_version, **provenance})
    entries = {
        bucket: schema.Entry(config.to_dict(), 1.0, 0.0, 2.0, None, origin) for bucket, config in configs.items()
    }
    return schema.merge(folder, problem, device.name, entries)[0]


def store_choice(folder, problem, default, ours_us, engine="vllm", alternating=None, **software):
    """Write a comparison with today's configs, in which the default took 10 us and ours what is given by bucket."""
    loader = Loader(problem, DEVICE)
    at_each_kind = lambda time: dict.fromkeys(("a", *problem.told_kinds), (time, 0))  # noqa: E731
    rows = {
        bucket: Row(loader.serve(bucket).config.to_dict(), True, {default: at_each_kind(10), OURS: at_each_kind(time)})
        for bucket, time in ours_us.items()
    }
    made_with = replace(ENGINES[engine].software(problem), **software)
    comparison = Comparison(made_with, "2026-01-01", default, {default: "--flag x"}, alternating or [default], {}, rows)
    return choices.write(folder, problem, DEVICE.name, comparison)[0]


def large(problems):
    """Returns the experts and the attention of a plan. `decode_step/test_plans.py` has its short launches."""
    return [each for each in problems if each["op"] not in ("linear", "norm", "rope", "route", "activate", "delta")]
