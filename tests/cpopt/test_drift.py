import numpy as np
import pytest

from cpopt import DriftTest
from cpopt.metrics import coverage_range


def raises_alarm(hits, floor, **settings):
    test = DriftTest(**settings)
    for hit in hits.tolist():
        test = test.after(hit, floor)
    return test.alarm


def test_false_alarms_keep_their_bound_at_the_floor_itself():
    rng = np.random.default_rng(0)
    alarms = [raises_alarm(rng.random(100) < 0.9, 0.9, patience=500) for _ in range(500)]
    assert 0 < np.mean(alarms) <= 100 / 500


@pytest.mark.parametrize(("rows", "rank"), [(59, 3), (299, 15)])
def test_the_spread_of_fits_raises_few_alarms(rows, rank):
    rng, (floor, _) = np.random.default_rng(1), coverage_range(rows, 0.05)
    coverages = rng.beta(rows + 1 - rank, rank, size=200)
    assert sum(raises_alarm(rng.random(500) < own, floor) for own in coverages) <= 10


def test_a_fall_is_caught_soon_after_a_long_quiet_past():
    rng, (floor, _) = np.random.default_rng(2), coverage_range(150, 0.05)
    runs = [np.append(np.ones(500, bool), rng.random(100) < 0.7) for _ in range(100)]
    assert sum(raises_alarm(hits, floor) for hits in runs) >= 95


def test_suspicion_comes_first_and_an_alarm_stays():
    test = DriftTest()
    while not test.is_suspicious:
        test = test.after(False, 0.9)
    assert not (test.alarm or test.is_calm)
    for _ in range(50):
        test = test.after(True, 0.9)
    assert test.is_calm and not test.is_suspicious
    assert raises_alarm(np.array([False] * 10 + [True] * 1000), 0.9)


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="floor=1"):
        DriftTest().after(True, 1)
    with pytest.raises(ValueError, match="patience=0"):
        DriftTest(patience=0)
