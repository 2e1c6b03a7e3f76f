"""Seeded simulations. Every trial refits, and the mean over trials has a plain standard error."""

import re

import numpy as np
import pytest
from simulated import TOOLS, scorer, traffic

from croq import Croq, CroqError, Request, thresholds
from croq.thresholds import Rules

ALPHA = 0.2


def covers(rates, *, tightly=True):
    error = 4 * np.std(rates) / len(rates) ** 0.5
    # With about 100 rows, rounding the rank and keeping the best option add a few points.
    return 1 - ALPHA - error <= np.mean(rates) <= (1 - ALPHA + 0.05 + error if tightly else 1)


def fit(scorers, seed, rows=100, mix=None, **settings):
    model = Croq(scorers, tools=TOOLS, **{"alpha": ALPHA, "head": "none"} | settings)
    train, calibrate, test = (traffic(rows, 3 * seed + n, **mix or {}) for n in range(3))
    model.fit(train, calibrate=calibrate)
    return model, list(zip(test, model.prune(test), strict=True))


def coverage(pairs, holds=all):
    return np.mean(
        [holds(t in kept.options for t in own.tools) for own, kept in pairs if own.tools]
    )


@pytest.mark.parametrize(("need", "holds"), [("all", all), ("any", any)])
def test_requests_for_several_tools(need, holds):
    fits = [fit(scorer(1), seed, mix={"pairs": 0.7}, need=need) for seed in range(40)]
    assert covers([coverage(pairs, holds) for _, pairs in fits])


def test_none_and_the_tools_are_covered_separately():
    """A pooled threshold would spend its misses on the tools, since "none" is so easy here."""
    base = scorer(1)

    def score(text, options):
        return base(text, options) + [
            5 * ("(no" in own) - 9 * ("(no" in own and "(no" not in text) for own in options
        ]

    fits = [fit(score, seed, 200, {"none": 0.5})[1] for seed in range(30)]
    assert covers([coverage(pairs) for pairs in fits])
    assert covers(
        [np.mean([k.none for own, k in pairs if not own.tools]) for pairs in fits], tightly=False
    )
    assert np.mean([kept.none for pairs in fits for own, kept in pairs if own.tools]) < 0.05


def test_a_weak_none_has_its_own_threshold():
    base = scorer(3)

    def score(text, options):
        return base(text, options) - [6 * ("(no" in own) for own in options]

    fits = [fit(score, seed, 200, {"none": 0.4})[1] for seed in range(30)]
    assert covers([np.mean([kept.none for own, kept in pairs if not own.tools]) for pairs in fits])


def test_a_protected_tool_is_covered_where_the_average_fails_it():
    def rare_coverage(**settings):
        fits = [fit(scorer(3), seed, 600, **settings)[1] for seed in range(15)]
        return [
            np.mean([TOOLS[-1] in k.options for r, k in p if TOOLS[-1] in r.tools]) for p in fits
        ]

    assert np.mean(rare_coverage()) < 0.2
    assert covers(rare_coverage(protect=TOOLS[-1]), tightly=False)


def test_a_protected_tool_with_too_few_requests_is_always_kept():
    model, pairs = fit([scorer(3), scorer(3, "b")], 0, alpha=0.05, protect=[TOOLS[-1]])
    assert all(TOOLS[-1] in kept.options for _, kept in pairs)
    assert "'t11' is always kept" in " ".join(model.summary_.notes)


def three_rounds(seed, known):
    """The first round has memorised a share of the training requests."""
    first = scorer(
        1.5,
        knows=lambda text: (
            text.startswith(f"{3 * seed}-") and int(re.split("[- ]", text)[1]) < 100 * known
        ),
    )
    return fit([first, scorer(2, "b"), scorer(2, "c")], seed)


@pytest.mark.parametrize("known", [0, 0.7, 1])
def test_a_chain_covers_however_its_first_round_overfits(known):
    rates = [coverage(three_rounds(seed, known)[1]) for seed in range(30)]
    assert covers(rates, tightly=known == 0)


def test_a_chain_that_forgets_lost_answers_fails_that_simulation(monkeypatch):
    pools = Rules.pools

    def survivors(self, rows):
        return {key: own[own > -np.inf] for key, own in pools(self, rows).items()}

    monkeypatch.setattr(Rules, "pools", survivors)
    assert not covers([coverage(three_rounds(seed, 1)[1]) for seed in range(30)], tightly=False)


def test_a_chain_that_lost_too_much_keeps_everything_and_says_so():
    model, pairs = three_rounds(0, 1)
    assert {(len(kept), kept.reason) for _, kept in pairs} == {(12, thresholds.TOO_MANY_LOST)}
    assert "NOTHING IS PRUNED" in model.summary_.notes[-1]


