"""Lets Triton find compiled kernels in other folders, which it only reads.

vLLM points Triton at a cache of its own for each model. What we have compiled would then be compiled again.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from triton import knobs
from triton.runtime.cache import FileCacheManager

from autotune.store import folders


def usual_folder() -> Path:
    """Returns where Triton keeps its kernels unless a variable names another folder."""
    return Path(knobs.cache.get_triton_dir("cache"))


class _ReadingThrough(FileCacheManager):
    def _elsewhere(self, filename: str) -> Path | None:
        places = (*(folder / folders.KERNELS for folder in folders.search_path()), usual_folder())
        return next(filter(os.path.exists, (place / self.key / filename for place in places)), None)

    def get_file(self, filename: str) -> str | None:
        found = super().get_file(filename) or self._elsewhere(filename)
        return str(found) if found else None

    def get_group(self, filename: str) -> dict[str, str] | None:
        """A group lists a kernel's files by their whole paths, which no longer hold once its folder has moved."""
        if (own := super().get_group(filename)) or not (group := self._elsewhere(f"__grp__{filename}")):
            return own
        paths = {name: group.with_name(name) for name in json.loads(group.read_bytes()).get("child_paths", ())}
        return {name: str(path) for name, path in paths.items()} if all(map(os.path.exists, paths.values())) else None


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
