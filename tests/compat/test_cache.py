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
