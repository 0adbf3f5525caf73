"""A layer as a server would build it, for the checks that run beside the real vLLM."""

from tests.engines.vllm.on_cpu import stand_in_for_cuda

stand_in_for_cuda()

from functools import partial

import pytest
import torch
from vllm import envs
from vllm.model_executor import custom_op
from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.v1.attention import selector
from vllm.v1.attention.backends import registry

from autotune import (
    MoEProblem,
    MoETarget,
    lookup,
)
from autotune.engines.baseline_moe import load_experts
from autotune.engines.plugin import Switch
from autotune.engines.vllm import lone_layer, registries
from autotune.engines.vllm.engine import VLLM
from autotune.engines.vllm.moe import baseline as layers
from autotune.measure import correctness
from autotune.moe.inputs import make_inputs
from autotune.target import Case
from tests.engines.layers import (
    forget_plugin,
    install,
)
from tests.support import DEVICE, site

SMALL = MoEProblem(4, 256, 128, 2)
ALL_SIZES = SMALL.buckets_up_to(8192)


@pytest.fixture(autouse=True)
def plugin_is_taken_out_again(monkeypatch):
    monkeypatch.setattr(Attention, "__init__", vars(Attention)["__init__"])
    monkeypatch.setattr(BaseModelLoader, "load_model", vars(BaseModelLoader)["load_model"])
    monkeypatch.setattr(envs, "environment_variables", dict(envs.environment_variables))
    for table in (custom_op.op_registry_oot, registry._ATTN_OVERRIDES, registries._original_paths, registries._mixins):
        table.clear()
    selector._cached_get_attn_backend.cache_clear()
    forget_plugin(monkeypatch)
    if DEVICE.is_interpreter:  # there vLLM cannot cut a prompt for MLA, so a step must hold a whole one
        monkeypatch.setattr(lone_layer, "CAPACITY", 4096)


class Layer:
    """An MoE layer of a server that was started with AUTOTUNE_VLLM=1."""

    def __init__(self, flag="auto", problem=SMALL, graphed=0, is_forced=False):
        install(VLLM, Switch(forced=frozenset({"moe"})) if is_forced else Switch(is_measured=True))
        self._target, self._site, self.config = MoETarget(problem), site(), lone_layer.start(torch.bfloat16)
        self.config.compilation_config.max_cudagraph_capture_size = graphed
        runner = layers.build(problem, self.config, flag)
        self.experts, self.router = runner.routed_experts, runner.router
        load_experts(self.experts, make_inputs(problem, Case(1, "uniform"), self._site), problem)
        self.experts._ensure_moe_quant_config_init()
        self.kernel = self.experts.quant_method.moe_kernel

    def check(self, size, kind="uniform", on_input=False):
        args, layer = self._target.inputs(Case(size, kind), self._site), self.experts
        shares = args.topk_weights / 4 if on_input else args.topk_weights
        apply = partial(self.kernel.apply, activation=layer.activation, global_num_experts=4, expert_map=None)
        result = apply(
            args.x, layer.w13_weight, layer.w2_weight, shares, args.topk_ids, apply_router_weight_on_input=on_input
        )
        args = args._replace(x=args.x / 4) if on_input else args
        correctness.check(result, self._target.reference(args, lookup(self._target.problem, size)))


def said(caplog):
    return [text for text in caplog.messages if text.startswith("autotune:") and "no tuned config" not in text]
