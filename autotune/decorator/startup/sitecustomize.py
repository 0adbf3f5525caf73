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


def _start() -> None:
    try:
        import wrapt

        from autotune.compat.takeover import replace_run
        from autotune.decorator import modes
    except ImportError:
        if importlib.util.find_spec("triton"):
            print(f"autotune: it is not installed for {sys.executable}, whose kernels stay Triton's.", file=sys.stderr)
        return
    if modes.mode():
        wrapt.register_post_import_hook(lambda triton: replace_run(triton, lambda: _tuner().run), "triton")
        wrapt.register_post_import_hook(lambda module: _tuner().watch_the_compiler(), modes.TRACER)


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize")) and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _start()
    _run_the_one_that_this_hides()
