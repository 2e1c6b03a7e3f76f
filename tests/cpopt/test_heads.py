from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.model_selection import cross_val_score

from cpopt import CPOpt, Features, Objective, SplitCalibrator
from cpopt.heads import fit_head, head_arrays, restore_head
from cpopt.heads.selection import choose_head, make_task
from cpopt.metrics import coverage, coverage_floor
from cpopt.surrogates import smooth_coverage, smooth_size

OPTIONS = 6


def world(n, seed=0, signal=1.0):
    """Logits that like the first letters, and states that know more than they do."""
    rng = np.random.default_rng(seed)
    y = rng.integers(OPTIONS, size=n)
    right = np.eye(OPTIONS)[y] * signal
    states = rng.normal(size=(n, OPTIONS, 3, 16))
    states[:, :, 1, 0] += 3 * right
    features = Features(
        logits=1.5 * right + rng.normal(size=right.shape) - 0.8 * np.arange(OPTIONS),
        option_states=states,
        question_states=rng.normal(size=(n, 3, 16)),
        context=np.hstack([2 * right, np.zeros((n, 10))]) + rng.normal(size=(n, OPTIONS + 10)),
    )
    return features, y


@pytest.mark.parametrize(
    ("head", "objective", "ratio"),
    [
        ("none", None, 1.0),
        ("prior", None, 0.8),
        ("mlp", None, 0.6),
        ("mlp", Objective(cross_entropy=0), 0.7),
        ("option", None, 0.35),
        ("option", Objective(cross_entropy=0), 0.35),
        ("auto", None, 0.35),
    ],
)
def test_every_head_covers_and_shrinks_the_sets(head, objective, ratio):
    (features, y), (new, new_y) = world(1000), world(2000, seed=1)
    fitted = CPOpt(0.05, head=head, objective=objective).fit(features, y)
    sets = fitted.predict_set(new)
    assert coverage(sets, new_y).value >= coverage_floor(len(fitted.calibration_rows_), 2000, 0.05)
    assert sets.sum() <= ratio * CPOpt(0.05, head="none").fit(features, y).predict_set(new).sum()

    restored = restore_head(fitted.head_.name, head_arrays(fitted.head_))
    assert np.array_equal(restored.scores(new), fitted.predict_log_proba(new))


def test_a_head_that_memorises_random_labels_still_covers(monkeypatch):
    from cpopt.heads import Head

    class Memoriser(Head):
        name = "memoriser"

        def _outputs(self, features):
            context = features.get_exact_values("context")
            nearest = torch.cdist(context, self.weights["context"]).argmin(1)
            return 9 * self.weights["right"][nearest] + context[:, :OPTIONS]

    def memorise(_name, features, right, **_):
        weights = {"context": features["context"], "right": right}
        return Memoriser({name: torch.from_numpy(own) for name, own in weights.items()}), []

    monkeypatch.setattr("cpopt.estimator.fit_head", memorise)
    (features, y), (new, new_y) = world(1000, signal=0), world(2000, seed=1, signal=0)
    fitted = CPOpt(0.05).fit(features, y)
    seen, floor = fitted.training_rows_, coverage_floor(500, 2000, 0.05)
    assert fitted.score(features.take(seen), y[seen]) == 1
    assert coverage(fitted.predict_set(new), new_y).value >= floor
    leaky = SplitCalibrator(0.05).fit(fitted.predict_log_proba(features.take(seen)), y[seen])
    assert coverage(leaky.predict_set(fitted.predict_log_proba(new)), new_y).value < 0.5


def test_auto_keeps_the_raw_scores_when_nothing_helps():
    chosen = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        truth = rng.dirichlet(np.ones(4) / 2, size=300)
        features = Features(logits=np.log(truth), option_states=rng.normal(size=(300, 4, 2, 8)))
        y = rng.multinomial(1, truth).argmax(1)
        chosen.append(fit_head("auto", features, y, alpha=0.1)[0].name)
    assert chosen.count("none") >= 3


