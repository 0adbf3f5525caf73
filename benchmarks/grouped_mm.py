"""The MoE layer from PyTorch's own grouped product: a back end that has no configs."""

import torch
from torch import Tensor

from autotune import Config, Device
from autotune.backend import Backend
from autotune.moe.arguments import MoEArguments
from autotune.moe.reference import Numerics


class GroupedMM(Backend):
    """It takes bf16 weights and SiLU."""

    def numerics(self, config: Config) -> Numerics:
        return Numerics(rounds_between=True)

    def launch(self, loaded: MoEArguments, config: Config, device: Device) -> Tensor:
        ids = loaded.topk_ids
        experts, order = ids.flatten().sort()
        bounds = torch.arange(len(loaded.w1), dtype=experts.dtype, device=experts.device)
        ends = torch.searchsorted(experts, bounds, right=True, out_int32=True)
        gate, up = torch._grouped_mm(loaded.x[order // ids.shape[1]], loaded.w1.mT, ends).chunk(2, 1)
        rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, loaded.w2.mT, ends)
        rows = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, ids.shape)
        return (loaded.topk_weights.to(rows.dtype)[:, None] @ rows)[:, 0]
