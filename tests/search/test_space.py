from dataclasses import replace

import pytest

from autotune import InputError, MoEProblem, MoETarget
from autotune.moe.config import TiledConfig
from autotune.moe.defaults import default_tiled
from autotune.search.plan import make_plan
from tests.support import H100

TARGET = MoETarget(MoEProblem(dtype="fp8"))
TEXT = "# größe\n[tiled]\nblock_m = [32, 16]\n[tiled.up]\nwarps = 8\n"


def space(tmp_path, data):
    path = tmp_path / "space.toml"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return make_plan(TARGET, H100, None, path, None).space


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_users_space_narrows_ours_however_it_was_saved(encoding, tmp_path):
    (structure,) = space(tmp_path, TEXT.replace("\n", "\r\n").encode(encoding)).structures.values()
    assert structure.kind is TiledConfig
    assert (structure.choices["block_m"], structure.choices["up_warps"]) == ((16, 32), (8,))
    assert structure.choices["down_warps"] == (4, 8)
    assert set(structure.stages) == {"up", "down"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[tiled\n", "is not TOML"),
        ("", "names no structure"),
        ("block_m = [16]", "outside any structure"),
        ('op = "decode"\n[tiled]', "a space for 'decode'"),
        ("[tilde]", "Did you mean tiled"),
        ("[tiled.up]\nwraps = [4]", "Did you mean up_warps"),
        ("[tiled]\nblock_m = [48]", "block_m cannot be 48. Use one of: 16, 32"),
        ("[tiled]\nblock_m = ['16']", "block_m cannot be '16'"),
        ("[tiled]\noverlap = [1]", "overlap cannot be 1"),
        ("[tiled]\nblock_m = []", "has no values"),
        ("[tiled.up]\nblock_n = 256\nblock_k = 512\nstages = 8", "fits NVIDIA H100"),
        (b"\xe9\xff[tiled]", "Save it as UTF-8"),
    ],
)
def test_a_bad_space_is_refused_with_its_name_and_cause(text, words, tmp_path):
    with pytest.raises(InputError, match=words) as raised:
        space(tmp_path, text)
    assert "space.toml" in str(raised.value)


def test_a_step_that_is_ruled_out_alone_takes_along_only_the_changes_that_it_needs():
    plan = make_plan(TARGET, H100, None, None, None)
    structure, allowed = plan.space.structures[TiledConfig], lambda config: plan.feasible(config, 4096)
    start = default_tiled(TARGET.problem, 4096, H100)
    step = replace(start, block_m=32)
    far = replace(step, up_paired=False, up_tail=0, down_tail=0, up_stages=2, down_walk=1, down_tma=False)
    assert (allowed(start), allowed(step), allowed(far)) == (True, False, True)
    assert structure.detour(start, step, [start, step, far], allowed) == replace(
        step, up_paired=False, up_tail=0, down_tail=0
    )
    assert structure.detour(start, step, [start, step], allowed) is None
