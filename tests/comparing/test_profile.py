"""`autotune profile`: how it reads a trace, what it works out from that, and what it stores."""

import json

import pytest

from autotune import MoEProblem
from autotune.comparing import profiling, servers, timelines
from autotune.comparing.timelines import Launch
from autotune.errors import AutotuneError
from autotune.measure.roofline import PeakRates
from autotune.target import Cost
from tests.comparing.test_bench import one_h100  # noqa: F401
from tests.support import package_folder

CONFIG = {
    "model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "num_hidden_layers": 40, "dtype": "bfloat16",
    "hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "vocab_size": 1024,
    "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "max_position_embeddings": 4096,
}  # fmt: skip


def trace(steps, experts_us=10):
    """Each step has a layer whose launches overlap, and a pause of the host before its head."""
    step = [
        ("_prepare_pos_seq_lens_kernel", 0, 1),
        ("triton_red_fused_add_rms_norm_moe_forward_0", 50, 52),
        ("project_directly", 51, 56),
        ("void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<2>>>(Params)", 57, 65),
        ("triton_poi_fused_moe_forward_0", 65, 66),
        ("void vllm::moe::topkGating<8, 128>(float const*)", 66, 68),
        ("direct_gate_up", 67, 68 + experts_us),
        ("norm_rows", 67, 69 + experts_us),
        ("nvjet_sm90_tst_384x8_64x4_2x1_v_bz_TNT", 200, 300),
        ("_gumbel_sample_kernel", 300, 320),
    ]
    return [Launch(name, 1000 * at + start, 1000 * at + end) for at in range(steps) for name, start, end in step]


def test_each_launch_is_charged_what_it_adds_and_the_hosts_pauses_are_left_out():
    step = timelines.usual_step(trace(4))
    assert step.time_us == {
        "norms, RoPE and cache": 3,
        "projections": 4,
        "attention": 9,
        "other": 1,
        "router": 2,
        "experts": 10,
        "output head": 100,
        "sampling and set-up": 21,
    }
    assert step.launches.total() == 10


@pytest.mark.parametrize(("end_us", "projections_us", "experts_us"), [(160, 4, 100), (170, 6, 100)])
def test_a_shared_expert_beside_the_routed_ones_is_charged_only_what_outlasts_them(end_us, projections_us, experts_us):
    launches = [each._replace(end_us=171) if each.name == "norm_rows" else each for each in trace(1, experts_us=100)]
    step = timelines.usual_step([*launches, Launch("project_streamed", 66, end_us, stream=1)])
    assert (step.time_us["projections"], step.time_us["experts"]) == (projections_us, experts_us)


def test_a_first_projection_with_its_norm_inside_is_not_taken_for_the_output_head():
    step = timelines.usual_step([each for each in trace(4) if not each.name.startswith("triton_red")])
    assert (step.time_us["projections"], step.time_us["output head"]) == (5, 100)


def test_a_trace_without_a_step_is_an_error():
    with pytest.raises(AutotuneError, match="no step"):
        timelines.usual_step([])


def test_an_expert_that_several_tokens_choose_counts_once_in_the_roofline():
    problem = MoEProblem(8, 256, 128, 2)
    one, many = (profiling.experts_cost(problem, tokens).bytes / (3 * 256 * 128 * 2) for tokens in (1, 1000))
    assert (one, many) == pytest.approx((2, 8))


@pytest.fixture
def profile(run, one_h100, monkeypatch, tmp_path):  # noqa: F811
    """In its engines a step takes 500 us on the clock, and the experts take 30 us without us and 10 with us."""

    def answer(setup, method, *args):
        if method == "watch":
            return profiling.Seen(timelines.usual_step(trace(3, 10 if setup.name == "with us" else 30)), 500)
        limits = PeakRates(1e6, 1e9, 1e9), [[("output head", Cost(9e7, 0))] for _ in range(4)]
        return {"start_small": 4096, "warm": None, "limits": limits, "said": ["autotune: a line"]}[method]

    monkeypatch.setattr(profiling, "Supervised", lambda *worker: type("Child", (), {"stop": lambda self: None})())
    monkeypatch.setattr(servers, "ask", lambda calls: [answer(setup, *call) for setup, call in calls.values()])
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return lambda flags="": run(f"profile {tmp_path} --engine vllm {flags}")


def test_it_gives_the_step_at_full_depth_and_says_where_the_host_would_set_the_pace(profile):
    found = json.loads(profile("--json")[1])
    assert [load["load"] for load in found["loads"]] == ["decoding 1", "decoding 8", "decoding 32", "a prompt of 3840"]
    first = found["loads"][0]
    assert [first[side]["full_depth_us"] for side in ("without", "with")] == [121 + 490, 121 + 290]
    assert [first[side]["is_host_bound"] for side in ("without", "with")] == [False, True]
    assert first["roofline_us"] == {"output head": 90, "experts": 1.6}
    printed = profile()[1]
    assert printed.count("the host would set the pace with us") == 3 and "3.00x" in printed


def test_the_report_draws_it_and_names_a_damaged_one(profile, run, tmp_path, home):
    stored = json.loads(profile("--json")[1])
    (home / "runs/a.profile.json").write_text(json.dumps({"format": 1, "loads": [{}]}))
    (home / "runs/b.profile.json").write_text("{")
    for paths, damaged in (("", 2), (f"'{stored['path']}'", 0)):
        assert run(f"report {paths} --out {tmp_path / 'page.html'}")[0] == 0
        page = (tmp_path / "page.html").read_text()
        assert page.count("<img") == 4 and page.count(".profile.json") == damaged


@pytest.mark.extra
@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "flags"), [("vllm", "--moe-backend triton"), ("sglang", "--moe-runner-backend triton")]
)
def test_in_a_real_engine_no_part_is_faster_than_its_roofline(run, tmp_path, monkeypatch, engine, flags):
    package_folder(engine)
    monkeypatch.setenv(f"AUTOTUNE_{engine.upper()}", "all")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    code, printed, said = run(f"profile {tmp_path} --engine {engine} --json --engine-flags '{flags}'")
    assert code == 0, said
    for load in json.loads(printed)["loads"]:
        assert set(load["roofline_us"]) == {"projections", "attention", "experts", "output head"}
        assert all(
            load[side]["parts_us"][part] >= us
            for part, us in load["roofline_us"].items()
            for side in ("without", "with")
        )
