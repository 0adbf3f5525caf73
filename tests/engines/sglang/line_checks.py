"""Our reading of a launch line against SGLang's own parser, and our plan against what SGLang builds for it."""

from tests.engines.sglang.on_cpu import stand_in

stand_in()

import argparse
import json
import shlex

import pytest
import torch
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.layers.moe import utils as moe_settings
from sglang.srt.models import deepseek_v2
from sglang.srt.runtime_context import get_context, get_parallel
from sglang.srt.server_args import ServerArgs
from transformers import DeepseekV3Config

from autotune.engines.sglang import line as lines
from autotune.engines.sglang.engine import SGLANG
from autotune.planning.line import Line
from tests.lines import recipes
from tests.support import shared

ServerArgs.add_cli_args(THEIRS := argparse.ArgumentParser())
FURTHER = "sglang serve --model MODEL --tp-size=4 --page-size 16 --chunked-prefill 4096 --quantization fp8 --pp-size 2"


@pytest.mark.parametrize("text", [*(line for _, line in recipes.SGLANG), FURTHER])
def test_both_read_a_line_alike(text):
    line = Line(shlex.split(text))
    ours = SGLANG.read(line, SGLANG.arguments_in(line))
    theirs = THEIRS.parse_args(ours.arguments)
    assert (ours.model, ours.quantization) == (theirs.model_path, theirs.quantization)
    assert (ours.split.gpus, ours.split.dp, ours.split.ep) == (theirs.tp_size, theirs.attn_dp_size, theirs.ep_size)
    assert ours.stages == theirs.pp_size * theirs.dp_size
    flags = [ours.flags[name] for name in ("page_size", "max_tokens", "queries")]
    assert flags == [theirs.page_size, theirs.chunked_prefill_size, theirs.speculative_num_draft_tokens]


def test_we_know_only_its_flags_and_take_none_of_its_others_for_one_of_them():
    theirs, ours = set(THEIRS._option_string_actions), set(lines.PARSER._option_string_actions)
    assert {name for name in ours - theirs if not name.startswith("--no-")} == set()
    assert [name for name in theirs - ours if lines.PARSER._get_option_tuples(name)] == []


def built_layer(folder, given, monkeypatch):
    """Returns the first rank's share of a decoder layer with experts. The sizes do not depend on the format."""
    config = DeepseekV3Config(**json.loads((folder / "config.json").read_text()))
    split = {name: getattr(given, name) for name in ("tp_size", "ep_size", "attn_dp_size")}
    ranks = dict.fromkeys(("tp_rank", "moe_tp_rank", "moe_ep_rank", "attn_tp_rank"), 0)
    for module in (deepseek_v2, dsa_indexer):  # These need a device, and the boundaries need the other ranks.
        monkeypatch.setattr(module, "get_rope_wrapper", lambda *sizes, **named: torch.nn.Identity())
    monkeypatch.setattr(deepseek_v2.DeepseekV2DecoderLayer, "_build_stages", lambda *parts, **named: (None, None))
    with get_context().override_server_args(**split), get_parallel().override(**ranks, tp_group=None):
        moe_settings.initialize_moe_config()
        with monkeypatch.context() as on_hopper:
            on_hopper.setattr(deepseek_v2, "_is_cuda", True)
            on_hopper.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
            model_class = getattr(deepseek_v2, config.architectures[0])
            layout = moe_settings.resolve_shared_experts_config(model_class, config, None)
        monkeypatch.setattr(moe_settings, "current_shared_experts", lambda: layout)
        with torch.device("meta"):
            return deepseek_v2.DeepseekV2DecoderLayer(config, config.first_k_dense_replace)


@pytest.mark.parametrize(("name", "text"), recipes.SGLANG)
def test_a_recipe_plans_the_layers_that_sglang_builds_for_it(name, text, run, monkeypatch, capsys):
    folder = shared(f"models/{name}")
    text = text.replace("MODEL", str(folder))
    layer = built_layer(folder, THEIRS.parse_args(SGLANG.arguments_in(Line(shlex.split(text)))), monkeypatch)
    capsys.readouterr()
    problems = json.loads(run(f"model --dry-run --json --device-name H200 -- {text}")[1])["problems"]
    experts, hidden, width = layer.mlp.experts.w2_weight.shape
    planned = {(each["experts"], each["hidden"], each["intermediate"]) for each in problems if each["op"] == "moe"}
    assert planned == {(experts, hidden, width)}
    attention = layer.self_attn
    built = [attention.fused_qkv_a_proj_with_mqa, attention.q_b_proj, attention.o_proj]
    if layer.mlp.shared_experts is not None:
        built += [layer.mlp.shared_experts.gate_up_proj, layer.mlp.shared_experts.down_proj]
    projections = {(each["n"], each["k"]) for each in problems if each["op"] == "linear"}
    assert {tuple(each.weight.shape) for each in built} <= projections
