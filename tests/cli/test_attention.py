import json

import pytest

import autotune
from autotune import DecodeProblem, MLAProblem, SparseMLAProblem, VarlenProblem


@pytest.mark.slow
@pytest.mark.parametrize(
    "problem",
    [
        DecodeProblem(4, 2, 64, window=100, kv_dtype="fp8"),
        MLAProblem(4, 64, 32),
        SparseMLAProblem(4, 128, 32, 64, kv_dtype="fp8"),
        VarlenProblem(1, 1, 72, causal=True),
    ],
    ids=lambda problem: problem.op,
)
def test_each_command_writes_a_file_that_is_then_served(problem, run):
    bucket = problem.buckets[0]
    code, printed, said = run(f"{problem.command().removeprefix('autotune')} --trials 2 --batch-sizes {bucket} --json")
    assert code == 0, said
    (tuned,) = json.loads(printed)["problems"]
    assert tuned["failures"] == {} and tuned["trials"] == 3
    assert autotune.lookup(problem, bucket).to_dict() == tuned["results"][0]["config"]
    assert f"serves {bucket}" in run("list")[1]
