from autotune.measure import correctness
from autotune.target import Case
from tests.support import DEVICE, site


def check(target, size, kind, config=None):
    """Checks one config on the target's own inputs, as a tuning run does."""
    inputs = target.inputs(Case(size, kind), site())
    config = config or target.problem.default_config(size, DEVICE)
    expected = target.reference(inputs, config)
    with correctness.Poison():
        results = target.launch(inputs, config, DEVICE)
    return correctness.check(results, expected)
