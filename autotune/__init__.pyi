from .activation.op import activate
from .activation.problem import ActivateProblem
from .analysis.trials import load_trials
from .attention.op import decode_attention, mla_decode, sparse_mla, varlen_attention
from .attention.problem import DecodeProblem, MLAProblem, SparseMLAProblem, VarlenProblem
from .attention.sparse import SparseMLATarget
from .attention.target import AttentionTarget
from .decorator.tuner import autotune
from .delta.op import gated_delta_step
from .delta.problem import DeltaProblem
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
from .norm.op import rms_norm
from .norm.problem import NormProblem
from .problem import Config, Problem, one_of
from .projection.op import linear, norm_linear
from .projection.problem import LinearProblem
from .rotary.op import rope_and_cache
from .rotary.problem import RopeProblem
from .routing.op import route
from .routing.problem import RouteProblem
from .runtime.configs import lookup
from .runtime.serving import reload
from .runtime.warmup import warmup
from .search.tune import tune
from .target import Case, Cost, Expected, Site, Target

__version__: str
