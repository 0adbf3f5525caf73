"""With a GPU the tests run on it; without one, on Triton's interpreter."""

import os
import re
import shlex
import sys
from unittest.mock import patch

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
    torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU, and this machine has none")
    if item.get_closest_marker("interpreter") and HAS_GPU:
        pytest.skip("needs Triton's interpreter; run the tests with TRITON_INTERPRET=1")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI installs further packages only for the tests marked `extra`, so any other that skips would never run."""
    report = yield
    lacks_a_package = report.skipped and re.search("not installed|could not import", str(report.longrepr))
    if lacks_a_package and not item.get_closest_marker("extra"):
        report.outcome = "failed"
        report.longrepr = "This test needs a package that the extra `test` lacks. Mark it with pytest.mark.extra."
    return report


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Each test has a user's folder of its own."""
    import autotune

    monkeypatch.setenv("AUTOTUNE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("AUTOTUNE_CONFIG_DIR", raising=False)
    monkeypatch.setenv("AUTOTUNE_SHIPPED", "0")
    autotune.reload()
    return tmp_path / "home"


@pytest.fixture
def use_triton(monkeypatch):
    def use(series):
        for module in ("store.loader", "store.listing", "audit.config_files", "machine"):
            monkeypatch.setattr(f"autotune.{module}.triton_series", lambda: series)

    return use


@pytest.fixture
def run(monkeypatch, capsys):
    """The command in this process: exit code, stdout, stderr."""
    from autotune import cli

    def run(line):
        monkeypatch.setattr(sys, "argv", ["autotune", *shlex.split(line)])
        monkeypatch.setattr("signal.signal", lambda *args: None)
        with pytest.raises(SystemExit) as exit, patch.dict(os.environ):  # A launch line sets its variables.
            cli.main()
        return exit.value.code, *capsys.readouterr()

    return run
