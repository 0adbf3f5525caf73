"""Keeps the GPU waiting, for which torch has only a private function."""

import torch

_FASTEST_CLOCK_HZ = 3e9


def stall(seconds: float) -> None:
    """Queues a kernel that only waits, for at least this long, on the current stream. It returns at once."""
    torch.cuda._sleep(int(seconds * _FASTEST_CLOCK_HZ))
