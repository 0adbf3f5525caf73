"""The variables through which `autotune run` and the user steer tuned kernels. Importing this costs nothing."""

import os
import time

RUN = "AUTOTUNE_RUN"  # "serve", "tune" or "retune"
OUT = "AUTOTUNE_RUN_OUT"
STARTED = "AUTOTUNE_RUN_STARTED"  # in nanoseconds; it also names the run
ONLINE = "AUTOTUNE_ONLINE"
JOBS = "AUTOTUNE_JOBS"
TIMEOUT = "AUTOTUNE_TIMEOUT"
TRACER = "torch._higher_order_ops.triton_kernel_wrap"  # the module through which torch.compile meets a kernel


def mode() -> str:
    return os.environ.get(RUN, "")


def is_online() -> bool:
    return os.environ.get(ONLINE, "").strip().lower() not in ("0", "false", "off", "no")


_imported = time.time_ns()


def run_started() -> int:
    """Returns when `autotune run` started the program, or else when this process began to use us."""
    given = os.environ.get(STARTED, "")
    return int(given) if given.isdecimal() else _imported
