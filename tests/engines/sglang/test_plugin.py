import json

import pytest

from autotune.engines.sglang.engine import SGLANG
from autotune.registry import ENGINES, HOSTS
from tests.engines.sglang.on_cpu import WithStandIns
from tests.support import package_folder, passes_apart


@pytest.mark.extra
@pytest.mark.parametrize("checks", ["layer", "step", "line", "settled"])
def test_in_sglangs_own_layers(checks):
    package_folder("sglang")
    passes_apart(f"engines/sglang/{checks}_checks.py")


@pytest.mark.extra
@pytest.mark.gpu
def test_compare_times_its_triton_runner_beside_ours(run, tmp_path, monkeypatch):
    package_folder("sglang")
    for registry in (ENGINES, HOSTS):
        monkeypatch.setitem(registry, SGLANG.name, WithStandIns())
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 16, "num_experts_per_tok": 4}
    rest = {"model_type": "qwen3_moe", "num_hidden_layers": 1, "num_attention_heads": 16, "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps({**sizes, **rest}))
    code, out, err = run(f"compare {tmp_path} --engine sglang --batch-sizes 1,64,1024 --json")
    assert code == 0, err
    found = json.loads(out)["comparisons"][0]
    assert found["default"] == "TRITON" and {"TRITON", "autotune"} <= found["rows"]["64"]["times"].keys(), found
