import numpy as np
import pytest

import autotune
from autotune import InputError, MoEProblem, MoETarget
from autotune.moe.recorded_routing import RecordedRouting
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


def skewed_dump(tokens, layers):
    """An engine's dump, whose first layer is dense. Each other layer sends all tokens to two experts of its own."""
    ids = np.zeros((tokens, layers, 2), int)
    ids[:, 1:] = (np.arange(1, layers)[:, None] + [0, 1]) % 8
    return ids


@pytest.mark.parametrize(("tokens", "layer_counts"), [(4096, ()), (20, (48, 47)), (100, (48, 47))])
@pytest.mark.parametrize("has_layers_first", [True, False])
def test_both_orders_of_the_axes_are_read(tokens, layer_counts, has_layers_first, tmp_path, caplog):
    ids = skewed_dump(tokens, 48)
    np.save(tmp_path / "ids.npy", ids.swapaxes(0, 1) if has_layers_first else ids)
    read = RecordedRouting.open(tmp_path / "ids.npy", autotune.MoEProblem(8, 64, 32, 2), layer_counts).values
    assert np.array_equal(read, ids.swapaxes(0, 1)[1:33]) and f"{tokens} tokens in 47 MoE layers" in caplog.text


@pytest.mark.parametrize(("tokens", "layer_counts"), [(48, (48,)), (100, ())])
def test_axes_that_cannot_be_told_apart_are_refused(tokens, layer_counts, tmp_path):
    np.save(tmp_path / "ids.npy", skewed_dump(tokens, 48))
    with pytest.raises(autotune.InputError, match="its layers or its tokens"):
        RecordedRouting.open(tmp_path / "ids.npy", autotune.MoEProblem(8, 64, 32, 2), layer_counts)
