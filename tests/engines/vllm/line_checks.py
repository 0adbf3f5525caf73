"""Our reading of a launch line against vLLM's own parser, and our plan against what vLLM builds for it."""

from tests.engines.vllm.on_cpu import stand_in_for_cuda

stand_in_for_cuda()

import json
import shlex
from contextlib import suppress

import pytest
from vllm.config import ModelConfig
from vllm.distributed import parallel_state
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.utils.argparse_utils import FlexibleArgumentParser

from autotune.engines.vllm import line as lines
from autotune.engines.vllm import whole
from autotune.engines.vllm.engine import VLLM
from autotune.engines.vllm.moe.problem import problem_of
from autotune.engines.whole import Start
from autotune.errors import InputError
from autotune.models.files import read_model
from autotune.models.shorten import shortened
from autotune.planning.line import Line
from tests.engines.vllm import architectures
from tests.engines.vllm.plan_checks import built_attention, of_type, planned_attention
from tests.lines import recipes
from tests.support import shared

FURTHER = [
    "vllm serve --trust-remote-code -tp=2 org/model --max_num_batched_tokens 1.5k --max-num-seqs 7 -q fp8",
    "vllm serve --model org/model --tensor-parallel 4 --block-size 32 --kv-cache-dtype=fp8 -O1 -dp 2 -dpl 1",
    "vllm serve org/model -ep -tp 2 --disable-expert-parallel --max-num-batched-tokens 32K --dtype half",
    "vllm serve org/model --hf-overrides.a.b 1k --hf-overrides.c+ x,y --hf-overrides.d=true --moe-backend triton",
    "vllm serve --config CONFIG --max-num-seqs 9",
]


@pytest.mark.parametrize("text", [line for _, line in recipes.VLLM] + FURTHER)
def test_both_read_a_line_alike(text, tmp_path):
    (config := tmp_path / "c.yaml").write_text(
        "model: org/model\nmax-num-seqs: 3\nenable_expert_parallel: true\ndata-parallel-size: 2"
    )
    line = Line(shlex.split(text.replace("MODEL", "org/model").replace("CONFIG", str(config))))
    ours = VLLM.read(line, VLLM.arguments_in(line))
    theirs = whole._arguments(Start(ours.arguments))
    assert (ours.model, ours.quantization, ours.overrides) == (theirs.model, theirs.quantization, theirs.hf_overrides)
    gpus = theirs.tensor_parallel_size * theirs.data_parallel_size
    assert (ours.split.tp, ours.split.gpus) == (theirs.tensor_parallel_size, gpus)
    assert ours.split.ep == (gpus if theirs.enable_expert_parallel else 1)
    assert ours.flags == {
        "dtype": {"half": "fp16"}.get(theirs.dtype),
        "kv_dtype": None if theirs.kv_cache_dtype == "auto" else theirs.kv_cache_dtype,
        "page_size": theirs.block_size,
        "num_speculative_tokens": (theirs.speculative_config or {}).get("num_speculative_tokens"),
        "max_tokens": theirs.max_num_batched_tokens,
        "max_requests": theirs.max_num_seqs,
    }
    assert ours.backends.get("moe", "--moe-backend auto") == f"--moe-backend {theirs.moe_backend}"


def test_we_know_only_its_flags_and_take_none_of_its_others_for_one_of_them():
    theirs = set(make_arg_parser(FlexibleArgumentParser())._option_string_actions)
    ours = set(lines.PARSER._option_string_actions)
    assert {name for name in ours - theirs if not name.startswith("--no-")} == set()
    assert [name for name in theirs - ours if lines.PARSER._get_option_tuples(name)] == []


@pytest.mark.parametrize(("name", "text"), recipes.VLLM)
def test_a_recipe_plans_the_layers_that_vllm_builds_for_it(name, text, run, tmp_path, monkeypatch, capsys):
    shortened(read_model(str(shared(f"models/{name}"))), 1, tmp_path)
    text = text.replace("MODEL", str(tmp_path))
    given = whole._arguments(Start(VLLM.arguments_in(Line(shlex.split(text)))))
    tp, dp = given.tensor_parallel_size, given.data_parallel_size
    split = {
        "tensor_parallel_size": tp,
        "data_parallel_size": dp,
        "enable_expert_parallel": given.enable_expert_parallel,
    }
    # This one process stands for the first of all the ranks. The sizes do not depend on the weights' format.
    architectures.join_groups()
    for group, size in (("_TP", tp), ("_DP", dp), ("_EP", tp * dp)):
        monkeypatch.setattr(getattr(parallel_state, group), "world_size", size)
    monkeypatch.setattr(ModelConfig, "_verify_quantization", lambda self: None)
    _, model = architectures.build(tmp_path, **split)
    capsys.readouterr()
    problems = json.loads(run(f"model --dry-run --json --device-name H200 -- {text}")[1])["problems"]
    ours = [each for each in problems if "engine" not in each]
    layers = [each.moe_config for each in of_type(model, RoutedExperts)]
    built = {(each.num_local_experts, each.intermediate_size // each.tp_size) for each in layers}
    # vLLM pads a width that cuts a group of 4-bit weights, and the plan does so too.
    assert {(each["experts"], each["intermediate"] // 64) for each in ours if each["op"] == "moe"} == {
        (experts, width // 64) for experts, width in built
    }
    assert planned_attention(ours) == built_attention(model)


@pytest.mark.parametrize("method", ["fp8", "fp8_per_tensor", "fp8_per_channel"])
def test_quantising_at_load_time_is_planned_only_where_our_hook_reads_the_result(method, run, tmp_path, capsys):
    shortened(read_model(str(shared("models/Qwen--Qwen3-30B-A3B"))), 1, tmp_path)
    (layer,) = of_type(architectures.build(tmp_path, quantization=method)[1], RoutedExperts)
    served = []
    with suppress(InputError):
        served.append(problem_of(layer.moe_config, layer.quant_method).shape())
    capsys.readouterr()
    problems = json.loads(run(f"model --dry-run --json --device-name H200 -- vllm serve {tmp_path} -q {method}")[1])[
        "problems"
    ]
    planned = [each for each in problems if each["op"] == "moe" and "engine" not in each]
    assert [(each["dtype"], each.get("scales")) for each in planned] == [
        (each["dtype"], each.get("scales")) for each in served
    ]
