import pytest
import torch

from autotune.moe.kernels.router import choose_experts
from tests.support import DEVICE, HERE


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
    weights, ids = choose_experts(logits, topk, renormalise, None, DEVICE)
    expected = (logits.double() + 0).argsort(dim=1, descending=True, stable=True)[:, :topk]
    shares = logits.double().softmax(1).gather(1, expected)
    assert ids.tolist() == expected.tolist()
    torch.testing.assert_close(weights, (shares / shares.sum(1, keepdim=True) if renormalise else shares).float())


@pytest.mark.filterwarnings("ignore:invalid value")
def test_padding_gets_no_expert_and_a_row_of_nan_gets_real_ones():
    logits, is_padding = torch.full((2, 6), torch.nan, device=HERE), torch.tensor([True, False], device=HERE)
    weights, ids = choose_experts(logits, 2, True, is_padding, DEVICE)
    assert (ids.tolist(), weights[0].tolist()) == ([[-1, -1], [0, 1]], [0, 0])