def test_learned_heads_combine_the_rounds():
    scorers = [scorer(2), scorer(2, "b")]
    fits = [fit(scorers, seed, 200, head="auto") for seed in range(8)]
    alone = [fit(scorers[0], seed, 200, head="auto") for seed in range(8)]
    assert covers([coverage(pairs) for _, pairs in fits], tightly=False)
    sizes = [np.mean([len(k) for _, pairs in own for _, k in pairs]) for own in (fits, alone)]
    assert sizes[0] < 0.8 * sizes[1]


def test_later_rounds_see_only_what_is_left_and_eval_reports_it():
    offered, second = [], scorer(2, "b")
    model, _ = fit([scorer(2), lambda *call: offered.append(call[1]) or second(*call)], 0, 300)
    offered.clear()
    result = model.evaluate(traffic(200, 9))
    first, last = result.rounds
    assert min(map(len, offered)) > 1
    assert first.options_left == (sum(map(len, offered)) + 200 - len(offered)) / 200 < 6
    assert last.options_left == result.mean_size < first.options_left
    assert result.mean_options == 12 and first.seconds > 0


def test_a_cap_holds_or_is_refused():
    rates, refused = [], 0
    for seed in range(60):
        try:
            _, pairs = fit(scorer(2), seed, 150, {"none": 0.1}, max_size=4)
        except CroqError:
            refused += 1
        else:
            rates.append(coverage(pairs))
            assert max(len(kept) for _, kept in pairs) <= 4 or min(len(k) for _, k in pairs) == 12
    assert 5 < refused < 55 and covers(rates, tightly=False)


def test_a_refused_cap_names_settings_that_work():
    with pytest.raises(CroqError, match="max_size=2 cannot be promised") as caught:
        fit(scorer(1.5), 0, 400, max_size=2)
    alpha, cap = re.search(
        r"use alpha=([\d.]+), or raise the cap to (\d+)", str(caught.value)
    ).groups()
    for settings in ({"alpha": float(alpha), "max_size": 2}, {"max_size": int(cap)}):
        _, pairs = fit(scorer(1.5), 0, 400, **settings)
        assert max(len(kept) for _, kept in pairs) == settings["max_size"]
    with pytest.raises(CroqError, match="cannot be promised"):
        fit(scorer(1.5), 0, 400, max_size=int(cap) - 1)


def test_a_cap_holds_through_ties_and_counts_protected_tools():
    def tied(text, options):
        return [float(own in text.split()) for own in options]

    def level(text, options):
        return np.zeros(len(options)) if text == "new" else tied(text, options)

    model, _ = fit(level, 0, 100, max_size=3, protect="t11")
    assert len(model.prune("new")) == 3 and "t11" in model.prune("new").options


def test_requests_for_no_tool_do_not_count_toward_the_rows_needed():
    rows = traffic(10, 0) + [Request(f"hello {n}", []) for n in range(100)]
    with pytest.raises(CroqError, match=r"need no tool do not count.*there are 10"):
        Croq(scorer(2), tools=TOOLS).fit(rows)
    model = Croq(scorer(9), tools=TOOLS).fit(rows + traffic(12, 1))
    assert np.mean([len(kept) for kept in model.prune(traffic(50, 2))]) < 12


def test_the_evaluation_describes_the_sets_returned():
    settings = {"protect": "t11", "max_size": 8, "alpha": 0.15}
    model, pairs = fit([scorer(3), scorer(2, "b")], 0, 400, {"none": 0.2, "pairs": 0.2}, **settings)
    test = [request for request, _ in pairs]
    result, decisions = model.evaluate(test), model.answer(test)
    (point,) = (own for own in result.sweep if own.alpha == 0.15)
    assert result.coverage == coverage(pairs) == pytest.approx(point.coverage)
    assert result.mean_size == np.mean([len(k) for _, k in pairs]) == pytest.approx(point.mean_size)
    assert result.none.coverage == np.mean([kept.none for own, kept in pairs if not own.tools])
    assert result.none.false_alarms == np.mean([kept.none for own, kept in pairs if own.tools])
    right = [d.option in (r.tools or [None]) for r, d in zip(test, decisions, strict=True)]
    assert (result.accuracy, result.accuracy_once) == (np.mean(right), None)
    assert sum(own.needed for own in result.by_rarity) == sum(len(own.tools) for own in test)
    t0 = next(own for own in result.by_tool if own.name == "t0")
    assert t0.coverage == np.mean(
        ["t0" in kept.options for own, kept in pairs if "t0" in own.tools]
    )


def test_small_strata_are_named_where_they_matter():
    rows = [
        Request(own.question, own.tools, stratum=n % 4) for n, own in enumerate(traffic(800, 0))
    ]
    notes = Croq(scorer(5), tools=TOOLS, protect="t1").fit(rows).summary_.notes
    assert "'t1' is always kept in 4 of 4 strata" in notes[-1]
    rare = [Request(own.question, own.tools, stratum="rare") for own in traffic(6, 1)]
    with pytest.raises(CroqError, match="in the strata 'rare'"):
        Croq(scorer(5), tools=TOOLS, alpha=0.3, max_size=6).fit(rows + rare)
