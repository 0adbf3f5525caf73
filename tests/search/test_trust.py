"""What a run may believe: never the machine's fault of a config, nor a trial of other software."""

import errno
import json
import os
from dataclasses import dataclass
from pathlib import Path

import optuna
import pytest

import autotune
from autotune.errors import InputError, MachineError
from autotune.measure.results import Outcome, Timing
from autotune.search.journal import open_journal, outcome_attributes
from tests.search.broken import Broken, Choice, Doubling, broken

pytestmark = pytest.mark.interpreter


@dataclass(frozen=True)
class Moody(Broken):
    """Files beside its space say how the machine and the software are today."""

    def _says(self, name):
        path = self.space.with_name(name)
        return path.read_text() if path.exists() else None

    @property
    def kernel_name(self):
        return self._says("version")

    def launch(self, inputs, config, device):
        if config.variant and self._says("full") == ("compiling" if inputs.is_meta else "running"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return super().launch(inputs, config, device)


def moody(folder: Path, variants=(1,)):
    return Moody(**vars(broken(folder, ["none"], variants)))


@pytest.mark.slow
def test_a_full_disk_ends_the_run_and_is_held_against_no_config(tmp_path, home):
    target = moody(tmp_path)
    path = autotune.tune(target, buckets=[4]).path
    before = path.read_bytes()
    for when in ("compiling", "running"):
        (tmp_path / "full").write_text(when)
        with pytest.raises(MachineError, match="No space left"):
            autotune.tune(target, buckets=[4])
        assert path.read_bytes() == before
        assert not any("No space" in journal.read_text() for journal in home.rglob("*.journal"))
    (tmp_path / "full").unlink()
    result = autotune.tune(target, buckets=[4])
    assert not result.failures and result.winners[0].config == Choice("none", 1)


@pytest.mark.slow
def test_trials_are_resumed_only_for_the_same_software(tmp_path):
    def stop(progress):
        if progress.phase == "race":
            raise KeyboardInterrupt

    target = moody(tmp_path)
    (tmp_path / "version").write_text("engine 1")
    with pytest.raises(KeyboardInterrupt):
        autotune.tune(target, buckets=[4], progress=stop)
    (tmp_path / "version").write_text("engine 2")
    assert autotune.tune(target, buckets=[4]).resumed == 0
    (tmp_path / "version").write_text("engine 1")
    assert autotune.tune(target, buckets=[4]).resumed == 2


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text.replace('"timings"', '"other"'),
        lambda text: text.replace("12.5", '"fast"'),
        lambda text: text.replace("12.5", "-1"),
        lambda text: text + json.dumps({"op_code": 99, "worker_id": "w"}) + "\n",
        lambda text: text + "[]\n",
    ],
)
def test_an_odd_journal_is_called_damaged_and_is_kept(spoil, tmp_path):
    attributes = outcome_attributes(Outcome(Choice(), {4: Timing(12.5)}))
    with open_journal(tmp_path, "key", "name", Doubling(), [4]) as journal:
        journal.study.add_trial(optuna.trial.create_trial(value=1, user_attrs=attributes))
    journal.path.write_text(spoiled := spoil(journal.path.read_text()))
    with pytest.raises(InputError, match="is damaged"), open_journal(tmp_path, "key", "name", Doubling(), [4]):
        pass
    assert journal.path.read_text() == spoiled
