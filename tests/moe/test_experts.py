"""`autotune.Experts`: each format and layout, and what it refuses."""

import copy

import pytest
import torch

import autotune
from autotune import Experts, InputError, MoEProblem
from autotune.measure import correctness
from autotune.moe.checks import named_tensors
from autotune.moe.experts import experts_of
from autotune.moe.inputs import make_inputs
from autotune.moe.reference import reference
from autotune.moe.target import MoETarget
from autotune.target import Case
from tests.engines.checkpoints import E2M1
from tests.moe.layouts import as_awq, as_gptq, codes_of
from tests.moe.test_kernels import DIRECT, FANCY, LARGE
from tests.support import HERE, site

LAYERS = {
    "bf16": MoEProblem(3, 64, 96, 2, activation="swigluoai", bias=True),
    "fp8": MoEProblem(3, 128, 64, 2, "fp8", scales="channel", bias=True),
    "mxfp4": MoEProblem(3, 160, 64, 2, "mxfp4", activation="swigluoai", bias=True),
    "nvfp4": MoEProblem(3, 64, 64, 2, "nvfp4", global_experts=5),
    "int4": MoEProblem(3, 128, 64, 2, "int4", group_size=32, zero_points=True, input_dtype="fp16"),
}
STEP = "x", "topk_weights", "topk_ids", "expert_map"


def layer(name, tokens=5):
    """The problem, a call's plain arguments, and those of the module and of its call."""
    problem = LAYERS.get(name, name)
    args = make_inputs(problem, Case(tokens, "uniform"), site())
    given = {name: each for name, each in named_tensors(args).items() if name not in STEP}
    given |= {"dtype": problem.dtype, "block_shape": problem.block_shape, "activation": problem.activation_function}
    return problem, args, given, {name: getattr(args, name) for name in STEP}


def assert_right(result, problem, args):
    numerics = MoETarget(problem).numerics(autotune.lookup(problem, len(args.x)))
    correctness.check(result, reference(problem, args, numerics))


def interleave(values):
    return values.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize(("name", "repack"), [*((name, True) for name in LAYERS), ("mxfp4", False), ("int4", False)])
def test_each_format_with_gate_and_up_apart_or_interleaved(name, repack, tokens):
    problem, args, given, step = layer(name, tokens)
    given["repack"] = repack
    experts = Experts(**given)
    assert (experts.w1.data_ptr() == args.w1.data_ptr()) != (repack and problem.format.is_packed)
    assert experts.w1.nbytes == args.w1.nbytes
    assert_right(experts(**step), problem, args)
    mixed = {name: interleave(given[name]) for name in ("w1", "w1_scale", "w1_zero", "w1_bias") if name in given}
    assert_right(Experts(**given | mixed, interleaved=True)(**step), problem, args)


@pytest.mark.parametrize("config", [DIRECT, FANCY, LARGE], ids=["direct", "fancy", "large"])
def test_blocks_of_fp8_scales_follow_interleaved_rows(config):
    problem, args, given, step = layer(MoEProblem(2, 64, 64, 2, "fp8", block_shape=(16, 32)))
    shared = args.w1_scale[:, :4]  # a block of 32 interleaved rows holds 16 of gate and 16 of up
    given |= {"w1": interleave(args.w1), "w1_scale": shared, "w2_scale": args.w2_scale[:, ::2], "block_shape": (32, 32)}
    args = args._replace(w1_scale=shared.repeat(1, 2, 1), w2_scale=given["w2_scale"].repeat_interleave(2, 1))
    result = Experts(**given, interleaved=True)(**step, config=config)
    correctness.check(result, MoETarget(problem).reference(args, config))


@pytest.mark.parametrize(("dtype", "convert"), [("gptq", as_gptq), ("awq", as_awq)])
def test_gptq_and_awq_give_the_bits_of_the_same_weights_in_our_layout(dtype, convert):
    _, _, given, step = layer("int4")
    theirs = {"dtype": dtype}
    for w in ("w1", "w2"):
        names = w, f"{w}_scale", f"{w}_zero"
        theirs |= zip(names, convert(*(given[name] for name in names)), strict=True)
    assert torch.equal(Experts(**theirs)(**step), Experts(**given)(**step))


def test_the_same_bytes_as_other_types_or_misaligned():
    _, args, given, step = layer("mxfp4")
    others = {
        "w1": args.w1.view(torch.int32),
        "w2": torch.nn.functional.pad(args.w2, (1, 2))[..., 1:-2].view(torch.int8),
        "w1_scale": given["w1_scale"].view(torch.float8_e8m0fnu),
    }
    assert torch.equal(Experts(**given | others, repack=False)(**step), Experts(**given)(**step))


