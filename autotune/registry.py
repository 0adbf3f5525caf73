"""The operations and the engines. Every command finds them here, so a new one needs only its line."""

from autotune.attention.operation import MLA, Decode, Varlen
from autotune.engines.engine import Engine
from autotune.engines.host import Host
from autotune.engines.sglang.engine import SGLANG
from autotune.engines.transformers.host import TRANSFORMERS
from autotune.engines.vllm.engine import VLLM
from autotune.moe.operation import MoE
from autotune.operation import Operation

OPERATIONS: dict[str, Operation] = {each.name: each for each in (MoE(), Decode(), MLA(), Varlen())}
ENGINES: dict[str, Engine] = {each.name: each for each in (VLLM, SGLANG)}
HOSTS: dict[str, Host] = {**ENGINES, TRANSFORMERS.name: TRANSFORMERS}
