import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

from cpopt import conformal_threshold, weighted_threshold
from cpopt.quantiles import thinned


@pytest.mark.parametrize(
    ("n", "alpha", "rank"),
    [(99, 0.45, 45), (99, 0.29, 29), (9, 0.1, 1), (19, 0.05, 1), (2, 1 / 3, 1), (99, 1 - 0.9, 10)],
)
def test_the_threshold_is_the_exact_order_statistic(n, alpha, rank):
    scores = np.random.default_rng(0).permutation(np.arange(1.0, n + 1))
    assert conformal_threshold(scores, alpha) == rank
    assert weighted_threshold(scores, np.ones(n), alpha) == rank


def test_too_few_rows_says_how_many_are_needed():
    with pytest.raises(ValueError, match=r"at least 9 calibration rows, but there are 8"):
        conformal_threshold(np.arange(8), 0.1)


@pytest.mark.parametrize("alpha", [0, 1, -0.1, 5, float("nan")])
def test_alpha_outside_the_unit_interval_is_refused(alpha):
    with pytest.raises(ValueError, match="outside"):
        conformal_threshold(np.arange(100), alpha)


def test_nan_is_refused_by_row_and_minus_infinity_is_a_score():
    with pytest.raises(ValueError, match="row 2"):
        conformal_threshold([1, 2, np.nan], 0.5)
    assert conformal_threshold([-np.inf, 1, 2], 0.25) == -np.inf


@given(
    st.lists(st.tuples(st.integers(-5, 5), st.integers(0, 4)), min_size=1, max_size=30),
    st.integers(1, 99),
)
def test_a_whole_weight_counts_as_that_many_rows(pairs, percent):
    scores, weights = np.array(pairs).T
    rows = np.sort(np.repeat(scores, weights))
    rank = (len(rows) + 1) * percent // 100
    assert weighted_threshold(scores, weights, percent / 100) == (
        rows[rank - 1] if rank else -np.inf
    )


def test_weighted_thresholds_are_batched():
    weights = [[3, 3, 3], [0.1, 0.1, 0.1], [0, 0, 9]]
    assert weighted_threshold([1, 2, 3], weights, 0.1).tolist() == [1, -np.inf, 3]
    assert weighted_threshold([1, 2, 3], weights, 0.1, test_weight=0).tolist() == [1, 1, 3]
    with pytest.raises(ValueError, match="negative"):
        weighted_threshold([1, 2], [1, -1], 0.1)


@pytest.mark.parametrize("likeness", [0, 0.5, 1])
@pytest.mark.parametrize("sizes", [[5] * 19, [1] * 60 + [10] * 6])
def test_thinned_scores_cover_grouped_rows(sizes, likeness):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    coverages = []
    for _ in range(2000):
        shared, own = rng.normal(size=len(sizes))[groups], rng.normal(size=len(groups))
        scores = likeness**0.5 * shared + (1 - likeness) ** 0.5 * own
        coverages.append(norm.sf(conformal_threshold(thinned(scores, groups.tolist()), 0.05)))
    assert 0.946 <= np.mean(coverages) <= 0.98


def test_thinning_leaves_independent_rows_as_they_are():
    assert thinned([3, 1, 2], "abc").tolist() == [1, 2, 3]