def test_auto_stops_at_the_depth_that_holds_the_signal():
    features, y = world(600)
    states = features["option_states"].reshape(600, OPTIONS, 3, 16)
    head, trials = fit_head("auto", Features(option_states=states), y, alpha=0.05)
    assert (head.depths, head.reads_logits) == (2, False)
    assert [trial.chosen for trial in trials] == [False, True, False]
    shallow = head.scores(Features(option_states=states[:, :, :2]))
    assert np.allclose(shallow, head.scores(Features(option_states=states)))


def test_the_option_head_remembers_which_option_suits_which_question():
    # Each topic has its own tool, and their states have nothing in common.
    rng = np.random.default_rng(0)
    topics, tools = rng.normal(size=(2, 20, 1, 24))
    offered = np.array([rng.permutation(20)[:5] for _ in range(900)])
    y = rng.integers(5, size=900)
    asked = topics[offered[np.arange(900), y]] + 0.5 * rng.normal(size=(900, 1, 24))
    features = Features(option_states=tools[offered], question_states=asked)
    fitted = CPOpt().fit(features.take(np.arange(600)), y[:600])
    assert fitted.score(features.take(np.arange(600, 900)), y[600:]) > 0.95


def test_ragged_rows_with_several_answers_and_a_curved_signal():
    rng = np.random.default_rng(0)
    rows = [rng.normal(size=(rng.integers(3, 12), 2)) for _ in range(1500)]
    y = [np.argsort(np.abs(row[:, 0]))[:2].tolist() for row in rows]
    fitted = CPOpt(0.1, need="all").fit(rows[:800], y[:800])
    sets = fitted.predict_set(rows[800:])
    assert coverage(sets, y[800:], need="all").value >= coverage_floor(400, 700, 0.1)
    assert sets.sum(1).mean() < 3.5
    assert fitted.predict_set([rng.normal(size=(500, 2))]).shape == (1, 500)


@pytest.mark.parametrize("head", ["none", "prior", "mlp", "option"])
def test_minus_infinity_and_unseen_letters_are_scored(head):
    features, y = world(200)
    features["logits"][::7] = -np.inf
    fitted = CPOpt(0.1, head=head).fit(features, y)
    wider = Features(
        logits=[[0.0] * 8 + [-np.inf]],
        option_states=np.ones((1, 9, 3, 16)),
        question_states=np.ones((1, 3, 16)),
        context=np.ones((1, 16)),
    )
    assert fitted.predict_proba(wider).sum() == pytest.approx(1)


def test_fits_repeat_split_by_group_and_leave_global_seeds_alone():
    features, y = world(300)
    groups, before = np.arange(300) // 3, torch.get_rng_state()
    first, second = (CPOpt().fit(features, y, groups=groups) for _ in range(2))
    assert np.array_equal(first.predict_log_proba(features), second.predict_log_proba(features))
    assert torch.equal(before, torch.get_rng_state())
    assert len(first.calibration_rows_) == len(set(groups[first.calibration_rows_])) == 50
    assert not set(groups[first.calibration_rows_]) & set(groups[first.training_rows_])


def test_plain_classification_works_with_scikit_learn():
    rng = np.random.default_rng(0)
    y = np.sort(rng.integers(3, size=400))
    assert (
        cross_val_score(
            CPOpt(),
            4 * np.eye(3)[y] + rng.normal(size=(400, 3)),
            y,
            cv=[(np.arange(0, 400, 2), np.arange(1, 400, 2))],
        ).min()
        > 0.9
    )


def test_classes_may_have_names():
    y = np.array(["dog", "cat"] * 100)
    features = (y == "dog")[:, None] + np.random.default_rng(0).normal(size=(200, 2)) / 9
    fitted = CPOpt().fit(features, y)
    assert fitted.classes_.tolist() == ["cat", "dog"]
    assert (fitted.predict(features) == y).mean() == fitted.score(features, y) == 1


