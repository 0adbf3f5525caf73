"""Our reading of a launch line against SGLang's own parser."""

from tests.engines.sglang.on_cpu import stand_in

stand_in()

import argparse
import shlex

import pytest
from sglang.srt.server_args import ServerArgs

from autotune.engines.sglang import line as lines
from autotune.engines.sglang.engine import SGLANG
from autotune.planning.line import Line
from tests.lines import recipes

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