@pytest.mark.parametrize("exponent", [-60, 20])
def test_mxfp4_scales_far_from_one(exponent):
    problem, args, _, step = layer(MoEProblem(2, 64, 64, 2, "mxfp4"))
    args = args._replace(w2_scale=args.w2_scale._replace(groups=(args.w2_scale.groups.int() + exponent).byte()))
    result = experts_of(problem, args)(**step).float() * 2.0**-exponent
    assert_right(result, problem, layer(problem)[1])


@pytest.mark.parametrize(("name", "code"), [("mxfp4", 255), ("nvfp4", 0x7F)])
def test_a_scale_that_is_nan_is_not_taken_for_a_number(name, code):
    _, _, given, step = layer(name)
    given["w2_scale"].view(torch.uint8)[:, 0, 0] = code
    assert Experts(**given)(**step | {"expert_map": None, "topk_ids": 0 * step["topk_ids"]})[:, 0].isnan().all()


@pytest.mark.parametrize("topk", [1, 2])
def test_the_routers_weight_on_the_input(topk):
    problem, args, given, step = layer(MoEProblem(3, 64, 64, topk, "nvfp4"))
    shares = torch.tensor([0.5, 2.0], device=args.x.device)[:topk].expand(len(args.x), -1)
    parts = (
        args._replace(x=args.x * shares[0, slot], topk_ids=args.topk_ids[:, [slot]], topk_weights=shares[:, :1] * 2)
        for slot in range(topk)
    )
    result = Experts(**given, weight_on_input=True)(**step | {"topk_weights": shares})
    expected = sum(reference(problem, part).value for part in parts)
    correctness.check(result, autotune.Expected(expected, 0.01))


def test_it_compiles_whole_writes_over_x_and_survives_a_models_cast():
    _, args, given, step = layer("nvfp4")
    experts = Experts(**given)
    expected = experts(**step)
    assert torch.equal(torch.compile(experts, fullgraph=True, backend="aot_eager")(**step), expected)
    experts.half().to(args.x.device, torch.float32).load_state_dict(Experts(**given).state_dict())
    assert experts(**step, out=args.x) is args.x and torch.equal(args.x, expected)


def test_warmup_takes_it(monkeypatch):
    _, _, given, step = layer("mxfp4")
    sizes = []
    monkeypatch.setattr("autotune.moe.op.launch", lambda problem, args, *rest, **named: sizes.append(len(args.x)))
    autotune.warmup(Experts(**given), **step, up_to=8)
    assert {1, 2, 4, 8} <= set(sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
def test_two_layers_of_one_shape_share_a_recorded_launch_and_not_their_weights(name):
    problem, _, _, step = layer(name)
    for seed in range(3):
        args = make_inputs(problem, Case(5, "uniform"), site(seed))._replace(**step)
        assert_right(experts_of(problem, args)(**step), problem, args)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("mxfp4", lambda given: {"dtype": None}, "dtype is needed"),
        ("mxfp4", lambda given: {"dtype": "mxfp6"}, "dtype mxfp6 is not supported"),
        ("mxfp4", lambda given: {"dtype": "bf16"}, "w1 is torch.uint8, but dtype is bf16"),
        ("mxfp4", lambda given: {"dtype": "nvfp4"}, "w1_scale is torch.uint8"),
        ("mxfp4", lambda given: {"w1_scale": None}, "w1_scale is a NoneType"),
        ("mxfp4", lambda given: {"w2_scale": given["w2_scale"][..., :1]}, "w2_scale has shape"),
        ("mxfp4", lambda given: {"w2": given["w2"].mT}, "w2 has shape"),
        ("mxfp4", lambda given: {"w1_zero": given["w1_scale"]}, "w1_zero was given"),
        ("mxfp4", lambda given: {"w1_bias": given["w2_bias"]}, "w1_bias has shape"),
        ("mxfp4", lambda given: {"block_shape": (1, 32)}, "block_shape is for fp8"),
        ("nvfp4", lambda given: {"w2_global_scale": None}, "w2_global_scale is needed"),
        ("nvfp4", lambda given: {"w2_global_scale": given["w1_global_scale"]}, "w2_global_scale has shape"),
        ("int4", lambda given: {"w2_zero": None}, "both w1_zero and w2_zero"),
        ("int4", lambda given: {"w1_zero": given["w1_zero"] + 100}, "w1_zero has values above"),
        ("int4", lambda given: {"w1_scale": given["w1_scale"].repeat(1, 1, 2)}, "w1_scale has 8 groups"),
        ("int4", lambda given: {f"w1_{part}": given[f"w1_{part}"][..., :2] for part in ("scale", "zero")}, "w2_scale"),
        ("int4", lambda given: {"dtype": "awq"}, "w1 is torch.uint8"),
        ("bf16", lambda given: {"dtype": "int4"}, "w1 is torch.bfloat16"),
        ("bf16", lambda given: {"w1_global_scale": given["w1_bias"]}, "w1_global_scale was given"),
    ],
)
def test_a_wrong_argument_is_named(name, change, words):
    given = layer(name)[2]
    with pytest.raises(InputError, match=words):
        Experts(**given | change(given))