def test_sharp_surrogates_are_the_true_size_and_coverage():
    scores, threshold = torch.tensor([[0.0, -1, -torch.inf], [-3, -1, -1]]), torch.tensor(-2.0)
    assert smooth_size(scores, threshold, 100).tolist() == pytest.approx([2, 2])
    assert smooth_coverage(scores[:, 0], threshold, 100).tolist() == pytest.approx([1, 0])


def test_bad_features_are_named():
    values, y = np.ones((60, 3, 2)), np.arange(60) % 3
    with pytest.raises(ValueError, match=r"needs at least 29 independent rows"):
        CPOpt(head="option").fit(values[:25], y[:25])
    with pytest.raises(ValueError, match="reads context"):
        CPOpt(head="mlp").fit(values, y)
    with pytest.raises(ValueError, match="width 5, but the head was fitted on 2"):
        CPOpt().fit(values, y).predict_set(np.ones((1, 3, 5)))
    with pytest.raises(ValueError, match="Pass strata="):
        CPOpt().fit(values, y, strata=["a"] * 60).predict_set(values)
    values[41, 2, 1] = np.nan
    with pytest.raises(ValueError, match="row 41"):
        CPOpt().fit(values, y)


def test_logits_that_would_saturate_a_softmax_stay_apart():
    features = Features(logits=np.tile([900.0, 100.0, 0.0], (40, 1)))
    fitted = CPOpt(head="none").fit(features, np.ones(40, int))
    assert fitted.predict_set(features).tolist() == [[True, True, False]] * 40


@pytest.mark.parametrize("bias", [[0] * 5 + [-15] * 5, [0] * 9 + [15]], ids=["past E", "last"])
def test_the_default_head_does_not_inherit_a_bias_among_letters(bias):
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=4000)
    logits = 3 * np.eye(10)[y] + rng.normal(size=(4000, 10)) + bias
    fitted, new = (
        CPOpt().fit(Features(logits=logits[:1000]), y[:1000]),
        Features(logits=logits[1000:]),
    )
    sets, best = fitted.predict_set(new), fitted.predict(new)
    for letter in range(10):
        rows = y[1000:] == letter
        assert sets[rows, letter].mean() > 0.85 and (best[rows] == letter).mean() > 0.8
    assert sets.sum(1).mean() < 2


def deepening(n, seed, easy):
    """The first depth shows the answer to the easy questions, and the last to nearly all."""
    rng = np.random.default_rng(seed)
    y = rng.integers(OPTIONS, size=n)
    states = rng.normal(size=(n, OPTIONS, 4, 8))
    states[np.arange(n), y, 0, 0] += 9 * (rng.random(n) < easy)
    states[np.arange(n), y, 3, 0] += 2
    return Features(option_states=states), y


@pytest.mark.parametrize(
    ("rows", "easy", "ends_early"), [(1000, 0.6, True), (1000, 0, False), (200, 0.6, False)]
)
def test_early_exits_are_taken_where_they_keep_coverage_and_size(rows, easy, ends_early):
    task = make_task(*deepening(rows, 0, easy), 0.05, "any", None, None, 0)
    (own, own_y), (new, new_y) = deepening(3000, 1, easy), deepening(3000, 2, easy)
    sizes = []
    for staged in (False, True):
        head = choose_head("auto", replace(task, staged=staged))[0].head
        assert (head.name == "staged") == (staged and ends_early)
        head = restore_head(head.name, head_arrays(head))
        calibrator = SplitCalibrator(0.05).fit(np.exp(head.scores(own)), own_y)
        sets = calibrator.predict_set(np.exp(head.scores(new)))
        assert coverage(sets, new_y).value >= coverage_floor(3000, 3000, 0.05)
        sizes.append(sets.sum())
    assert sizes[1] <= 1.03 * sizes[0]
