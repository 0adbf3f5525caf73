"""Lets several ranks of vLLM share one GPU. NCCL refuses that, so they talk over gloo, through the host."""

import os

import torch
from torch import distributed

VARIABLE = "RANKS_SHARE_A_GPU"
_WITHOUT_NCCL = {
    "VLLM_DISABLE_PYNCCL": "1",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_PP_TRANSPORT": "nccl",  # which sends with torch.distributed
}


def gather_rows(communicator, rows, dim=0, sizes=None):
    """vLLM's collectives for unlike counts of rows are NCCL's."""
    if isinstance(rows, list):
        return [gather_rows(communicator, each, dim, sizes) for each in rows]
    gathered = [None] * communicator.world_size
    distributed.all_gather_object(gathered, rows.to("cpu", copy=True), communicator.cpu_group)
    return torch.cat(gathered, dim).to(rows.device)


def scatter_sums(communicator, rows, dim=0, sizes=None, out=None):
    total = gather_rows(communicator, rows[None]).sum(0)
    own = (total.split(sizes, dim) if sizes else total.chunk(communicator.world_size, dim))[communicator.rank_in_group]
    return own if out is None else out.copy_(own)


def _send(rows, *others, theirs=distributed.isend, **named):
    return theirs(rows.cpu(), *others, **named)


class _Received:
    def __init__(self, rows, *others, theirs=distributed.irecv, **named):
        self._rows, self._on_host = rows, torch.empty_like(rows, device="cpu")
        self._work = theirs(self._on_host, *others, **named)

    def wait(self):
        self._work.wait()
        self._rows.copy_(self._on_host)


def share_one_gpu():
    os.environ.update(_WITHOUT_NCCL)
    from vllm.config import ParallelConfig
    from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
    from vllm.platforms import current_platform

    type(current_platform).dist_backend = "gloo"
    ParallelConfig.get_local_gpu_index = lambda *rank, **named: 0
    CudaCommunicator.all_gather = CudaCommunicator.all_gatherv = gather_rows
    CudaCommunicator.reduce_scatter = CudaCommunicator._reduce_scatterv = scatter_sums
    distributed.isend, distributed.irecv = _send, _Received
