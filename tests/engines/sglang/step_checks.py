"""The hooks for a step's short launches in SGLang's layers. `test_plugin.py` runs these in their own process."""

from tests.engines.sglang.on_cpu import stand_in

stand_in()

from types import SimpleNamespace

import pytest
import torch
from sglang.kernels.ops.moe.moe_fused_gate import moe_fused_gate
from sglang.srt.layers.layernorm import GemmaRMSNorm, RMSNorm
from sglang.srt.layers.linear import ReplicatedLinear

from autotune import DecodeProblem, LinearProblem, NormProblem, RouteProblem
from autotune.engines.baseline import baseline_of
from autotune.engines.plugin import Plugin, Switch
from autotune.engines.sglang import lone_layer
from autotune.engines.sglang.attention import hook as attention
from autotune.engines.sglang.engine import SGLANG
from autotune.engines.sglang.norm import hook as norm
from autotune.engines.sglang.projection import hook as projection
from autotune.engines.sglang.routing import hook as routing
from autotune.runtime import serving
from autotune.store.comparisons import OURS
from tests.decode_step.test_linear import close, rows
from tests.engines.layers import checked, forget_plugin
from tests.support import DEVICE

FORCED = Plugin(SGLANG, Switch(forced=frozenset({"linear", "norm", "route", "decode"})))


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """The operation and the kind of each launch of ours."""
    forget_plugin(monkeypatch)
    lone_layer.start()
    found, run = [], serving.run
    monkeypatch.setattr("autotune.runtime.launch_cache._current_gpu", lambda tensor: None)
    monkeypatch.setattr(serving, "run", lambda *call: (found.append((call[0].op, *call[5:])), run(*call))[1])
    with torch.no_grad():
        yield found


@pytest.mark.parametrize(
    "problem",
    [
        LinearProblem(48, 64),
        pytest.param(LinearProblem(256, 256, "fp8"), marks=pytest.mark.gpu),
        NormProblem(64),
        pytest.param(RouteProblem(16, 4), marks=pytest.mark.gpu),
        pytest.param(RouteProblem(256, 8, "sigmoid", True, 8, 4), marks=pytest.mark.gpu),
        DecodeProblem(2, 1, 64, page_size=1),
        DecodeProblem(2, 1, 64, page_size=1, window=40),
        DecodeProblem(2, 1, 64, page_size=1, dtype="fp8", kv_dtype="fp8"),  # It needs the whole of sglang-kernel.
    ],
    ids=str,
)
def test_ours_and_sglangs_own_pass_the_check(problem):
    is_missing = problem.op == "decode" and DEVICE.is_interpreter  # FlashAttention needs a GPU.
    theirs = [] if is_missing else [baseline_of(SGLANG, problem.op).candidates(problem).default]
    assert [checked(SGLANG, problem, name) for name in (*theirs, OURS)] == [None] * (len(theirs) + 1)


class Block(torch.nn.Module):
    def __init__(self, kind, between):
        super().__init__()
        self.norm, self.projection, self.between = kind(64), ReplicatedLinear(64, 24), between
        for parameter in self.parameters():
            parameter.data.normal_(std=0.2)

    def forward(self, x, residual):
        normed, summed = self.norm(x.clone(), residual.clone())
        return self.projection(self.between(normed))[0], summed


@pytest.mark.parametrize("kind", [RMSNorm, GemmaRMSNorm])
@pytest.mark.parametrize(
    ("between", "is_fused"),
    [(lambda x: x.view(-1, 64), True), (lambda x: x.mul_(2), False), (lambda x: 2 * x, False)],
    ids=["a view", "a change in place", "other rows"],
)
def test_a_norm_shares_a_launch_only_with_a_projection_that_gets_its_very_rows(kind, between, is_fused, launches):
    x, residual = rows(2, 3, 64)
    with lone_layer.building(x.dtype):
        block = Block(kind, between)
    right = block(x, residual)
    described = SimpleNamespace(dtype=x.dtype, hf_text_config=SimpleNamespace(hidden_size=64))
    projection.enter(FORCED, described, block)
    norm.enter(FORCED, described, block)
    for _ in range(2):
        launches.clear()
        for ours, theirs in zip(block(x, residual), right, strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0.03, atol=0.03)
    assert launches == ([("linear", "normed")] if is_fused else [("norm", None), ("linear", None)])


@pytest.mark.parametrize(
    "options",
    [
        {"scoring_func": "softmax", "bias": None},
        {"scoring_func": "sqrtsoftplus", "routed_scaling_factor": 2.5},
        {"renormalize": False, "routed_scaling_factor": 2.5, "apply_routed_scaling_factor_on_output": True},
        {"num_expert_group": 4, "topk_group": 2},
    ],
    ids=str,
)
def test_our_router_chooses_as_sglangs_does(options, launches):
    given = {
        "scores": rows(3, 32, dtype=torch.float32),
        "bias": rows(32, dtype=torch.float32) / 8,
        "topk": 4,
        **options,
    }
    (weights, ids), (their_weights, their_ids) = (
        routing.choose(FORCED, moe_fused_gate, **given),
        moe_fused_gate(**given),
    )
    assert launches == [("route", None)] and ids.equal(their_ids)
    close(weights, their_weights)


@pytest.mark.parametrize("feature", ["num_fused_shared_experts", "moe_softcapping", "packed_out"])
def test_a_router_with_a_feature_that_we_lack_stays_sglangs(feature, caplog):
    given = {"scores": rows(3, 32), "bias": None, "topk": 4, feature: 1}
    assert [routing.choose(FORCED, lambda **named: "theirs", **given) for _ in range(2)] == ["theirs"] * 2
    assert caplog.text.count(f"it sets {feature}") == 1


def test_attention_is_ours_only_within_a_plain_decode_step(launches):
    cache, lengths = rows(8, 1, 1, 64), torch.tensor([3, 2], dtype=torch.int32, device=DEVICE.torch_name)
    call = {"q": rows(2, 2, 64), "k_cache": cache, "v_cache": cache, "cache_seqlens": lengths, "ver": 3}
    call |= {"page_table": torch.arange(8).to(lengths).view(2, 4), "max_seqlen_q": 1, "softmax_scale": 0.1}
    call |= {"causal": True, "window_size": (-1, -1), "softcap": 0.0, "return_softmax_lse": False}

    class Backend(torch.nn.Module):
        def flash_attn_with_kvcache(self, **named):
            return "theirs"

        def forward_decode(self, layer, **changes):
            return self.flash_attn_with_kvcache(**{**call, **changes})

    backend = Backend()

    def decode(**changes):
        return attention._forward_decode(FORCED, Backend.forward_decode, backend, layer=backend, **changes)

    assert decode().shape == (2, 2, 64) and backend.flash_attn_with_kvcache(**call) == "theirs"
    for changes in ({"return_softmax_lse": True}, {"causal": False}, {"window_size": (2, 0)}, {"k_descale": cache}):
        assert decode(**changes) == "theirs"
    assert [op for op, *_ in launches] == ["decode"]
