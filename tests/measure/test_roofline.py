import pytest

from autotune import MoEProblem, MoETarget
from autotune.measure.bench import Bench
from autotune.measure.roofline import PeakRates
from autotune.moe.config import TiledConfig
from tests.support import DEVICE


def test_a_head_to_head_reports_the_roofline_and_the_work_that_it_follows_from():
    bench = Bench(MoETarget(MoEProblem(4, 64, 32, 2)), DEVICE, 0, 1)
    bench._rates = PeakRates(bytes_per_us=100, half_operations_per_us=1e6, fp8_operations_per_us=1e6)
    limit = bench.head_to_head(1, [TiledConfig()]).roofline
    weights = 2 * 3 * 64 * 32  # of the token's two experts
    assert (limit.bytes, limit.operations) == (2 * weights + 2 * 2 * 64, 2 * weights)
    assert limit.limit_us == pytest.approx(limit.bytes / 100) and type(limit.limit_us) is float


def test_with_both_routings_the_roofline_is_the_mean_of_theirs():
    def limit_us(routing):
        bench = Bench(MoETarget(MoEProblem(64, 32, 32, 2), routing), DEVICE, 0, 16)
        bench._rates = PeakRates(bytes_per_us=100, half_operations_per_us=1e6, fp8_operations_per_us=1e6)
        return bench.head_to_head(16, [TiledConfig()]).roofline.limit_us

    uniform, skewed, both = map(limit_us, ("uniform", "skewed", "both"))
    assert skewed < both < uniform and both == pytest.approx((uniform * skewed) ** 0.5)
