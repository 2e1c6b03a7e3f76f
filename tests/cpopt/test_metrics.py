import numpy as np
import pytest
from scipy import stats

from cpopt import conformal_threshold, metrics
from cpopt.resampling import ScoredRows, pooled_draws, pooled_rates


def test_the_floor_is_the_beta_binomial_quantile():
    assert metrics.coverage_floor(300, 300, 0.05) == pytest.approx(0.883, abs=5e-4)
    assert metrics.coverage_floor(1000, 3000, 0.05) == pytest.approx(0.923, abs=5e-4)


def test_the_floor_of_strata_matches_a_simulation():
    rng = np.random.default_rng(0)
    hits = rng.binomial([150, 40], rng.beta([20, 95], [1, 5], size=(400_000, 2))).sum(1) + 10
    floor = metrics.coverage_floor([20, 99, 3], [150, 40, 10], 0.05)
    assert floor == pytest.approx(np.quantile(hits / 200, 0.001), abs=0.006)


def test_the_range_holds_the_true_coverage_of_most_fits():
    rng = np.random.default_rng(0)
    true = np.array([1 - conformal_threshold(rng.uniform(size=60), 0.1) for _ in range(3000)])
    low, high = metrics.coverage_range(60, 0.1)
    assert ((low <= true) & (true <= high)).mean() == pytest.approx(0.95, abs=0.015)


def test_coverage_and_size_of_known_sets():
    sets, y = [[True, True, False], [False, False, True]], [[0, 2], [2]]
    assert metrics.coverage(sets, y).value == 1
    assert metrics.coverage(sets, y, need="all").value == 0.5
    assert metrics.set_size(sets).value == 1.5


def test_a_proportion_has_the_exact_interval_and_repeats_do_not_narrow_it():
    hits, exact = np.arange(50) < 45, stats.binomtest(45, 50).proportion_ci()
    alone = metrics.proportion(hits)
    assert (alone.low, alone.high) == pytest.approx(tuple(exact))
    repeated = metrics.proportion(np.tile(hits, 20), groups=np.tile(np.arange(50), 20))
    assert repeated.low == pytest.approx(alone.low, abs=0.005)


def test_paired_test_and_holm():
    assert metrics.paired_test([1] * 8 + [0], [0] * 8 + [0]) == pytest.approx(2 / 2**8)
    assert metrics.paired_test([1] * 8, [0] * 8, groups=[0] * 4 + [1] * 4) == pytest.approx(0.5)
    assert metrics.paired_test([1, 0], [1, 0]) == 1
    assert metrics.holm([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])


def test_resampling_includes_the_luck_of_the_calibration_rows():
    rng = np.random.default_rng(0)
    test = rng.uniform(size=(5000, 1))
    rows = ScoredRows({0: rng.uniform(size=200)}, test, test > -1, test[:, 0], [0] * 5000)
    total, covered, _ = rows.resample(0.1, draws=400).T
    assert (covered / total).std() == pytest.approx(
        stats.betabinom.std(5000, 181, 20) / 5000, rel=0.5
    )


def test_folds_that_share_their_questions_are_resampled_together():
    rng = np.random.default_rng(0)

    def folds():
        scores = rng.normal(2 * np.eye(10)[0], size=(200, 10))
        for tested in np.arange(200).reshape(5, 40):
            pool = rng.permutation(np.setdiff1d(range(200), tested))[:80]
            own, ids = scores[tested], {"ids": tested, "calibration_ids": {0: pool}}
            yield ScoredRows({0: scores[pool, 0]}, own, own > -np.inf, own[:, 0], [0] * 40, **ids)

    true = np.std([pooled_rates([*folds()], 0.1)[1] for _ in range(400)])
    resampled = np.mean([pooled_draws([*folds()], 0.1, 100)[1].std() for _ in range(30)])
    assert 0.9 * true < resampled < 1.3 * true
