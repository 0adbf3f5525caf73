"""`autotune mamba` and `autotune gemm`: plans, files, and the engines' own loaders."""

import io
import json
import shlex
import sys
from importlib import import_module

import pytest

from autotune.engines.tuned.gemm.problem import SglangGemm, VllmGemm
from autotune.engines.tuned.gemm.target import GemmTarget
from autotune.engines.tuned.mamba.problem import MambaConfig, MambaProblem
from autotune.engines.tuned.mamba.target import MambaTarget
from autotune.store.schema import Entry
from tests.support import H100, cli, package_folder, passes_apart, shared

ON_H100 = f"--dry-run --json --device-name '{H100.name}'"
DENSE = "N=512,K=256,device_name={},dtype=fp8_w8a8,block_shape=[128,{}128].json"
MAMBA = "headdim=64,dstate=128,device_name=NVIDIA_L4,cache_dtype={}.json"
TILE = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1}
WINNERS = {
    "mamba": (MambaTarget(MambaProblem(80, 96)), MambaConfig(2, 16)),
    "vllm": (GemmTarget(VllmGemm(520, 256)), VllmGemm.structures[0](32, 32, 128, 7, 8, 5)),
    "sglang": (GemmTarget(SglangGemm(520, 256)), SglangGemm.structures[0](32, 32, 128, 7, 8, 5, swap=True)),
}


def planned(run, line):
    code, out, err = run(line)
    assert code == 0, err
    return json.loads(out)["problems"], err


def model(name):
    return shared(f"models/{name}")


@pytest.fixture
def on_h100(monkeypatch):
    """Both engines believe that they are on an H100."""
    package_folder("vllm"), package_folder("sglang")
    monkeypatch.delenv("VLLM_TUNED_CONFIG_FOLDER", raising=False)
    for module in (
        MambaProblem().adapter().mamba_ssm,
        import_module("vllm.model_executor.layers.quantization.utils.fp8_utils"),
    ):
        monkeypatch.setattr(module, "get_device_name_as_file_name", lambda: H100.name.replace(" ", "_"))
    monkeypatch.setattr(import_module("sglang.kernels.ops.gemm.fp8_kernel"), "get_device_name", lambda: H100.name)


def written(target, config, bucket=64):
    file = target.shelf(H100, None)
    file.folder.mkdir(parents=True, exist_ok=True)
    file.write({bucket: Entry(config.to_dict())})
    return file


@pytest.mark.extra
def test_the_real_kernels_pass_the_check():
    package_folder("vllm")
    passes_apart("engines/further_checks.py")


@pytest.mark.extra
@pytest.mark.parametrize("name", WINNERS)
def test_the_loader_gets_our_bucket_and_the_file_verifies_and_is_listed(name, on_h100, run):
    target, winner = WINNERS[name]
    sizes = sorted(target.problem.grid)
    before = target.shelf(H100, None).incumbents(sizes)
    assert set(before.values()) == {target.problem.default_config(1, H100)}
    file = written(target, winner)
    assert file.incumbents(sizes) == {**before, 64: winner}
    assert run(f"verify --static {shlex.quote(str(file.folder))}")[1].endswith("1 of 1 files pass.\n")
    (listed,) = json.loads(run(f"list --json --device-name '{H100.name}'")[1])["engine_files"]
    step = "VLLM_TUNED_CONFIG_FOLDER is" if name == "mamba" else f"copied to {package_folder(name)}"
    assert listed["path"] == str(file.path) and step in listed["notes"][0]
    words = shlex.split(file.advice([64], "").splitlines()[-1])
    if name == "mamba":
        assert words == ["export", f"VLLM_TUNED_CONFIG_FOLDER={file.folder}"]
    else:
        assert words == ["cp", str(file.path), f"{package_folder(name).resolve() / target.problem.own_folder}/"]


@pytest.mark.extra
def test_the_buckets_of_a_shipped_mamba_file_stay(on_h100):
    target = MambaTarget(MambaProblem(heads=96))
    shipped = next(package_folder("vllm").rglob(target.shelf(H100, None).path.name))
    before = {key: entry for key, entry in json.loads(shipped.read_text()).items() if key.isdigit()}
    after = json.loads(written(target, MambaConfig(2, 16), 96).path.read_text())
    assert before.items() <= after.items() and after["96"] == {"BLOCK_SIZE_M": 2, "num_warps": 16}


@pytest.mark.extra
def test_a_wrong_entry_that_was_served_is_not_written_again(on_h100):
    target, winner = WINNERS["vllm"]
    (file := written(target, winner)).path.write_text(json.dumps({"1": {**TILE, "BLOCK_SIZE_K": 256}}))
    written(target, winner)
    assert {entry["BLOCK_SIZE_K"] for entry in json.loads(file.path.read_text()).values()} == {128}


