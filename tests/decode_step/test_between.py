"""The launches between the projections: norms, RoPE with the cache write, activations and the gated delta rule."""

import inspect

import pytest
import torch

import autotune
from autotune import ActivateProblem, DeltaProblem, NormProblem, RopeProblem
from autotune.activation.problem import ActivateConfig
from autotune.activation.target import ActivateTarget
from autotune.delta.problem import DeltaConfig
from autotune.delta.target import DeltaTarget
from autotune.norm.problem import NormConfig
from autotune.norm.target import NormTarget
from autotune.rotary.problem import RopeConfig
from autotune.rotary.target import RopeTarget, reference
from autotune.target import Case
from tests.decode_step.checking import check
from tests.decode_step.test_linear import close, rows
from tests.support import site

ROPES = [RopeProblem(6, 2, 64), RopeProblem(3, 3, 96, 40, "fp16"), RopeProblem(4, 1, 32, 256, kv_dtype="fp8")]
DELTA = DeltaProblem(2, 4, 32, 24)


@pytest.mark.parametrize("problem", [NormProblem(200), NormProblem(64, 3, gated=True, dtype="fp16")], ids=str)
@pytest.mark.parametrize("config", [None, NormConfig(4, 2)])
def test_the_norm(problem, config):
    check(NormTarget(problem), 5, "random", config)


def test_a_norm_takes_strided_heads_and_a_sigmoid_gate():
    x, gate = rows(3, 2, 2, 32).unbind(2)
    gains = rows(32, dtype=torch.float32)
    expected = torch.rms_norm(x.float(), (32,), gains + 1, 0.5) * gate.float().sigmoid()
    close(autotune.rms_norm(x, gains, eps=0.5, offset=1, gate=gate, gate_activation="sigmoid"), expected)


@pytest.mark.parametrize("kind", ["random", "powers"])
def test_a_norm_that_quantises(kind):
    check(NormTarget(NormProblem(384, fp8=True)), 5, kind, NormConfig(2, 2))


def test_the_scales_of_quantised_rows_give_the_normed_ones_back():
    x, gains = rows(3, 256), rows(256)
    x[1] = 0
    quantised, scales = autotune.rms_norm(x, gains, fp8_scales="powers")
    assert scales.shape == (3, 2) and scales.stride() == (1, 3) and scales.log2().frac().eq(0).all()
    given_back = quantised.float() * scales.repeat_interleave(128, 1)
    torch.testing.assert_close(given_back, autotune.rms_norm(x, gains).float(), rtol=0.07, atol=1e-4)


@pytest.mark.parametrize(
    "problem", [ActivateProblem(300, gate_width=72), ActivateProblem(33, True, dtype="fp16")], ids=str
)
def test_a_shared_experts_activation(problem):
    check(ActivateTarget(problem), 3, "random", ActivateConfig(256, 2))


def test_it_takes_the_activations_of_the_routed_experts():
    x, activation = 8 * rows(3, 96)[:, :64], autotune.Activation("swigluoai", 5, (1.5,))
    close(autotune.activate(x, activation), activation.reference(x.float()))


@pytest.mark.parametrize("problem", ROPES, ids=str)
@pytest.mark.parametrize("kind", ["plain", "normed", "interleaved"])
def test_rope_with_the_cache_write(problem, kind):
    check(RopeTarget(problem), 6, kind, RopeConfig(4, 1))


@pytest.mark.parametrize("kind", ["plain", "interleaved"])
def test_queries_that_are_wider_than_the_keys_are_rotated_at_their_end(kind):
    call = RopeTarget(ROPES[2]).call(Case(3, kind), site())._replace(q_weight=None)
    plain = rows(3, 4, 24, dtype=call.q.dtype)
    narrow = autotune.rope_and_cache(**call._asdict())[0]
    wide = autotune.rope_and_cache(**call._replace(q=torch.cat([plain, call.q], 2))._asdict())[0]
    assert wide.equal(torch.cat([plain, narrow], 2))


def test_tokens_beyond_the_slots_and_slots_beyond_the_cache_are_not_written():
    call = RopeTarget(ROPES[0]).call(Case(4, "plain"), site())
    slots = torch.tensor([5, 1 << 40]).to(call.slots)
    *_, k_cache, v_cache = reference(call._replace(slots=slots[:1]))
    autotune.rope_and_cache(**call._replace(slots=slots)._asdict())
    close(call.k_cache, k_cache)
    assert call.v_cache.float().equal(v_cache)


@pytest.mark.parametrize("problem", [DELTA, DeltaProblem(1, 1, 48, 64, "fp16", "bf16")], ids=str)
@pytest.mark.parametrize("kind", ["random", "padded"])
def test_the_delta_rules_step(problem, kind):
    check(DeltaTarget(problem), 3, kind, DeltaConfig(16, 2))


@pytest.mark.extra
def test_the_delta_rule_is_that_of_transformers():
    qwen = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    call = DeltaTarget(DELTA).call(Case(2, "random"), site())
    slots = call.slots.long()
    window = torch.cat([call.conv_state[slots], call.qkv[:, :, None]], 2).float()
    mixed = torch.nn.functional.silu((window * call.conv_weight).sum(2))[:, None]
    q, k = (each.unflatten(2, (2, 32)).repeat_interleave(2, 2) for each in mixed[..., :128].chunk(2, 2))
    decay = -call.a_log.exp() * torch.nn.functional.softplus(call.a.float() + call.dt_bias)
    expected, _ = qwen.torch_recurrent_gated_delta_rule(
        *(q, k, mixed[..., 128:].unflatten(2, (4, 24))),
        g=decay[:, None],
        beta=call.b.float().sigmoid()[:, None],
        initial_state=call.state[slots].mT.clone(),
        output_final_state=False,
        use_qk_l2norm_in_kernel=True,
    )
    close(autotune.gated_delta_step(**call._asdict()), expected[:, 0])


CALLS = {
    autotune.activate: ActivateTarget(ActivateProblem(64, gate_width=32)),
    autotune.rms_norm: NormTarget(NormProblem(64)),
    autotune.rope_and_cache: RopeTarget(ROPES[0]),
    autotune.gated_delta_step: DeltaTarget(DELTA),
}


def arguments(function):
    fields = CALLS[function].call(Case(2, "plain"), site())._asdict()
    return {name: each for name, each in fields.items() if name in inspect.signature(function).parameters}


@pytest.mark.parametrize("function", CALLS)
def test_warming_up_changes_no_argument(function):
    given, before = arguments(function), arguments(function)
    autotune.warmup(function, **given, up_to=2)
    assert all(each.equal(before[name]) for name, each in given.items() if isinstance(each, torch.Tensor))


@pytest.mark.parametrize("function", CALLS)
def test_compiled_it_gives_and_writes_the_same(function):
    given, again = arguments(function), arguments(function)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(**given), function(**again), rtol=0, atol=0)
    assert all(each.equal(again[name]) for name, each in given.items() if isinstance(each, torch.Tensor))


@pytest.mark.parametrize("function", CALLS)
def test_each_tensor_of_a_wrong_shape_or_type_is_named(function):
    given = arguments(function)
    for name, tensor in given.items():
        if isinstance(tensor, torch.Tensor):
            for wrong in (tensor[None, None], tensor.to(torch.int8)):
                with pytest.raises(autotune.InputError, match=f"^{name} "):
                    function(**{**given, name: wrong})
