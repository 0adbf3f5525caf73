"""`autotune model --engine` plans the problems that the engine will ask for."""

import json

import pytest

from tests.support import large, shared

QWEN, NEXT = "Qwen--Qwen3-30B-A3B-FP8", "Qwen--Qwen3-Next-80B-A3B-Thinking"


@pytest.fixture
def planned(run):
    def plan(model, flags, command="compare"):
        code, out, err = run(f"{command} {shared(f'models/{model}')} {flags} --dry-run --json --device-name H200")
        assert code == 0, err
        return large(json.loads(out)["problems"])

    return plan


def fields(problems, *names):
    return [(each["op"], *(each.get(name) for name in names)) for each in problems if each["op"] != "moe"]


@pytest.mark.parametrize(
    ("model", "flags", "page"), [(QWEN, "", 64), (QWEN, "--block-size 16", 16), (NEXT, "", 576), (NEXT, "--tp 4", 320)]
)
def test_vllm_pages_prompts_and_decode_steps_alike(model, flags, page, planned):
    assert fields(planned(model, f"--engine vllm {flags}"), "page_size") == [("decode", page), ("varlen", page)]


@pytest.mark.parametrize(
    "flags", ["--queries 4", "--num-speculative-tokens 3", """--speculative-config '{"num_speculative_tokens": 3}'"""]
)
def test_a_speculative_server_asks_for_one_query_too(flags, planned):
    found = fields(planned(QWEN, f"--engine vllm --kv-cache-dtype fp8_e4m3 {flags}"), "queries", "kv_dtype")
    assert [(op, queries or 1, cache) for op, queries, cache in found] == [
        ("decode", 1, "fp8"),
        ("decode", 4, "fp8"),
        ("varlen", 1, "fp8"),
    ]


def test_the_buckets_reach_the_servers_limits_and_an_moe_layer_sees_all_replicas(planned):
    found = planned(
        QWEN, "--engine vllm --dp 2 --enable-expert-parallel --max-num-batched-tokens 2048 --max-num-seqs 8"
    )
    assert {each["op"]: max(each["buckets"]) for each in found} == {"moe": 4096, "decode": 8, "varlen": 2048}
    assert (found[0]["experts"], found[0]["global_experts"]) == (64, 128)


def test_transformers_and_sglang_have_pages_of_one_token_and_sglang_keeps_its_prompts(planned):
    assert fields(planned(QWEN, "--engine transformers", "model"), "page_size") == [("decode", 1), ("varlen", 1)]
    assert fields(planned(QWEN, "--engine sglang"), "page_size") == [("decode", 1)]
