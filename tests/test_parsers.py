"""Seeded property tests of the parsers that are ours: what we write reads back, and anything else is an InputError."""

import io
import json
import re
import textwrap
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune import InputError, MoEProblem, MoETarget
from autotune.engines.tuned.logs import missing_files
from autotune.engines.tuned.moe.kernel import problem_class
from autotune.engines.tuned.moe.names import parse_name
from autotune.moe.config import TiledConfig
from autotune.parsing import parse_seconds, parse_sizes
from autotune.registry import ENGINES, TUNED_KERNELS
from autotune.search.plan import make_plan
from tests.engines.test_logs import NAME, SGLANG, VLLM, missed
from tests.models.test_models import PLAIN, PLAN
from tests.support import H100, ROOT

FORMATS = [{}, {"dtype": "fp8"}, {"dtype": "fp8", "scales": "tensor"}, {"dtype": "int8_w8a16"}]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
TELLING = st.sampled_from([0, 1, 3, 8, 128, 10**400, "fp8", "NVFP4", "sliding_attention", "bfloat16", "\ud800"])
# Every word that the model's readers quote, and so every field that they read.
READERS = [
    *(ROOT / "autotune/models").glob("*.py"),
    *(ROOT / "autotune").glob("*/model.py"),
    *ROOT.glob("autotune/*/operation.py"),
]
MODEL_FIELDS = st.sampled_from(
    sorted({word for path in READERS for word in re.findall(r'"([a-z_]+)"', path.read_text())})
)
JSON = st.recursive(
    SCALARS | TELLING,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(MODEL_FIELDS, inner, max_size=4),
    max_leaves=8,
)


@st.composite
def edited(draw, text):
    """The text with a stretch of it replaced."""
    start = draw(st.integers(0, len(text)))
    return text[:start] + draw(st.text(max_size=6)) + text[start + draw(st.integers(0, 8)) :]


@given(
    engine=st.sampled_from(list(ENGINES.values())),
    experts=st.integers(2, 4096),
    width=st.integers(1, 200),
    device=st.from_regex(r"[A-Z][A-Za-z0-9() -]{0,30}[a-z]", fullmatch=True),
    weights=st.sampled_from(FORMATS),
)
def test_a_file_name_reads_back(engine, experts, width, device, weights):
    problem = problem_class(engine)(experts, 1024, 128 * width, 2, **weights)
    name = parse_name(problem.file_paths(device)[0].name)
    assert (name.experts, name.width, name.device) == (experts, 128 * width, engine.device_slug(device))
    assert (name.dtype, name.block_shape) == (problem.dtype_name, problem.block_shape)
    TUNED_KERNELS["moe"].require_asked(name, engine)


@given(edited(NAME) | st.text())
def test_any_other_file_name_is_refused_or_has_usable_sizes(text):
    with suppress(InputError):
        name = parse_name(text)
        assert min(name.experts, name.width, *(name.block_shape or ())) > 0 and "/" not in name.device


@given(st.text(), st.sampled_from([("vllm", VLLM), ("sglang", SGLANG)]), st.integers(20, 400), st.text())
def test_a_warning_is_found_in_any_text_at_any_width(before, warning, width, after):
    text = f"log\n{before}\n{textwrap.fill(warning[1], width)}\n{after}"
    assert missed(text.encode()) == [(warning[0], NAME)]


@given(st.binary() | edited(VLLM).map(str.encode))
def test_any_log_yields_only_files_that_it_names(data):
    assert all(
        each.name.endswith(".json") and b"N=" in data
        for each in missing_files(io.BytesIO(data), TUNED_KERNELS.values())
    )


@pytest.mark.parametrize(
    "filler", ["\n", " ", "\r\n", "(", "\x1b[", "E=1,N=1,device_name=", "Using default MoE config "]
)
def test_megabytes_of_what_nearly_matches_are_got_through(filler):
    """In quadratic time this would never end."""
    assert missed(f"log\n{filler * (2_000_000 // len(filler))}\n{VLLM}".encode()) == [("vllm", NAME)]


@given(st.integers(0, 99), st.integers(0, 99), st.integers(1, 999), st.sampled_from(["", " "]))
def test_a_duration_reads_back(hours, minutes, seconds, gap):
    parts = [f"{hours}h"] * bool(hours) + [f"{minutes}m"] * bool(minutes) + [f"{seconds}s"]
    assert parse_seconds("--budget", gap.join(parts)) == 3600 * hours + 60 * minutes + seconds


@given(st.text() | st.text("0123456789.hmsx, -e"))
def test_any_other_duration_or_list_is_refused_or_positive(text):
    with suppress(InputError):
        assert 0 < parse_seconds("--budget", text) < 10**8
    with suppress(InputError):
        assert min(parse_sizes("--batch-sizes", text, "1,2")) > 0


@settings(max_examples=8)
@given(st.sets(st.sampled_from([32, 64, 128])).map({16}.union), st.sets(st.sampled_from([2, 3, 4]), min_size=1))
def test_a_space_reads_back(tmp_path, rows, stages):
    (path := tmp_path / "space.toml").write_text(f"[tiled]\nblock_m = {[*rows]}\n[tiled.up]\nstages = {[*stages]}")
    choices = make_plan(MoETarget(MoEProblem()), H100, [64], path, None).space.structures[TiledConfig].choices
    assert (set(choices["block_m"]), set(choices["up_stages"])) == (rows, stages)


TOML = st.recursive(
    st.sampled_from(["16", "-1", "1.5", "nan", "true", "'none'", "'x'", "1979-05-27", "9" * 30]),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda each: f"[{','.join(each)}]") | inner.map("{{warps = {}}}".format)
    ),
    max_leaves=4,
)


@given(
    edited('op = "moe"\n[tiled]\nblock_m = [32, 16]\n[tiled.up]\nwarps = 8\n')
    | st.builds(
        "{}\n{} = {}".format,
        st.sampled_from(["", "[tiled]", "[[tiled]]", "[tiled.up]"]),
        st.sampled_from(["op", "up", "tiled", "block_m", "warps"]),
        TOML,
    )
)
def test_any_other_space_is_refused_by_name_or_has_configs(tmp_path, text):
    (path := tmp_path / "space.toml").write_text(text, "utf-8")
    try:
        assert make_plan(MoETarget(MoEProblem()), H100, [64], path, None).space.size > 0
    except InputError as error:
        assert "space.toml" in str(error)


@settings(max_examples=300)
@given(st.dictionaries(MODEL_FIELDS, JSON, min_size=1, max_size=3), st.sampled_from(["", "--engine sglang --tp 2"]))
def test_any_field_of_a_model_gives_a_plan_or_one_line(run, tmp_path, fields, flags):
    (tmp_path / "config.json").write_text(json.dumps(PLAIN | fields))
    code, printed, said = run(f"model {tmp_path} {flags} {PLAN}")
    assert json.loads(printed).keys() >= {"problems", "left_out"} if code == 0 else (code, said.count("\n")) == (2, 1)
