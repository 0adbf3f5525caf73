"""Lets Triton find compiled kernels in a second folder, which it only reads.

vLLM points Triton at a cache of its own for each model. What tuning has compiled would then be compiled again.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from triton import knobs
from triton.runtime.cache import FileCacheManager


def usual_folder() -> Path:
    """Returns where Triton keeps its kernels unless a variable names another folder."""
    return Path(knobs.cache.get_triton_dir("cache"))


class _ReadingThrough(FileCacheManager):
    def _usual(self) -> FileCacheManager:
        usual = object.__new__(FileCacheManager)  # Its constructor would make the folder.
        usual.cache_dir = str(usual_folder() / self.key)
        return usual

    def get_file(self, filename: str) -> str | None:
        return super().get_file(filename) or self._usual().get_file(filename)

    def get_group(self, filename: str) -> dict[str, str] | None:
        return super().get_group(filename) or self._usual().get_group(filename)


@contextmanager
def reading_the_usual_cache() -> Iterator[None]:
    """A cache manager that the user has set is kept."""
    if knobs.cache.manager_class is not None:
        yield
        return
    knobs.cache.manager_class = _ReadingThrough
    try:
        yield
    finally:
        del knobs.cache.manager_class
