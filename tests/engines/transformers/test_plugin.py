"""Real transformers models, on our kernels and on their own."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import autotune
from autotune.attention import op as attention
from autotune.engines import fallback
from autotune.moe import op as moe
from autotune.runtime import launch_cache
from tests.engines import checkpoints
from tests.support import HERE

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.extra

SMALL = {
    "vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "pad_token_id": 0,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.1,
}  # fmt: skip
# A token takes all experts: else a rounding could tip the router, and the logits would differ for no fault.
QWEN = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
LINEAR = {f"linear_{name}": 2 for name in ("num_key_heads", "num_value_heads")} | {"linear_key_head_dim": 16}
FAMILIES = {
    "qwen3_moe": QWEN,
    "qwen3_next": {
        **QWEN, **LINEAR, "shared_expert_intermediate_size": 32, "layer_types": ["linear_attention", "full_attention"],
    },
    "mixtral": {"num_local_experts": 2, "sliding_window": 5},
    "deepseek_v3": {
        "n_routed_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "n_group": 1, "topk_group": 1,
        "first_k_dense_replace": 0, "kv_lora_rank": 32, "q_lora_rank": 32, "num_key_value_heads": 4, "head_dim": 8,
        "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16,
    },
    "gemma4_text": {
        "enable_moe_block": True, "num_experts": 3, "top_k_experts": 3, "moe_intermediate_size": 32,
        "sliding_window": 5, "global_head_dim": 32, "layer_types": ["sliding_attention", "full_attention"],
        "vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 8,
    },
}  # fmt: skip
OURS = {"experts_implementation": "autotune", "attn_implementation": "autotune"}
EAGER = dict.fromkeys(OURS, "eager")


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    autotune.enable_transformers()
    fallback.forget_reasons()
    monkeypatch.setattr(launch_cache, "_current_gpu", lambda tensor: None)
    counts = Counter()

    def spy(launch):
        return lambda problem, *rest, **named: (launch(problem, *rest, **named), counts.update([problem.op]))

    for module in (moe, attention):
        monkeypatch.setattr(module, "launch", spy(module.launch))
    with torch.no_grad():
        yield counts


@pytest.fixture
def pair(tmp_path):
    """The same random checkpoint, loaded with our kernels and with the eager code."""

    def pair(family, dtype=torch.float16, **fields):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **{**SMALL, **FAMILIES.get(family, {}), **fields})
        model = transformers.AutoModelForCausalLM.from_config(config)
        for name, weights in model.named_parameters():
            if name.endswith(("bias", "sinks")):
                weights.normal_(std=0.5)
        model.save_pretrained(tmp_path)
        load = transformers.AutoModelForCausalLM.from_pretrained
        return [load(tmp_path, dtype=dtype, **kinds).to(HERE) for kinds in (OURS, EAGER)]

    return pair


def prompt(side="left"):
    ids = torch.randint(1, 128, (2, 9), generator=torch.Generator().manual_seed(1)).to(HERE)
    mask = torch.ones_like(ids)
    mask[1, slice(0, 3) if side == "left" else slice(6, 9)] = 0
    return {"input_ids": ids, "attention_mask": mask}


def assert_close(ours, eager, tolerance=0.01):
    assert ((ours - eager).float().norm(dim=-1) / eager.float().norm(dim=-1)).max() < tolerance


def assert_same_logits(models, given, tolerance=0.01):
    assert_close(*(model(**given).logits[given["attention_mask"].bool()] for model in models), tolerance)


def reasons(caplog):
    return [record.getMessage() for record in caplog.records if "runs on the kernels of" in record.getMessage()]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_eager_and_every_layer_is_ours(family, pair, launches, caplog):
    given, logits = prompt(), []
    for model in pair(family):
        first = model(**given, use_cache=True)
        mask = torch.nn.functional.pad(given["attention_mask"], (0, 1), value=1)
        second = model(given["input_ids"][:, -1:], attention_mask=mask, past_key_values=first.past_key_values)
        logits.append(torch.cat([first.logits, second.logits], 1)[mask.bool()])
    assert_close(*logits)
    softmax_layers = 1 if family == "qwen3_next" else 2
    assert launches == {"moe": 4, "varlen": softmax_layers, "decode": softmax_layers} and reasons(caplog) == []


def test_bf16_without_a_mask_or_a_cache(pair, launches):
    ids = prompt()["input_ids"]
    assert_close(*(model(ids, use_cache=False).logits for model in pair("qwen3_moe", torch.bfloat16)), 0.05)
    assert launches == {"moe": 2, "varlen": 2}


def test_block_fp8_experts_match_their_dequantised_weights(pair, launches):
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    ours, eager = pair("qwen3_moe", torch.bfloat16, hidden_size=128, moe_intermediate_size=128)
    others = [name for name, module in ours.named_modules() if isinstance(module, torch.nn.Linear)]
    replace_with_fp8_linear(ours, others, transformers.FineGrainedFP8Config())
    for mine, plain in zip(ours.model.layers, eager.model.layers, strict=True):
        experts = mine.mlp.experts.to_empty(device=HERE)
        for name in ("gate_up_proj", "down_proj"):
            scale = getattr(experts, f"{name}_scale_inv").uniform_(0.001, 0.004)
            weights = getattr(experts, name).copy_(30 * torch.randn(getattr(experts, name).shape))
            getattr(plain.mlp.experts, name).copy_(weights.float() * scale.repeat_interleave(128, 1))
    assert_same_logits((ours, eager), prompt(), 0.1)
    assert launches["moe"] == 2 and experts.down_proj.dtype == torch.float8_e4m3fn


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "deepseek_v3"])
def test_the_plan_for_a_model_is_what_it_then_asks_for(family, pair, run, tmp_path):
    pair(family)[0].generate(**prompt(), max_new_tokens=2, do_sample=False)
    planned = run(f"model {tmp_path} --engine transformers --dtype fp16 --dry-run --json")[1]
    asked = {each["file"] for each in json.loads(run("missing --json")[1])["problems"]}
    assert asked == {Path(each["path"]).name for each in json.loads(planned)["problems"]} and len(asked) == 3


GPT_OSS = {"num_local_experts": 2, "num_experts_per_tok": 2, "sliding_window": 5}


def test_gpt_oss_with_its_sinks_and_biases_even_when_one_changes(pair, launches, caplog):
    assert_same_logits(models := pair("gpt_oss", **GPT_OSS), prompt())
    for model in models:
        model.model.layers[0].mlp.experts.gate_up_proj_bias.add_(1)
    assert_same_logits(models, prompt())
    assert launches == {"varlen": 4, "moe": 4} and reasons(caplog) == []


def test_mxfp4_gpt_oss_stays_packed_compiles_and_saves_as_it_was(pair, launches, tmp_path, monkeypatch):
    validated, theirs = [], "transformers.quantizers.quantizer_mxfp4.Mxfp4HfQuantizer.validate_environment"
    monkeypatch.setattr(theirs, lambda *args, **named: validated.append(named))  # for the other implementation only
    described = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    plain = pair("gpt_oss", **GPT_OSS)[1]
    exact = checkpoints.quantise_experts(plain, tmp_path, checkpoints.gpt_oss, lambda others: described).to(HERE)
    ours = type(plain).from_pretrained(tmp_path, dtype=torch.float16, **OURS).to(HERE)
    assert_same_logits((ours, exact), prompt())
    assert launches["moe"] == 2 and sum(each.nbytes for each in ours.model.layers[0].mlp.experts.parameters()) < 15_000
    block, rows = ours.model.layers[1].mlp, torch.randn(1, 3, 64, device=HERE).half()
    assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(rows)[0], block(rows)[0])
    ours.save_pretrained(tmp_path / "again")
    dequantised = transformers.Mxfp4Config(dequantize=True)
    theirs = type(plain).from_pretrained(tmp_path / "again", dtype=torch.float32, quantization_config=dequantised)
    assert torch.equal(*(model.model.layers[1].mlp.experts.down_proj.float().cpu() for model in (theirs, exact)))
    assert len(validated) == 1
    with torch.enable_grad(), pytest.raises(autotune.InputError, match="needs gradients"):
        ours(**prompt())


def test_mxfp4_experts_as_deepseek_v4_has_them_with_their_clamp(pair, launches):
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    ours, eager = pair("qwen3_moe", num_hidden_layers=1, expert_dtype="fp4", swiglu_limit=0.5)
    others = [name for name, module in ours.named_modules() if isinstance(module, torch.nn.Linear)]
    described = transformers.FineGrainedFP8Config(scale_fmt="ue8m0")
    described.expert_dtype = "fp4"  # where later versions read it
    replace_with_fp8_linear(ours, others, described)
    experts, plain = ours.model.layers[0].mlp.experts.to_empty(device=HERE), eager.model.layers[0].mlp.experts
    for name in ("gate_up_proj", "down_proj"):
        stored, exact = checkpoints.gpt_oss(name, getattr(plain, name).mT.shape)
        for into, values in zip((name, f"{name}_scale_inv"), stored.values(), strict=True):
            getattr(experts, into).data.view(torch.uint8).copy_(values.flatten(2))
        getattr(plain, name).copy_(exact.mT)
    eager.set_experts_implementation("batched_mm")
    plain._apply_gate = experts._apply_gate
    assert_same_logits((ours, eager), prompt())
    assert launches["moe"] == 1


def test_a_gate_that_is_overridden_even_after_a_first_call_is_not_dropped(pair, launches, caplog):
    models = pair("qwen3_moe")
    models[0](**prompt())
    for model in models:  # the eager code has its gate written in
        experts = model.model.layers[0].mlp.experts
        if model is models[0]:
            experts._apply_gate = lambda both: torch.nn.functional.silu(both[:, :32].clamp(max=0.3)) * both[:, 32:]
        else:
            experts.act_fn.register_forward_pre_hook(lambda module, args: args[0].clamp(max=0.3))
    assert_same_logits(models, prompt())
    assert launches["moe"] == 3 and "of its gate function" in reasons(caplog)[0]


def test_router_weights_on_the_input_stay_there(pair, launches):
    fields = {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size_mlp": 64}
    assert_same_logits(pair("llama4_text", **fields), prompt())
    assert launches == {"varlen": 2}


def test_a_soft_cap_is_kept_by_us_and_by_the_fallback(pair, launches, caplog):
    models = pair("gemma2", attn_logit_softcapping=0.2, query_pre_attn_scalar=1)
    assert_same_logits(models, prompt())
    assert_same_logits(models, prompt("right"))
    assert launches == {"varlen": 2} and "of its mask" in reasons(caplog)[0]


def test_a_model_with_attention_of_its_own_gets_the_mask_that_it_expects(pair, caplog):
    assert_same_logits(pair("bloom"), prompt())
    assert "takes no other" in reasons(caplog)[0]


INDEXER = {"index_n_heads": 2, "index_head_dim": 16, "mlp_layer_types": ["dense"] * 2}
SPARSE = {
    "deepseek_v32": {**FAMILIES["deepseek_v3"], **INDEXER, "index_topk": 3},
    "glm_moe_dsa": {**FAMILIES["deepseek_v3"], **INDEXER, "index_topk": 3},
    "minimax_m3_vl_text": {
        **INDEXER, "index_block_size": 2, "index_topk_blocks": 2, "rotary_dim": 8, "dense_intermediate_size": 64,
        "layer_types": ["minimax_m3_sparse"] * 2,
    },
}  # fmt: skip


@pytest.mark.parametrize("family", SPARSE)
@pytest.mark.parametrize("padded", [False, True])
def test_sparse_attention_goes_to_transformers_with_its_choice_of_keys(family, padded, pair, launches, caplog):
    ours, theirs = pair(family, **SPARSE[family])
    theirs.set_attn_implementation("sdpa")  # a rounding of eager's could tip the choice
    given = prompt() if padded else {"input_ids": prompt()["input_ids"]}
    options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    indexer = ours.model.layers[0].self_attn.indexer
    if family == "minimax_m3_vl_text" and not hasattr(indexer, "build_block_mask"):  # its padding never reaches us
        with pytest.raises(autotune.AutotuneError, match='Use attn_implementation="sdpa"'):
            ours.generate(**given, **options)
        return
    assert_close(*(torch.stack(model.generate(**given, **options).logits) for model in (ours, theirs)))
    assert not launches and ["it is sparse" in reason for reason in reasons(caplog)] == [True]


def test_a_call_that_needs_gradients_gets_them(pair, launches, caplog):
    gradients, ids = [], prompt()["input_ids"]
    for model in pair("qwen3_moe"):
        with torch.enable_grad():
            model(ids, labels=ids).loss.backward()
        gradients.append(model.model.layers[0].self_attn.q_proj.weight.grad.flatten())
    assert_close(*gradients, 0.02)
    assert not launches and ["needs gradients" in reason for reason in reasons(caplog)] == [True, True]


def test_a_decode_step_compiles_into_one_graph(pair, launches):
    ours, eager = pair("qwen3_moe")
    ids, logits = prompt()["input_ids"], []
    for model in (ours, eager):
        cache = transformers.StaticCache(model.config, max_cache_len=16)
        model(ids, past_key_values=cache)
        step = torch.compile(model, fullgraph=True, backend="aot_eager") if model is ours else model
        logits.append(step(ids[:, :1], past_key_values=cache).logits)
    assert_close(*logits)
    assert launches == {"moe": 4, "varlen": 2, "decode": 2}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_pretrained_model_generates_what_sdpa_does_from_a_padded_batch(cache, launches):
    name, texts = "distilbert/distilgpt2", []
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    except OSError:
        pytest.skip(f"needs {name}, which could not be fetched")
    tokenizer.pad_token = tokenizer.eos_token
    given = tokenizer(["The capital of France is the city of", "One, two,"], return_tensors="pt", padding=True)
    for kind in ("autotune", "sdpa"):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16, attn_implementation=kind)
        options = {"max_new_tokens": 4, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
        texts.append(model.to(HERE).generate(**given.to(HERE), **options).tolist())
    assert texts[0] == texts[1] and launches == {"varlen": 6, "decode": 18}


def test_recorded_routing_is_what_the_layers_were_given(pair, tmp_path):
    model, seen = pair("qwen3_moe", num_experts=8, num_experts_per_tok=2)[1], []
    model.model.layers[1].mlp.gate.register_forward_hook(lambda module, args, result: seen.append(result[-1]))
    with autotune.record_routing(model, path := tmp_path / "ids.npy"):
        for _ in range(2):
            model(prompt()["input_ids"])
    assert np.load(path).shape == (2, 36, 2) and np.load(path)[1].tolist() == torch.cat(seen).tolist()
    assert autotune.MoETarget(autotune.MoEProblem(8, 64, 32, 2), str(path)).timed_kinds == ("recorded",)
