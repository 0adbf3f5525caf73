"""We plan the file that the engine will ask for."""

import ast
import json
from importlib import import_module
from unittest.mock import Mock

import pytest

from autotune.registry import ENGINES
from tests.support import package_folder, shared

MODELS = {
    "QWEN": "models/Qwen--Qwen3-30B-A3B",
    "QWEN-FP8": "models/Qwen--Qwen3-30B-A3B-FP8",
    "QWEN3.5": "models/Qwen--Qwen3.5-35B-A3B",
    "NEXT": "models/Qwen--Qwen3-Next-80B-A3B-Thinking",
    "DEEPSEEK": "models/deepseek-ai--DeepSeek-V3",
    "GPT-OSS": "models/openai--gpt-oss-20b",
    "GLM": "cases/glm-layout",
}
# Flags, then the start of each file's name, then top-k.
CASES = [
    ("--engine sglang --model GLM --tp 4", ["E=97,N=256"], 7),
    ("--engine sglang --model GLM --tp 4 --ep 2", ["E=48,N=512"], 6),
    ("--engine sglang --model NEXT", ["E=513,N=512"], 11),
    ("--engine sglang --model NEXT --tp 4 --ep 4", ["E=129,N=512"], 11),
    ("--engine sglang --model QWEN3.5", ["E=256,N=512"], 8),
    ("--engine sglang --model DEEPSEEK --tp 8", ["E=257,N=256"], 9),
    ("--from-log shared-expert-with-ep.log --model NEXT", ["E=129,N=512"], 11),
    ("--engine vllm --model GPT-OSS --dtype bf16 --tp 2 --dp 4 --enable-expert-parallel", ["E=4,N=2880"], 4),
    ("--engine vllm --model QWEN --tp 2 --dp 2", ["E=128,N=192"], 8),
    ("--from-log redundant-experts.log --model DEEPSEEK", ["E=36,N=2048"], 8),
    ("--engine vllm --model DEEPSEEK --tp 8 -ep --num-redundant-experts 32", ["E=36,N=2048"], 8),
    ("--from-log uneven-experts.log --model QWEN", ["E=43,N=768", "E=42,N=768"], 8),
    ("--engine vllm --model QWEN --ep 3", ["E=43,N=768", "E=42,N=768"], 8),
    ("--engine vllm --model QWEN --tensor-parallel-size 2", ["E=128,N=384"], 8),
    ("--engine vllm --model QWEN -tp 2 --data-parallel-size 2 --enable-expert-parallel", ["E=32,N=768"], 8),
    ("--engine vllm --model QWEN --tp-size 2 --tune --trust-remote-code --batch-size 1 2 4", ["E=128,N=384"], 8),
    (
        "--engine sglang --model DEEPSEEK --tp-size 8 --dtype fp8_w8a8 --per-channel-quant "
        "--disable-shared-experts-fusion",
        ["E=256,N=256,device_name=NVIDIA_L40S,dtype=fp8_w8a8,per_channel_quant=True"],
        8,
    ),
]


@pytest.fixture
def plan(run):
    def plan(flags, device="NVIDIA L40S"):
        words = [
            shared(MODELS.get(word, f"cases/{word}")) if word in MODELS or ".log" in word else word
            for word in flags.split()
        ]
        named = "" if "--from-log" in flags else f"--device-name '{device}'"
        code, printed, said = run(f"moe {' '.join(map(str, words))} {named} --dry-run --json")
        return json.loads(printed)["problems"] if code == 0 else (code, said)

    return plan


@pytest.mark.parametrize(("flags", "names", "topk"), CASES, ids=[case[0] for case in CASES])
def test_each_way_to_spread_a_layer(flags, names, topk, plan):
    problems = plan(flags)
    assert [(problem["file"][: len(names[0])], problem["topk"]) for problem in problems] == [
        (name, topk) for name in names
    ]


def test_sglang_refuses_an_uneven_split(plan):
    code, said = plan("--engine sglang --model QWEN --ep 3")
    assert code == 2 and "divide" in said


@pytest.mark.parametrize("flags", ["", "--engine sglang"])
def test_an_older_sglangs_warning_has_vllms_words(flags, plan):
    (problem,) = plan(f"--from-log older-sglang.log --model QWEN-FP8 {flags}")
    assert problem["engine"] == "sglang" and "[128, 128]" in problem["file"]


def test_the_warning_of_another_kernel_is_called_so(plan):
    code, said = plan("--from-log dense-warning.log --model QWEN-FP8")
    assert code == 2 and "autotune gemm --from-log" in said


@pytest.mark.parametrize(("engine", "name"), [("vllm", "AMD_Instinct_MI300X"), ("sglang", "AMD_Instinct_MI300X_VF")])
def test_a_virtual_amd_gpu(engine, name, plan):
    assert plan(f"--engine {engine} --model QWEN", "AMD Instinct MI300X VF")[0]["file"].endswith(f"={name}.json")


@pytest.mark.extra
def test_each_of_vllms_own_names_for_an_amd_gpu_is_kept():
    source = (package_folder("vllm") / "platforms/rocm.py").read_text()  # it imports only where ROCm is
    table = source.partition("_ROCM_DEVICE_ID_NAME_MAP")[2].partition("}")[0]
    names = set(table.split('"')[3::4])
    assert len(names) > 5 and {ENGINES["vllm"].device_slug(name.replace("_", " ")) for name in names} == names


@pytest.mark.extra
@pytest.mark.parametrize(("gpus", "copies"), [(2, 0), (3, 0), (5, 0), (7, 0), (6, 4), (8, 16)])
def test_the_experts_on_each_gpu_are_those_of_vllms_own_map(gpus, copies, plan):
    package_folder("vllm")
    spread = import_module("vllm.model_executor.layers.fused_moe.expert_map_manager").determine_expert_map
    theirs = {spread(gpus, rank, 128 + copies)[0] for rank in range(gpus)}
    problems = plan(f"--engine vllm --model QWEN --dp {gpus} -ep --redundant-experts {copies}")
    assert {problem["experts"] for problem in problems} == theirs


@pytest.mark.extra
@pytest.mark.parametrize("ep", [1, 2])
@pytest.mark.parametrize("device", ["NVIDIA L40S", "AMD Instinct MI300X"])
def test_glms_shared_expert_is_fused_where_sglangs_own_rule_says(device, ep, plan):
    """Its model files import GPU libraries, so the rule is taken from the source and run alone."""
    tree = ast.parse((package_folder("sglang") / "srt/models/glm4_moe.py").read_text())
    rule = next(node for node in ast.walk(tree) if getattr(node, "name", "") == "shared_experts_fusion_disable_reason")
    rule.decorator_list, is_amd = [], "AMD" in device
    scope = {
        "_is_cuda": not is_amd,
        "_is_hip": is_amd,
        "torch": Mock(**{"cuda.get_device_capability.return_value": (9, 4) if is_amd else (8, 9)}),
        "get_parallel": lambda: Mock(moe_ep_size=ep),
        "get_moe_a2a_backend": lambda: Mock(is_deepep=bool, is_mori=bool),
    }
    exec(ast.unparse(rule), scope)
    is_fused = scope[rule.name](None, None, None) is None
    assert plan(f"--engine sglang --model GLM --tp 4 --ep {ep}", device)[0]["experts"] == 96 // ep + is_fused
