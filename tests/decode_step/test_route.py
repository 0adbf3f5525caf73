import pytest
import torch

import autotune
from autotune import RouteProblem
from autotune.routing.kernel import RouteCall
from autotune.routing.target import RouteTarget, reference
from tests.decode_step.checking import check
from tests.support import HERE


@pytest.mark.parametrize(
    "problem",
    [
        RouteProblem(256, 8, "sigmoid", True, 8, 4),
        RouteProblem(60, 6, "softmax", False, 6, 2),
        RouteProblem(24, 3, "softmax", True),
        RouteProblem(96, 6, "sqrtsoftplus", True),
        RouteProblem(6, 2, "sigmoid", True, 6, 3),
        RouteProblem(16, 1, "sigmoid"),
    ],
    ids=str,
)
def test_each_kind_of_router(problem):
    check(RouteTarget(problem), 9, "random")


def test_a_worked_example_with_groups_and_a_bias():
    scores = torch.tensor([[0.9, 0.1, 0.6, 0.5, 0.2, 0.3]], device=HERE)
    bias = torch.tensor([0, 0, 0, 0.2, 0, 0], device=HERE)  # The second group has the best two, and 3 now beats 2.
    options = {"scoring": "sigmoid", "bias": bias, "groups": 3, "topk_groups": 1, "scale": 2.2}
    weights, ids = autotune.route(scores.logit(), 2, **options)
    assert ids.tolist() == [[3, 2]] and weights[0].tolist() == pytest.approx([1.0, 1.2])


@pytest.mark.parametrize("scoring", ["sigmoid", "sqrtsoftplus"])
def test_logits_far_from_zero(scoring):
    logits = torch.tensor([[30.0, 50, 40, -5], [-30, -20, -25, -60]], device=HERE)
    weights, ids = autotune.route(logits, 2, scoring=scoring, renormalize=False)
    assert ids.tolist() == [[1, 2], [1, 2]]
    torch.testing.assert_close(
        weights, reference(RouteCall(logits, 2, scoring, renormalize=False))[0], atol=0, rtol=1e-4
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("experts", "topk", "renormalise"), [(128, 8, True), (60, 4, False), (512, 10, True), (4, 4, True)]
)
def test_the_likeliest_experts_are_chosen_and_a_tie_goes_to_the_lower_id(experts, topk, renormalise, dtype):
    logits = 4 * torch.randn(5, experts, generator=torch.Generator().manual_seed(0))
    logits[1], logits[2] = logits[1].round(), -logits[2].abs() - 200
    logits[3] = 0.0 * logits[3]  # zeros of both signs
    logits[4, 1:] = -torch.inf
    logits = logits.to(HERE, dtype)
    weights, ids = autotune.route(logits, topk, renormalize=renormalise)
    expected = (logits.double() + 0).argsort(dim=1, descending=True, stable=True)[:, :topk]
    shares = logits.double().softmax(1).gather(1, expected)
    assert ids.tolist() == expected.tolist()
    torch.testing.assert_close(weights, (shares / shares.sum(1, keepdim=True) if renormalise else shares).float())


@pytest.mark.filterwarnings("ignore:invalid value")
def test_padding_gets_no_expert_and_a_row_of_nan_gets_real_ones():
    logits, is_padding = torch.full((2, 6), torch.nan, device=HERE), torch.tensor([True, False], device=HERE)
    weights, ids = autotune.route(logits, 2, is_padding=is_padding)
    assert (ids.tolist(), weights[0].tolist()) == ([[-1, -1], [0, 1]], [0, 0])


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"topk": 9}, "^topk 9"),
        ({"topk": 0}, "^topk 0"),
        ({"scoring": "tanh"}, "^scoring tanh"),
        ({"groups": 3}, "^groups 3"),
        ({"groups": 4, "topk_groups": 1, "topk": 3}, "^topk 3"),
        ({"bias": torch.zeros(7, device=HERE)}, "^bias has shape"),
        ({"logits": torch.zeros(8, device=HERE)}, "^logits has shape"),
        ({"scale": float("nan")}, "^scale is"),
    ],
)
def test_a_wrong_argument_is_named(changes, named):
    with pytest.raises(autotune.InputError, match=named):
        autotune.route(**{"logits": torch.zeros(1, 8, device=HERE), "topk": 2, **changes})
