import pytest

from autotune.engines.interfaces import Need, first_changed


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("some_engine.whole:run", None),
        ("some_engine.whole:walk", "has changed: some_engine.whole.walk cannot be found"),
        ("some_engine.moved:run", "has changed: some_engine.moved.run cannot be found"),
        ("some_engine.needy:run", "needy cannot be imported (ModuleNotFoundError: No module named 'some_kernels')"),
    ],
)
def test_a_missing_package_is_told_from_a_changed_interface(name, said, tmp_path, monkeypatch):
    (package := tmp_path / "some_engine").mkdir()
    (package / "whole.py").write_text("def run(): ...\n")
    (package / "needy.py").write_text("import some_kernels\n")
    monkeypatch.syspath_prepend(tmp_path)
    found = first_changed([Need(name)])
    assert found is None if said is None else said in found
