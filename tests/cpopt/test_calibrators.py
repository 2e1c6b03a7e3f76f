import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from cpopt import APS, LAC, RAPS, SAPS, SplitCalibrator, StratifiedCalibrator
from cpopt.metrics import coverage, coverage_floor


def draw(rng, n, options=4):
    scores = rng.dirichlet(np.ones(options), size=n)
    return scores, rng.multinomial(1, scores).argmax(1)


def hits_over_refits(calibrator, n, trials):
    scores, y = draw(np.random.default_rng(n), trials * (n + 1))
    return sum(
        calibrator.fit(s[:n], labels[:n]).predict_set(s[n:])[0, labels[n]]
        for s, labels in zip(scores.reshape(trials, n + 1, -1), y.reshape(trials, -1), strict=True)
    )


@pytest.mark.parametrize("n", [19, 30, 99])
def test_mean_coverage_matches_the_exact_law(n):
    trials, exact = 20_000, 1 - ((n + 1) * 5 // 100) / (n + 1)
    measured = hits_over_refits(SplitCalibrator(0.05), n, trials) / trials
    errors = (measured - exact) / (exact * (1 - exact) / trials) ** 0.5
    print(f"n={n}: {measured:.5f} against {exact:.5f}, {errors:+.2f} standard errors")
    assert abs(errors) < 4


@pytest.mark.parametrize("score", ["aps", "raps", "saps", APS(seed=1), RAPS(seed=1), SAPS(seed=1)])
def test_ranked_scores_neither_undershoot_nor_overshoot(score):
    low, high = stats.binom.interval(0.9999, 1500, 1 - 2 / 14)
    assert low <= hits_over_refits(SplitCalibrator(0.15, conformity_score=score), 13, 1500) <= high


def test_ranked_scores_follow_their_papers():
    p, valid = np.array([[0.2, 0.5, 0.3]]), np.ones((1, 3), bool)
    assert 1 - APS(share=1)(p, valid)[0] == pytest.approx([1.0, 0.5, 0.8])
    assert 1 - APS(share=0)(p, valid)[0] == pytest.approx([0.8, 0.0, 0.5])
    assert 1 - RAPS(share=1, penalty=0.1, free_ranks=2)(p, valid)[0] == pytest.approx(
        [1.1, 0.5, 0.8]
    )
    assert 1 - SAPS(share=1, weight=0.1)(p, valid)[0] == pytest.approx([0.7, 0.5, 0.6])


def test_the_default_share_avoids_the_overshoot_of_a_tied_last_rank():
    scores, y = draw(np.random.default_rng(0), 20_000)

    def measured(score):
        fitted = SplitCalibrator(0.05, conformity_score=score).fit(scores[:10_000], y[:10_000])
        return coverage(fitted.predict_set(scores[10_000:]), y[10_000:]).value

    assert measured(APS()) == pytest.approx(0.95, abs=0.01)
    assert measured(APS(share=1)) > 0.97


def test_randomised_sets_are_the_same_one_at_a_time():
    scores, y = draw(np.random.default_rng(0), 300)
    fitted = SplitCalibrator(0.2, conformity_score=APS(seed=3)).fit(scores, y)
    singly = np.concatenate([fitted.predict_set(row[None]) for row in scores])
    other = SplitCalibrator(0.2, conformity_score=APS(seed=4)).fit(scores, y)
    assert (singly == fitted.predict_set(scores)).all()
    assert (singly != other.predict_set(scores)).any()


@pytest.mark.parametrize("score", ["lac", "aps", "raps", "saps"])
def test_tied_options_are_kept_together_and_coverage_holds(score):
    rng = np.random.default_rng(0)
    exact, y = draw(rng, 3000)
    rounded = rng.multinomial(5, exact) / 5
    fitted = SplitCalibrator(0.1, conformity_score=score).fit(rounded[:1000], y[:1000])
    sets = fitted.predict_set(rounded[1000:])
    assert coverage(sets, y[1000:]).value >= coverage_floor(1000, 2000, 0.1)
    tied = rounded[1000:, 0] == rounded[1000:, 1]
    assert (sets[tied, 0] == sets[tied, 1]).all()


@given(st.integers(0, 999), st.sampled_from(["lac", "aps", "raps", "saps"]))
def test_sets_are_nested_in_alpha_and_ignore_order_and_padding(seed, score):
    rng = np.random.default_rng(seed)
    rows = [rng.dirichlet(np.ones(rng.integers(1, 7))) for _ in range(40)]
    y = [rng.integers(len(row)) for row in rows]
    wide, narrow = (SplitCalibrator(a, conformity_score=score).fit(rows, y) for a in (0.1, 0.4))
    sets = wide.predict_set(rows)
    assert (sets >= narrow.predict_set(rows)).all()
    for row, kept in zip(rows[:5], sets, strict=False):
        assert not kept[len(row) :].any()
        assert (wide.predict_set([row[::-1]])[0, ::-1] == kept[: len(row)]).all()


def test_padding_is_not_kept_even_at_a_threshold_of_minus_infinity():
    fitted = SplitCalibrator(0.1).fit(np.full((9, 2), -np.inf), [0] * 9)
    assert fitted.predict_set([[-np.inf], [1, 2]]).tolist() == [[True, False], [True, True]]
    assert fitted.predict_set([[1, np.nan]], mask=[[True, False]]).tolist() == [[True, False]]


def test_several_right_options_in_every_spelling():
    scores = np.tile([3.0, 2.0, 1.0], (9, 1))
    mask = np.tile([True, False, True], (9, 1))
    for y in ([[0, 2]] * 9, [{0, 2}] * 9, np.tile([0, 2], (9, 1)), mask, mask.astype(int)):
        assert SplitCalibrator(0.1, need="any").fit(scores, y).threshold_ == 3
        assert SplitCalibrator(0.1, need="all").fit(scores, y).threshold_ == 1


def test_keep_best_fills_an_empty_set():
    scores, new = np.tile([1.0, 0.0], (9, 1)), [[0.2, 0.4]]
    assert not SplitCalibrator(0.1).fit(scores, [0] * 9).predict_set(new).any()
    kept = SplitCalibrator(0.1, keep_best=True).fit(scores, [0] * 9).predict_set(new)
    assert kept.tolist() == [[False, True]]


def test_a_group_calibrates_with_one_row():
    # Half of the groups are easy and repeat 30 times, which would drag the threshold up.
    rng = np.random.default_rng(0)
    own = rng.uniform(size=400)
    repeats = np.where(own > 0.5, 30, 1)
    scores, groups = np.repeat(own, repeats)[:, None], np.repeat(np.arange(400), repeats)
    y = np.zeros(len(scores), int)
    assert SplitCalibrator(0.05).fit(scores, y).threshold_ > 0.4
    assert SplitCalibrator(0.05).fit(scores, y, groups=groups).threshold_ == np.sort(own)[19]


def test_each_stratum_is_covered_and_unknown_ones_keep_everything():
    rng = np.random.default_rng(0)
    strata = rng.choice(["easy", "hard"], 6000, p=[0.8, 0.2])
    scores = rng.normal(size=(6000, 5))
    scores[:, 0] += np.where(strata == "easy", 4, 1)
    y, hard = np.zeros(6000, int), strata[3000:] == "hard"
    strata[:3] = "rare"
    fitted = StratifiedCalibrator(0.1).fit(scores[:3000], y[:3000], strata[:3000])
    pooled = SplitCalibrator(0.1).fit(scores[:3000], y[:3000])
    floor = coverage_floor(len(fitted.scores_["hard"]), hard.sum(), 0.1)
    assert fitted.predict_set(scores[3000:], strata[3000:])[hard, 0].mean() >= floor
    assert pooled.predict_set(scores[3000:])[hard, 0].mean() < floor
    assert fitted.predict_set(scores[:2], ["rare", "new"]).all()


@pytest.mark.parametrize(
    ("scores", "y", "settings", "message"),
    [
        ([[1, 2], [np.nan, 1]], [0, 0], {}, "NaN in row 1"),
        ([[1, 2], [1]], [0, 1], {}, "y is 1 in row 1, which has 1 options"),
        ([[1, 2], [1, 2]], [0, -1], {}, "y is -1 in row 1"),
        ([[1, 2], [1, 2]], [0], {}, "y has 1 rows"),
        ([[1, 2], [1, 2]], [[0], []], {}, "no right option in row 1"),
        ([[1, 2], [1, 2]], ["a", "b"], {}, "option indices"),
        ([1, 2], [0, 0], {}, "2-D"),
        ([[0.5, 0.5], [2, -1]], [0, 0], {"conformity_score": "aps"}, "row 1"),
        ([[1, 2], [1, 2]], [0, 0], {"conformity_score": "top"}, "Choose from lac"),
        ([[1, 2], [1, 2]], [0, 0], {"need": "most"}, "Choose from any"),
    ],
)
def test_bad_input_is_named(scores, y, settings, message):
    with pytest.raises(ValueError, match=message):
        SplitCalibrator(0.5, **settings).fit(scores, y)


def test_scikit_learn_conventions():
    calibrator = clone(SplitCalibrator(0.2, conformity_score=RAPS(penalty=0.1)))
    assert calibrator.get_params()["conformity_score"] == RAPS(penalty=0.1)
    with pytest.raises(NotFittedError):
        calibrator.predict_set([[0.5, 0.5]])
    assert calibrator.fit(*draw(np.random.default_rng(0), 20)) is calibrator


@pytest.mark.parametrize("score", [LAC, APS, RAPS, SAPS])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_shortcuts_give_the_sets_of_the_scores_themselves(score, dtype):
    class Own(score):
        def __call__(self, scores, valid):
            calls.append(1)
            return super().__call__(scores, valid)

    rng, calls = np.random.default_rng(0), []
    mask = (rng.random((900, 50)) < 0.8) | (np.arange(50) == 0)
    counts = rng.integers(1, 9, mask.shape) * mask
    scores = np.where(mask, counts / counts.sum(1, keepdims=True), 0.3).astype(dtype)
    short, long = (
        SplitCalibrator(0.3, conformity_score=own())
        .fit(scores[:99], [0] * 99, mask=mask[:99])
        .predict_set(scores, mask=mask)
        for own in (score, Own)
    )
    assert calls and (short == long).all() and 0 < short.sum() < mask.sum()