def test_a_wrong_step_is_named_and_so_is_the_way_to_run_4_bits():
    _, args, given, step = layer("mxfp4")
    with pytest.raises(InputError, match=r"x has shape \[5, 32\]. It must be \[tokens, 160\]"):
        Experts(**given)(**step | {"x": args.x[:, :32]})
    with pytest.raises(InputError, match=r"autotune\.Experts"):
        autotune.fused_moe(w1=args.w1, w2=args.w2, **step)


@pytest.mark.parametrize("is_strict", [True, False])
def test_interleaved_experts_load_their_own_state_and_refuse_a_checkpoints(is_strict):
    problem, args, given, step = layer(MoEProblem(2, 64, 32, 2, "fp16", bias=True))
    stored = given | {name: interleave(given[name]) for name in ("w1", "w1_bias")}
    tensors = {name: stored[name] for name in ("w1", "w2", "w1_bias", "w2_bias")}
    blank = Experts(**{name: torch.zeros_like(each) for name, each in tensors.items()}, interleaved=True)
    with pytest.raises(InputError, match="w1_bias cannot be loaded"):
        blank.load_state_dict(tensors, strict=is_strict)
    assert not blank.w1.any()
    blank.load_state_dict(Experts(**stored, interleaved=True).state_dict())
    assert_right(blank(**step), problem, args)


@pytest.mark.parametrize("dtype", ["mxfp4", "fp16"])
def test_experts_that_were_built_from_parameters_can_be_copied(dtype):
    problem, args, given, step = layer(MoEProblem(2, 64, 32, 2, dtype, bias=True))
    given |= {name: interleave(given[name]) for name in ("w1", "w1_scale", "w1_bias") if name in given}
    given |= {name: torch.nn.Parameter(given[name]) for name in ("w1_bias", "w2_bias")}
    with torch.no_grad():
        assert_right(copy.deepcopy(Experts(**given, interleaved=True))(**step), problem, args)


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize(("hidden", "width", "interleaved"), [(64, 48, False), (80, 16, False), (48, 48, True)])
def test_nvfp4_runs_at_any_multiple_of_its_groups(hidden, width, interleaved, tokens):
    torch.manual_seed(0)
    given, plain = {}, {}
    for name, (rows, columns) in {"w1": (2 * width, hidden), "w2": (hidden, width)}.items():
        w, scale = torch.randint(256, (3, rows, columns // 2)).byte(), torch.randint(1, 5, (3, rows, columns // 16))
        bias = torch.randn(3, rows)
        plain[name] = E2M1[codes_of(w).long()] * scale.repeat_interleave(16, 2) / 64, bias
        parts = {name: w, f"{name}_scale": scale.float(), f"{name}_bias": bias}
        given |= {key: interleave(each) if interleaved and name == "w1" else each for key, each in parts.items()}
        given[f"{name}_scale"] = given[f"{name}_scale"].to(torch.float8_e4m3fn)
        given[f"{name}_global_scale"] = torch.full((3,), 1 / 64)
    x, ids, shares = torch.randn(tokens, hidden).half(), torch.randint(3, (tokens, 2)), torch.rand(tokens, 2)
    gate, up = (torch.einsum("tkrh,th->tkr", plain["w1"][0][ids], x.float()) + plain["w1"][1][ids]).chunk(2, -1)
    rows = torch.einsum("tkhr,tkr->tkh", plain["w2"][0][ids], torch.nn.functional.silu(gate) * up) + plain["w2"][1][ids]
    experts = Experts(**given, dtype="nvfp4", interleaved=interleaved).to(HERE)
    result = experts(x.to(HERE), shares.to(HERE), ids.to(HERE))
    correctness.check(result, autotune.Expected((rows * shares[..., None]).sum(1).to(HERE), 0.002))
