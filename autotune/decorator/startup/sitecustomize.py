"""`autotune run` puts this folder on PYTHONPATH, so that Python runs this file as each of its processes starts.

It waits for Triton to be imported, which a process that never does so does not pay for.
"""

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType


def _tuner() -> ModuleType:
    return importlib.import_module("autotune.decorator.tuner")


def _is_importable() -> bool:
    """The program may have a module of its own under our name. So we import nothing before it imports Triton."""
    spec = importlib.util.find_spec("autotune")
    if spec and spec.origin and os.path.isdir(os.path.join(os.path.dirname(spec.origin), "decorator", "startup")):
        return True
    why = f"{spec.origin} has its name" if spec else f"it is not installed for {sys.executable}"
    print(f"autotune: {why}, so that program's kernels stay Triton's.", file=sys.stderr)
    return False


def _take_over(triton: ModuleType) -> None:
    if _is_importable():
        import wrapt

        from autotune.compat.takeover import replace_run
        from autotune.decorator import modes

        replace_run(triton, lambda: _tuner().run)
        wrapt.register_post_import_hook(lambda module: _tuner().watch_the_compiler(), modes.TRACER)


def _start() -> None:
    if importlib.util.find_spec("wrapt"):
        import wrapt

        wrapt.register_post_import_hook(_take_over, "triton")
    elif importlib.util.find_spec("triton"):
        _is_importable()


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize")) and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if os.environ.get("AUTOTUNE_RUN"):
        _start()
    _run_the_one_that_this_hides()
