import json

import pytest

from tests.support import python

SHARED_BYTES = {
    "sm_80": 166_912, "sm_89": 101_376, "sm_90": 232_448, "sm_100": 232_448,
    "sm_120": 101_376, "sm_121": 101_376, "gfx942": 65_536,
}  # fmt: skip


@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_default_configs_compile_and_fit_shared_memory(arch):
    ran = python("-m", "tests.kernels.compile_defaults", arch)
    assert ran.returncode == 0, ran.stderr[-2000:]
    outcomes = json.loads(ran.stdout.splitlines()[-1])
    assert [outcome for outcome in outcomes if outcome["fault"]] == []
    assert 0 < max(outcome["shared"] for outcome in outcomes) <= SHARED_BYTES[arch]