@pytest.mark.extra
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_every_shipped_file_is_understood(engine, run):
    paths = [
        *package_folder(engine).rglob("N=*fp8_w8a8,block_shape*.json"),
        *package_folder(engine).rglob("headdim=*.json"),
    ]
    faults = [err for path in paths[::3] if (err := run(f"verify --static {shlex.quote(str(path))}")[2])]
    assert len(paths) > 100 and len(faults) < len(paths) / 30
    assert [
        each for each in faults if not any(cause in each for cause in ("silently", "bytes that", "never load"))
    ] == []


@pytest.mark.parametrize(
    ("name", "entry", "cause"),
    [
        (DENSE.format("NVIDIA_L4", ""), {**TILE, "BLOCK_SIZE_K": 256}, "silently give wrong numbers"),
        (DENSE.format("NVIDIA_L4", ""), {**TILE, "SPLIT_K": 2}, "the key SPLIT_K would crash"),
        (DENSE.format("NVIDIA_L4", ""), {**TILE, "kpack": 2}, "a key of AMD's Triton"),
        (DENSE.format("NVIDIA_L4", " "), {**TILE, "SWAP_AB": True}, "kernel for Hopper"),
        (DENSE.format("NVIDIA_H200", " "), {**TILE, "SPLIT_K": 1}, "must be left out"),
        (DENSE.format("NVIDIA_H200_NVL", ""), TILE, "calls this GPU NVIDIA_H200"),
        (DENSE.format("NVIDIA_L4", "").replace("fp8", "int8"), TILE, "another kernel"),
        (MAMBA.format("float32"), {"BLOCK_SIZE_M": 4}, "num_warps is missing"),
        (MAMBA.format("float32"), {"BLOCK_SIZE_M": 6, "num_warps": 4}, "BLOCK_SIZE_M cannot be 6"),
        (MAMBA.format("bfloat16"), {"BLOCK_SIZE_M": 4, "num_warps": 4}, "it asks for float16"),
    ],
)
def test_verify_says_what_the_engine_would_trip_over(name, entry, cause, tmp_path, run):
    (path := tmp_path / name).write_text(json.dumps({"8": entry}))
    code, _, err = run(f"verify --static {shlex.quote(str(path))}")
    assert code and cause in err


def test_flags_count_requests_and_the_file_counts_states(run):
    (plan,), err = planned(run, f"mamba --engine vllm --head-dim 64 --state 128 --tp 2 --batch-sizes 1,8 {ON_H100}")
    assert plan["file"] == "headdim=64,dstate=128,device_name=NVIDIA_H100_80GB_HBM3,cache_dtype=float32.json"
    assert (plan["buckets"], plan["groups"], err) == ([32, 256], 4, "")


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        ({"model_type": "mamba2", "state_size": 128, "head_dim": 64, "num_heads": 80, "n_groups": 1}, (64, 128, 80)),
        ({"mamba_d_state": 128, "mamba_n_heads": 128, "mamba_d_head": 64}, (64, 128, 128)),
        ({"mamba_d_state": 16, "mamba_expand": 2, "hidden_size": 4096}, (8192, 16, 1)),
    ],
)
def test_each_family_spells_its_mamba_layer(config, shape, tmp_path, run):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (plan,), _ = planned(run, f"mamba --model {tmp_path} {ON_H100}")
    assert (plan["head_dim"], plan["state"], plan["heads"], plan["cache_dtype"]) == (*shape, "bf16")


@pytest.mark.parametrize(
    ("name", "flags", "shapes"),
    [
        ("Qwen--Qwen3-30B-A3B-FP8", "vllm", "5120x2048 2048x4096"),
        ("MiniMaxAI--MiniMax-M2.5", "sglang --tp 4", "2048x3072 3072x1536"),
        ("deepseek-ai--DeepSeek-V3", "sglang --tp 8", "2112x7168 3072x1536 4096x512 7168x2048 4608x7168 7168x2304"),
        (
            "deepseek-ai--DeepSeek-V3",
            "vllm --tp 8",
            "2112x7168 3072x1536 4096x512 7168x2048 4608x7168 7168x2304 512x7168 7168x256",
        ),
        ("deepseek-ai--DeepSeek-V4-Flash", "vllm", "1536x4096 32768x1024 4096x8192 8192x1024 4096x4096 4096x2048"),
    ],
)
def test_a_models_dense_layers(name, flags, shapes, run):
    plans, err = planned(run, f"gemm --model {model(name)} --engine {flags} {ON_H100}")
    assert [f"{each['n']}x{each['k']}" for each in plans] == shapes.split()
    assert "would not run this kernel" in err


