"""Our plan and our baselines against the back ends that SGLang itself settles on for a model and a GPU."""

from tests.engines.sglang.on_cpu import stand_in

stand_in(reads_configs=True)

import json

import pytest
import torch
from sglang.srt.runtime_context import override_platform

from autotune import DecodeProblem, MoEProblem
from autotune.engines.baseline import baseline_of, layer_on
from autotune.engines.engine import SERVER_ARGUMENTS
from autotune.engines.sglang import settled
from autotune.engines.sglang.engine import SGLANG
from autotune.errors import AutotuneError
from tests.support import shared, site

GPUS = {"L40S": 89, "H200": 90, "B200": 100}
MODELS = [
    "MiniMaxAI--MiniMax-M2.5",
    "Qwen--Qwen3-30B-A3B",
    "Qwen--Qwen3-30B-A3B-FP8",
    "Qwen--Qwen3-Next-80B-A3B-Thinking",
    "Qwen--Qwen3-VL-30B-A3B-Instruct",
    "Qwen--Qwen3.5-35B-A3B",
    "XiaomiMiMo--MiMo-V2-Flash",
    "deepseek-ai--DeepSeek-V3",
    "deepseek-ai--DeepSeek-V3.2",
    "google--gemma-4-26B-A4B",
    "meta-llama--Llama-4-Scout-17B-16E-Instruct",
    "mistralai--Mixtral-8x7B-v0.1",
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8",
    "stepfun-ai--Step-3.7-Flash",
    "zai-org--GLM-5",
]


@pytest.fixture
def serving(monkeypatch):
    """Makes SGLang believe in a GPU, and gives it a line as a comparison does."""

    def serving(name, gpu, *flags):
        sm = GPUS[gpu]
        monkeypatch.setenv(SERVER_ARGUMENTS, json.dumps([str(shared(f"models/{name}")), "--device", "cuda", *flags]))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *device: divmod(sm, 10))
        settled._flags.cache_clear()
        facts = dict.fromkeys(["is_sm90", "is_hopper_with_cuda_12_3"], sm == 90)
        facts |= dict.fromkeys(["is_sm100", "is_sm100_or_sm110", "is_blackwell"], sm == 100)
        facts |= {"device_sm": sm, "device_capability": divmod(sm, 10)}
        return override_platform(is_cuda=True, has_flashinfer=True, **facts)

    return serving


def planned(run, name, gpu, flags=""):
    printed = run(f"model --dry-run --json --device-name {gpu} -- sglang serve {shared(f'models/{name}')} {flags}")[1]
    return {each["op"] for each in json.loads(printed)["problems"] if "engine" not in each}


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", MODELS)
def test_a_plan_has_ours_only_beside_a_back_end_that_it_takes_turns_with(name, gpu, serving, run):
    with serving(name, gpu):
        runner, attention = settled.moe_runner(), settled.decode_attention()
    assert attention is not None
    ops = planned(run, name, gpu)
    assert ("moe" in ops) == (runner is None)
    assert "decode" not in ops or attention == "fa3"


def test_a_named_back_end_counts_before_the_models(serving, run):
    with serving("google--gemma-4-26B-A4B", "H200", "--attention-backend", "fa3"):
        assert settled.decode_attention() == "fa3"
    assert "decode" in planned(run, "google--gemma-4-26B-A4B", "H200", "--attention-backend fa3")


def test_a_comparison_takes_the_models_runner_for_the_default(serving):
    with serving("deepseek-ai--DeepSeek-V3", "B200"):
        assert settled.moe_runner() == "flashinfer_trtllm"
    found = baseline_of(SGLANG, "moe").candidates(MoEProblem(experts=4, hidden=128, intermediate=128, topk=2))
    assert (found.default, list(found.same_layout)) == ("FLASHINFER_TRTLLM", ["TRITON"])


def test_flash_attention_is_not_timed_in_place_of_another_default(serving):
    problem = DecodeProblem(4, 2, 64, page_size=1)
    with serving("google--gemma-4-26B-A4B", "H200"):
        default = baseline_of(SGLANG, "decode").candidates(problem).default
    assert default == "TRITON"
    with pytest.raises(AutotuneError, match="only beside --attention-backend fa3"):
        layer_on(SGLANG, problem, (), default).load(None, site())


def test_a_line_that_sglang_refuses_leaves_the_choice_to_each_layer(serving):
    with serving("deepseek-ai--DeepSeek-V3", "B200", "--no-such-flag"):
        assert (settled.moe_runner(), settled.decode_attention()) == (None, None)
