"""Lists the operations, the engines, and the engines' own kernels. Commands find them here."""

from typing import Any

from autotune.activation.operation import ACTIVATE
from autotune.attention.operation import DECODE, MLA, SPARSE_MLA, VARLEN
from autotune.delta.operation import DELTA
from autotune.engines.engine import Engine
from autotune.engines.sglang.engine import SGLANG
from autotune.engines.transformers.host import TRANSFORMERS
from autotune.engines.tuned.gemm.kernel import TunedGemm
from autotune.engines.tuned.kernel import TunedKernel
from autotune.engines.tuned.mamba.kernel import TunedMamba
from autotune.engines.tuned.moe.kernel import TunedMoE
from autotune.engines.vllm.engine import VLLM
from autotune.moe.operation import MOE
from autotune.norm.operation import NORM
from autotune.operation import Operation
from autotune.planning.host import Host
from autotune.projection.operation import LINEAR
from autotune.rotary.operation import ROPE
from autotune.routing.operation import ROUTE

OPERATIONS: dict[str, Operation[Any, Any]] = {
    each.name: each for each in (MOE, DECODE, MLA, SPARSE_MLA, VARLEN, LINEAR, NORM, ROPE, ROUTE, ACTIVATE, DELTA)
}
ENGINES: dict[str, Engine] = {each.name: each for each in (VLLM, SGLANG)}
HOSTS: dict[str, Host] = {**ENGINES, TRANSFORMERS.name: TRANSFORMERS}
TUNED_KERNELS: dict[str, TunedKernel[Any, Any, Any]] = {
    each.name: each for each in (TunedMoE(), TunedMamba(), TunedGemm())
}