@pytest.mark.parametrize(
    ("engine", "gpu", "variable", "is_included"),
    [
        ("vllm", "H100", "", False),
        ("vllm", "L40S", "", False),
        ("vllm", "L40S", "VLLM_STRICT_QUANT_SCHEME=1", True),
        ("vllm", "MI300X", "", True),
        ("vllm", "MI300X", "VLLM_ROCM_USE_AITER=1", False),
        ("sglang", "L40S", "", True),
        ("sglang", "H100", "", False),
        ("sglang", "H100", "SGLANG_ENABLE_JIT_DEEPGEMM=0", True),
        ("sglang", "B200", "", False),
    ],
)
def test_model_includes_the_dense_kernel_where_it_would_run(engine, gpu, variable, is_included, run, monkeypatch):
    if variable:
        monkeypatch.setenv(*variable.split("="))
    flags = f"--engine {engine} --dry-run --json --device-name {gpu}"
    plans, _ = planned(run, f"model {model('Qwen--Qwen3-30B-A3B-FP8')} {flags}")
    assert [each["n"] for each in plans if each["op"] == "gemm"] == ([5120, 2048] if is_included else [])
    assert ("would not run" in planned(run, f"gemm --n 512 --k 256 {flags}")[1]) != is_included


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_model_includes_mamba_for_vllm_alone(engine, run):
    nemotron = model("nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8")
    plans, err = planned(run, f"model {nemotron} --engine {engine} --tp 4 --max-requests 64 {ON_H100}")
    found = [(each["heads"], each["cache_dtype"], each["buckets"][-1]) for each in plans if each["op"] == "mamba"]
    assert (found, "Left out: Mamba" in err) == (([(32, "fp32", 2048)], False) if engine == "vllm" else ([], True))


@pytest.mark.parametrize(
    ("command", "opening", "file"),
    [
        ("mamba", "Mamba SSU config. {} /x/vllm/model_executor/layers/mamba/", MAMBA.format("float16")),
        ("gemm", "W8A8 Block FP8 kernel config. {} /x/vllm/model_executor/configs/", DENSE.format("NVIDIA_L4", "")),
        (
            "gemm",
            "W8A8 Block FP8 kernel config. {} /x/sglang/kernels/ops/gemm/configs/",
            DENSE.format("NVIDIA_L4", " "),
        ),
    ],
)
def test_a_pasted_warning_plans_the_file_that_it_misses(command, opening, file, run, monkeypatch):
    warning = "WARNING Using default " + opening.format("Performance might be sub-optimal! Config file not found at")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO((warning + file).encode())))
    assert [each["file"] for each in planned(run, f"{command} --from-log - --dry-run --json")[0]] == [file]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("gemm --engine vllm --n 512", "Supply --n N and --k K"),
        ("gemm --engine vllm --n 0 --k 4", "--n 0 is not a size"),
        ("gemm --engine vllm --n 512 --k 256 --tp 2", "Drop --tp"),
        ("gemm --engine vllm --n 512 --k 256 --block-shape 128x100", "two powers of two"),
        ("gemm --engine vllm --n 512 --k 256 --device-name A100", "needs fp8 tensor cores"),
        ("gemm --engine native --n 512 --k 256", "Use --engine vllm or --engine sglang"),
        ("mamba --engine sglang", "Use --engine vllm"),
        ("mamba --tp 3", "These work: --tp 1, 2, 4"),
        ("mamba --heads 12 --groups 8", "do not divide into 8 groups"),
        ("mamba --cache-dtype fp8", "--cache-dtype fp8 is not supported"),
        ("mamba --max-requests 0", "--max-requests 0 must be from 1"),
    ],
)
def test_bad_input_names_the_fix(line, cause, run):
    code, _, err = run(f"{line} --dry-run")
    assert code == 2 and cause in err


@pytest.mark.extra
@pytest.mark.gpu
@pytest.mark.parametrize(
    "line", ["mamba --engine vllm", *(f"gemm --engine {each} --n 520 --k 768" for each in ("vllm", "sglang"))]
)
def test_a_run_writes_a_file_that_verifies(line):
    package_folder(line.split()[2])
    ran = cli(*line.split(), "--batch-sizes", "1,64", "--trials", "6")
    assert ran.returncode == 0 and "own loader was asked" in ran.stdout, ran.stderr
    checked = cli("verify", ran.stdout.split("Config: ")[1].splitlines()[0], "--json", "--batch-sizes", "64")
    assert [row["correct"] for row in json.loads(checked.stdout)["buckets"]] == [True]
