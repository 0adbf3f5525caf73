"""The operations, the engines and their further kernels. Commands find them here, so a new one is one line."""

from autotune.attention.operation import MLA, Decode, SparseMLA, Varlen
from autotune.engines.engine import Engine
from autotune.engines.host import Host
from autotune.engines.kernel import EngineKernel
from autotune.engines.sglang.engine import SGLANG
from autotune.engines.transformers.host import TRANSFORMERS
from autotune.engines.vllm.engine import VLLM
from autotune.gemm.kernel import Gemm
from autotune.mamba.kernel import Mamba
from autotune.moe.operation import MoE
from autotune.operation import Operation

OPERATIONS: dict[str, Operation] = {each.name: each for each in (MoE(), Decode(), MLA(), SparseMLA(), Varlen())}
ENGINES: dict[str, Engine] = {each.name: each for each in (VLLM, SGLANG)}
ENGINE_KERNELS: dict[str, EngineKernel] = {each.name: each for each in (Mamba(), Gemm())}
HOSTS: dict[str, Host] = {**ENGINES, TRANSFORMERS.name: TRANSFORMERS}
