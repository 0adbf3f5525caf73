import numpy as np
import pytest

from autotune import InputError, MoEProblem, MoETarget
from autotune.target import Case
from tests.support import site

PROBLEM = MoEProblem(8, 32, 32, 2)


def test_each_draw_takes_its_tokens_from_one_recorded_layer(tmp_path):
    np.save(tmp_path / "ids.npy", [[[0, 1], [1, 2]], [[6, 7], [7, 5]]])
    target = MoETarget(PROBLEM, str(tmp_path / "ids.npy"))
    draws = [target.inputs(Case(5, "recorded", draw), site()).topk_ids.tolist() for draw in (0, 1)]
    assert [set(map(tuple, ids)) for ids in draws] == [{(0, 1), (1, 2)}, {(6, 7), (7, 5)}]


@pytest.mark.parametrize(
    ("ids", "words"), [([[0, 8]], "2 of 8 experts"), ([[0, 1, 2]], "3 ids a token"), ([[0.5, 1]], "not a .npy file")]
)
def test_another_models_ids_are_refused(ids, words, tmp_path):
    np.save(tmp_path / "ids.npy", ids)
    with pytest.raises(InputError, match=words):
        MoETarget(PROBLEM, str(tmp_path / "ids.npy"))
