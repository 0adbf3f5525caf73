"""`autotune.lookup`."""

import torch

from autotune.device import Device
from autotune.errors import InputError
from autotune.problem import Config, Problem
from autotune.runtime import serving


def lookup(problem: Problem, bucket: int, device: Device | torch.device | str | None = None) -> Config:
    """Returns the config that would be served for this many tokens (or requests), by default on the current GPU."""
    if not isinstance(problem, Problem):
        raise InputError(f"problem is a {type(problem).__name__}. Give a problem, such as autotune.MoEProblem(...).")
    if torch.compiler.is_dynamo_compiling():
        from autotune.runtime.tracing import traced_lookup

        return traced_lookup(problem, bucket, device)
    return serving.lookup_now(problem, bucket, device)
