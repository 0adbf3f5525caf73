"""vLLM's own layers, built one at a time as a server of one GPU builds them, for `autotune compare`."""

import os
from collections.abc import Sequence
from typing import Any

os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

from autotune.backend import Backend
from autotune.engines.choosing import Switch
from autotune.engines.engine import Lineup
from autotune.engines.vllm.engine import VLLM
from autotune.engines.vllm.layers import attention, moe, sparse
from autotune.errors import AutotuneError
from autotune.problem import Problem
from autotune.store.comparisons import OURS, ROUTED

_MODULES = {"moe": moe, "decode": attention, "mla": attention, "sparse-mla": sparse, "varlen": attention}


def lineup(problem: Problem) -> Lineup:
    return _MODULES[problem.op].lineup(problem)


def backend(problem: Any, timed_kinds: Sequence[str], name: str, flag: str = "") -> Backend:
    """A process that has built ours keeps the plugin, and so can build no other."""
    if name in (OURS, ROUTED):
        if reason := VLLM.plugin_obstacle():
            raise AutotuneError(reason)
        from autotune.engines.vllm.plugin import hooks

        hooks.install(Switch(forced=frozenset(VLLM.plugged)))
    return _MODULES[problem.op].Layer(problem, timed_kinds, name, flag)
