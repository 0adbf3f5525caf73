from .analysis.trials import load_trials
from .attention.op import decode_attention, mla_decode, sparse_mla, varlen_attention
from .attention.problem import DecodeProblem, MLAProblem, SparseMLAProblem, VarlenProblem
from .attention.sparse import SparseMLATarget
from .attention.target import AttentionTarget
from .decorator.tuner import autotune
from .device import Device
from .engines.transformers.enabling import enable_transformers
from .engines.transformers.routing import record_routing
from .engines.tuned.moe.sglang import SglangProblem
from .engines.tuned.moe.target import EngineTarget
from .engines.tuned.moe.vllm import VllmProblem
from .errors import AutotuneError, InputError
from .moe.activations import Activation
from .moe.experts import Experts
from .moe.op import fused_moe
from .moe.problem import MoEProblem
from .moe.target import MoETarget
from .problem import Config, Problem, one_of
from .runtime.configs import lookup
from .runtime.serving import reload
from .runtime.warmup import warmup
from .search.tune import tune
from .target import Case, Cost, Expected, Site, Target

__version__: str
