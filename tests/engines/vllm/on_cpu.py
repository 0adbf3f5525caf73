"""Has vLLM choose and run its Triton back ends without a GPU, on the interpreter. Import this before vLLM.

Its few CUDA steps are written out in PyTorch. With a GPU, nothing is changed, unless ranks must share it.
"""

import os
from contextlib import contextmanager, suppress
from functools import cache
from types import SimpleNamespace

import torch

from tests.engines.vllm import one_gpu

HAS_GPU = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
ENVIRONMENT |= {"VLLM_USE_FLASHINFER_SAMPLER": "0"}
if not HAS_GPU:  # with no visible device, vLLM takes Triton to be usable
    ENVIRONMENT |= {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}


def write_latents(latents, ropes, cache, slots, *quantisation):
    rows, live = torch.cat([latents, ropes], -1)[: len(slots)], slots >= 0
    cache[slots[live] // cache.shape[1], slots[live] % cache.shape[1]] = rows[live]


def plain_experts(
    self,
    output,
    hidden_states,
    w1,
    w2,
    topk_weights,
    topk_ids,
    activation,
    global_num_experts,
    expert_map,
    a1q_scale,
    a2_scale,
    workspace13,
    workspace2,
    expert_tokens_meta,
    apply_router_weight_on_input,
):
    """In place of vLLM's Triton MoE, whose sort and sum are CUDA. It needs its workspace as that does."""
    assert workspace2.numel() >= topk_ids.numel() * hidden_states.shape[1]
    if expert_map is not None:
        topk_ids = expert_map[topk_ids.long()]
        topk_weights = topk_weights * (topk_ids >= 0)
    gate, up = torch.einsum("th,tkrh->tkr", hidden_states.float(), w1[topk_ids.long()].float()).chunk(2, -1)
    rows = torch.nn.functional.silu(gate) * up * topk_weights[..., None]
    output.copy_(torch.einsum("tkr,tkhr->th", rows, w2[topk_ids.long()].float()))


def plain_fp8(values, scale=None, use_per_token_if_dynamic=False):
    if scale is None:
        scale = values.float().abs().amax(1 if use_per_token_if_dynamic else (0, 1), keepdim=True) / 448
    return (values.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def plain_router(weights, ids, rows, logits, renormalize):
    shares, chosen = (each[:, : ids.shape[1]] for each in logits.float().softmax(1).sort(descending=True, stable=True))
    return weights.copy_(shares / shares.sum(1, keepdim=True) if renormalize else shares), ids.copy_(chosen)


def keep_weight(layer, remove_weight):
    """On a CPU, vLLM would pack a linear layer's weights for oneDNN."""
    layer.cpu_linear = torch.nn.functional.linear


@contextmanager
def suppressing(error):
    with suppress(error):
        yield


@cache
def stand_in_for_cuda():
    os.environ.update(ENVIRONMENT)
    if HAS_GPU:
        if one_gpu.VARIABLE in os.environ:
            one_gpu.share_one_gpu()
        return
    from vllm import _custom_ops
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers import linear, utils
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts, TritonWNA16Experts
    from vllm.model_executor.layers.fused_moe.oracle import fp8, int_wna16, mxfp4, unquantized
    from vllm.model_executor.layers.fused_moe.router import fused_topk_router, router_factory
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    from autotune.compat import kernel_steps  # noqa: F401 (it mends the interpreter, for vLLM's kernels too)
    from autotune.engines.vllm import obstacles
    from autotune.engines.vllm.engine import Vllm
    from autotune.engines.vllm.sparse_mla import hook as sparse_hook

    def backend(asked):
        return AttentionBackendEnum[
            "XPU_MLA_SPARSE" if asked.use_sparse else "TRITON_MLA" if asked.use_mla else "TRITON_ATTN"
        ]

    platform = type(current_platform)
    platform.get_attn_backend_cls = staticmethod(
        lambda selected, attn_selector_config, num_heads: (selected or backend(attn_selector_config)).get_path()
    )
    platform.get_valid_backends = staticmethod(
        lambda gpu, asked, heads: ([SimpleNamespace(backend=backend(asked))], {})
    )
    # So that a 4-bit layer has a default for ours to replace. It cannot run here.
    MarlinExperts.is_supported_config = staticmethod(lambda *layer, **named: (True, None))
    mxfp4._get_priority_backends = lambda *layer: [mxfp4.Mxfp4MoeBackend.MARLIN]
    TritonWNA16Experts.is_supported_config = MarlinExperts.is_supported_config
    int_wna16._get_priority_backends = lambda *layer: [int_wna16.WNA16MoEBackend[name] for name in ("MARLIN", "TRITON")]
    platform.supports_fp8 = TritonExperts._supports_current_device = staticmethod(lambda: True)
    unquantized._get_priority_backends = lambda *layer: [unquantized.UnquantizedMoeBackend.TRITON]
    fp8._get_priority_backends = lambda *layer: [
        fp8.Fp8MoeBackend[name] for name in ("TRITON", "VLLM_CUTLASS", "BATCHED_VLLM_CUTLASS")
    ]
    TritonExperts.apply = plain_experts
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = one_gpu.gather_rows, one_gpu.scatter_sums
    linear.dispatch_unquantized_gemm = lambda backend: utils.default_unquantized_gemm
    utils.dispatch_cpu_unquantized_gemm = keep_weight
    _custom_ops.scaled_fp8_quant = plain_fp8
    router_factory.current_platform = SimpleNamespace(is_cpu=lambda: False)  # A CPU has one class for all routers.
    fused_topk_router.vllm_topk_softmax = plain_router
    # As its last step, that of vLLM 0.35 refuses ungated experts on a CPU.
    FusedMoEConfig.__post_init__ = suppressing(NotImplementedError)(FusedMoEConfig.__post_init__)
    # vLLM inspects a model that it has not seen before in a new process, which would lack these stand-ins.
    registry._run_in_subprocess = lambda inspect: inspect()
    obstacles.has_graphs = lambda config: True
    Vllm.plugin_obstacle = lambda self: None
    sparse_hook.BACKENDS += ("XPU_MLA_SPARSE",)
    torch.accelerator.empty_cache = lambda: None
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C_cache_ops.concat_and_cache_mla = write_latents


def compile_as_on_a_gpu():
    """On a CPU, vLLM would leave a model to Inductor whole, without its own passes and pieces."""
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.config import CompilationMode
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.platforms import current_platform

    platform = type(current_platform)
    check = platform.check_and_update_config

    def keep_compiling(config):
        check(config)
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        config.compilation_config.ir_enable_torch_wrap = True
        config.compilation_config.compile_sizes = []

    platform.check_and_update_config = staticmethod(keep_compiling)
    platform.opaque_attention_op = staticmethod(lambda: True)
    ops = torch.ops.vllm
    MoERunner._select_forward = lambda self: ops.moe_forward if self._shared_experts is None else ops.moe_forward_shared
    FixFunctionalizationPass.__call__ = lambda self, graph: None  # It only saves copies, and names CUDA ops.
