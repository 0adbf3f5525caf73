"""Finds the GPUs for a run, on this machine or in a Ray cluster."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from autotune import device as devices
from autotune.log import log
from autotune.workers.group import LocalGroup, WorkerGroup


@contextmanager
def worker_groups(device: str, ray: str | None) -> Iterator[Sequence[WorkerGroup]]:
    """Yields a group for each kind of GPU among those that `--device` names, or in the cluster that `--ray` does."""
    with ExitStack() as stack:
        found: Sequence[WorkerGroup]
        if ray is None:
            found = [LocalGroup(gpus) for gpus in devices.select_kinds(device)]
        else:
            from autotune.workers.cluster import cluster_groups

            found = stack.enter_context(cluster_groups(ray, device))
        for group in found:
            for caution in group.cautions():
                log.warning("warning: %s", caution)
        yield found
