"""bf16 and fp16 weights, which have no scales."""

from typing import Any

import torch
from torch import Tensor

from autotune.errors import InputError
from autotune.moe.formats.base import Block, WeightFormat, normal_weights
from autotune.moe.shape import MoEShape
from autotune.runtime.checks import DTYPES
from autotune.target import Site


class Half(WeightFormat):
    @property
    def _dtype(self) -> torch.dtype:
        return DTYPES[self.name]

    @property
    def engine_name(self) -> None:
        return None

    @property
    def tolerance(self) -> float:
        return 0.002 if self._dtype == torch.float16 else 0.01

    def settle(self, problem: MoEShape) -> dict[str, Any]:
        if problem.input_dtype not in (None, self.name):
            raise InputError(f"With --dtype {self.name} the inputs are {self.name} too. Drop --input-dtype.")
        return {**super().settle(problem), "input_dtype": None}

    def input_dtype(self, problem: MoEShape) -> torch.dtype:
        return self._dtype

    def takes(self, w1: Tensor, x: Tensor) -> bool:
        return w1.dtype == x.dtype == self._dtype

    def seeded(
        self, problem: MoEShape, shape: tuple[int, int, int], block: Block, site: Site, label: str
    ) -> tuple[Tensor, None]:
        return normal_weights(shape, self._dtype, shape[2] ** -0.5, 6.0, site, site.generator(label)), None
