"""A user's kernel that works in place, has two results, and was typed into a notebook."""

import json

import pytest
import torch

from autotune.measure.originals import Originals
from tests.support import DEVICE, python

CELLS = [
    """
from dataclasses import dataclass
import torch, triton, triton.language as tl, autotune

@triton.jit
def doubled(x):
    return 2 * x

@triton.jit(do_not_specialize=["rows"])
def accumulate(x, state, sums, rows, WAY: tl.constexpr):
    at = tl.program_id(0) * 8 + tl.arange(0, 8)
    values = doubled(tl.load(x + at))
    tl.store(state + at, values if WAY == "overwrites" else tl.load(state + at) + values)
    tl.store(sums + at, values + (WAY == "wrong sums"))
""",
    """
@dataclass(frozen=True)
class Way(autotune.Config):
    way: str = autotune.one_of("right", "also right", "overwrites", "wrong sums", default="right")

@dataclass(frozen=True)
class Accumulate(autotune.Problem):
    op, structures, buckets = "accumulate", (Way,), (4,)

@dataclass(frozen=True)
class Mine(autotune.Target):
    problem: Accumulate

    def inputs(self, case, site):
        return site.randn(case.size, 8, label=case), site.randn(case.size, 8, label=("state", case))

    def updated(self, inputs):
        return [inputs[1][:]]

    def launch(self, inputs, config, device):
        x, state = inputs
        accumulate[(len(x),)](x, state, sums := torch.empty_like(x), len(x), config.way)
        return state, sums

    def reference(self, inputs, config):
        x, state = inputs
        return autotune.Expected(state.add_(2 * x), 1e-5), autotune.Expected(2 * x, 1e-5)
""",
    """
import json
result = autotune.tune(Mine(Accumulate()), trials=3, jobs=1)
trials = autotune.load_trials(result.table)
served = autotune.lookup(Accumulate(), 4, result.plan.device.torch_name)
print(json.dumps([dict(zip(trials["config_way"], trials["status"])), served == result.winners[0].config]))
""",
]


def in_a_notebook(cells):
    pytest.importorskip("IPython")
    program = (
        "import sys; from IPython import InteractiveShell; shell = InteractiveShell.instance(colors='nocolor')\n"
        "for cell in sys.argv[1:]: shell.run_cell(cell)"
    )
    return python("-c", program, *cells, TRITON_INTERPRET=str(int(DEVICE.is_interpreter))).stdout


@pytest.mark.slow
def test_each_result_is_checked_from_the_same_state():
    printed = in_a_notebook(CELLS)
    assert printed.startswith("["), printed
    statuses, is_served = json.loads(printed)
    assert statuses == {"right": "ok", "also right": "ok", "overwrites": "wrong_result", "wrong sums": "wrong_result"}
    assert is_served


def test_a_config_that_was_defined_again_after_its_problem_is_named():
    printed = in_a_notebook([*CELLS[:2], CELLS[1].partition("\n\n")[0], CELLS[2]])
    assert "InputError: The target cannot be sent" in printed and "Way is local, or was defined again" in printed


def test_views_of_one_tensor_are_each_set_back_and_the_rest_is_left():
    cache, originals = torch.arange(6.0).view(2, 3), Originals()
    originals.restore([cache[0]])
    cache.fill_(-1)
    originals.restore([cache[:, 1]])
    assert cache.tolist() == [[-1, 1, -1], [-1, 4, -1]]
