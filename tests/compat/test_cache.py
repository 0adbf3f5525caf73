"""Kernels that tuning compiled are found, though an engine has given Triton another cache."""

from triton.runtime.cache import get_cache_manager

from autotune.compat.cache import reading_the_usual_cache


def test_the_usual_cache_is_read_and_the_engines_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_HOME", str(tmp_path))
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    tuned = get_cache_manager("aa")
    group = {"kernel.cubin": tuned.put(b"code", "kernel.cubin")}
    tuned.put_group("kernel.json", group)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "the engine's"))
    with reading_the_usual_cache():
        assert get_cache_manager("aa").get_group("kernel.json") == group
        assert get_cache_manager("bb").get_group("kernel.json") is None
        assert "the engine's" in get_cache_manager("bb").put(b"more", "kernel.cubin")
    assert get_cache_manager("aa").get_group("kernel.json") is None
    assert len(list((tmp_path / ".triton/cache").iterdir())) == 1


def test_an_exports_kernels_are_found_after_its_folder_has_moved(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "export/kernels"))
    exported = get_cache_manager("aa")
    exported.put_group("kernel.json", {"kernel.cubin": exported.put(b"code", "kernel.cubin")})
    monkeypatch.setenv("AUTOTUNE_CONFIG_DIR", str(moved := (tmp_path / "export").rename(tmp_path / "moved")))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "the engine's"))
    with reading_the_usual_cache():
        (found,) = get_cache_manager("aa").get_group("kernel.json").values()
    assert found == str(next(moved.glob("kernels/*/kernel.cubin")))
