"""The methods' sets, against the equations and against their aims."""

import numpy as np
import pytest
import torch
from scipy import stats
from token_models import lines

from ncp_tokens import ConformalSampler, compare, knn
from ncp_tokens.distributions import Cut, Distributions
from ncp_tokens.evaluation import size_stratified
from ncp_tokens.settings import METHODS


def plain_pass(sampler, ids):
    """Return each position's last state and probabilities, by transformers alone."""
    output = sampler.network(torch.tensor([ids]), output_hidden_states=True)
    states, logits = output.hidden_states[-1][0].double(), output.logits[0].double()
    return states.numpy(), logits.softmax(-1).numpy()


def papers_set(state, probabilities, keys, scores, distance, temperature, alpha, count):
    similarity = {
        "l2": -((keys - state) ** 2).sum(1),
        "inner-product": keys @ state / np.sqrt(len(state)),
        "cosine": keys @ state / np.linalg.norm(keys, axis=1) / np.linalg.norm(state),
    }[distance]
    nearest = np.argsort(-similarity)[:count]
    weights = np.exp(similarity[nearest] / temperature)
    weights /= 1 + weights.sum()
    enough = [q for q in scores[nearest] if weights[scores[nearest] <= q].sum() >= 1 - alpha]
    order = np.argsort(-probabilities)
    under = (probabilities[order].cumsum() < min(enough, default=np.inf)).sum()
    return set(order[: under + 1].tolist())


@pytest.mark.parametrize(
    ("distance", "temperature"),
    [("l2", 30), ("l2", 1), ("l2", np.inf), ("inner-product", 2), ("cosine", 0.2)],
)
def test_knn_gives_the_sets_of_the_papers_equations(writers, distance, temperature):
    # Each text follows a source of its own, since equal beginnings would tie as neighbours.
    texts, sources = lines(90), [f"{own} {number}" for number, own in enumerate(lines(90, 1))]
    settings = {"distance": distance, "dimensions": 0, "index": "exact", "dtype": "float32"}
    method = "knn" if temperature < np.inf else "knn-constant"
    sampler = ConformalSampler(writers["gpt2"], 0.4, method=method, neighbours=30, **settings)
    sampler = sampler.using(knn_temperature=min(temperature, 99)).fit(texts, sources)
    keys, scores, held_out = [], [], sampler.store_.calibration.keys
    for text, source in zip(texts, sources, strict=True):
        ids = [*sampler.tokenizer(f"{source} {text}").input_ids, sampler.tokenizer.eos_token_id]
        first = len(sampler.tokenizer(source).input_ids)
        states, probabilities = (own[first - 1 : -1] for own in plain_pass(sampler, ids))
        if np.abs(held_out - states[0]).max(1).min() > 1e-4:
            own = probabilities[np.arange(len(states)), ids[first:], None]
            keys.append(states)
            scores.append((probabilities * (probabilities >= own)).sum(1))
    keys, scores, sizes = np.concatenate(keys), np.concatenate(scores), set()
    assert len(keys) == len(sampler.store_.aps)
    for prefix in lines(40, 5):
        states, probabilities = plain_pass(sampler, sampler.tokenizer(prefix).input_ids)
        expected = papers_set(
            states[-1], probabilities[-1], keys, scores, distance, temperature, 0.4, 30
        )
        assert set(sampler.next_tokens(prefix).ids) == expected
        sizes.add(len(expected))
    # Weights that are too light keep the whole vocabulary.
    assert len(sizes) > 10 if temperature != 1 else probabilities.shape[1] in sizes


@pytest.mark.parametrize("alpha", [0.1, 0.4])
def test_calibrated_methods_cover_as_asked_over_many_fits(writers, alpha):
    found = {method: [] for method in ("local", "fixed", "entropy")}
    sampler = ConformalSampler(writers["opt"], alpha, dtype="float32")
    for seed in range(12):
        sampler.fit(lines(500, seed, (8, 12)))
        others = {method: sampler.using(method=method) for method in found}
        for method, result in compare(others, lines(150, 100 + seed, (8, 12))).items():
            found[method].append(result.coverage)
    for coverages in found.values():
        assert abs(np.mean(coverages) - (1 - alpha)) < 3.5 * stats.sem(coverages) + 0.003 < 0.04


def test_the_sets_that_are_measured_are_the_sets_that_are_sampled(sampler):
    text = "river stone cloud amber north piano lemon salt wool tiger river salt"
    ids = sampler.tokenizer(text).input_ids
    for method in METHODS:
        own = sampler.using(method=method, alpha=0.5)
        sets = [own.next_tokens(sampler.tokenizer.decode(ids[1:n])) for n in range(1, len(ids))]
        result = own.evaluate([text])
        assert result.mean_size == pytest.approx(np.mean(list(map(len, sets))), abs=0.5)
        hits = [token in kept.ids for token, kept in zip(ids[1:], sets, strict=True)]
        assert result.coverage == pytest.approx(np.mean(hits))


def test_nucleus_is_transformers_top_p():
    from transformers import TopPLogitsWarper

    logits = 3 * torch.randn(50, 400, generator=torch.Generator().manual_seed(0))
    expected = TopPLogitsWarper(0.9)(None, logits).isfinite()
    assert torch.equal(Distributions(logits).sets(Cut("rest", 0.1)), expected)
    # Rounding ties many logits, which must not enter together.
    rounded = (logits - 100).bfloat16()
    sizes = TopPLogitsWarper(0.9)(None, rounded.float()).isfinite().sum(1)
    assert (Distributions(rounded).sets(Cut("rest", 0.1)).sum(1) - sizes).abs().max() <= 1


def test_no_set_is_empty_and_sets_of_one_count(sampler):
    shown = Distributions(torch.tensor([[0.0, 5.0, 1.0]]))
    for cut in (Cut("log_p", np.inf), Cut("rest", 1.5)):
        assert shown.sets(cut).tolist() == [[False, True, False]]
        assert shown.measure(cut, torch.tensor([1]))["size"].tolist() == [1]
    sizes, hits = np.array([1] * 8 + [500, 500]), np.array([True] * 4 + [False] * 4 + [True] * 2)
    assert size_stratified(sizes, hits, 0.1) == pytest.approx((0.5, 0.8 * 0.4))


@pytest.mark.parametrize("distance", ["l2", "cosine", "inner-product"])
@pytest.mark.parametrize("index", ["exact", "clustered", "compressed"])
def test_each_index_uses_its_metric_and_gives_no_weight_to_what_it_lacks(
    sampler_of, distance, index
):
    sampler = sampler_of("opt", distance=distance, index=index)
    store, count = sampler.store_, 2048
    keys, queries = store.index.faiss.reconstruct_n(), store.calibration.keys[:20]
    distances, rows = store.index.search(queries, count)
    if distance == "cosine":
        queries = queries / np.linalg.norm(queries, axis=1, keepdims=True)
    expected = {
        "l2": ((keys[rows[:, :9]] - queries[:, None]) ** 2).sum(2),
        "cosine": -(keys[rows[:, :9]] * queries[:, None]).sum(2),
        "inner-product": -(keys[rows[:, :9]] * queries[:, None]).sum(2) / keys.shape[1] ** 0.5,
    }[distance]
    assert np.allclose(distances[:, :9], expected, atol=0.02)
    assert (rows < 0).any() and np.isposinf(distances[rows < 0]).all()
    assert (np.diff(np.nan_to_num(distances)) >= 0).all()


def test_neighbours_that_are_missing_change_nothing(sampler_of):
    sampler = sampler_of("opt", distance="l2", index="exact")
    count = len(sampler.store_.aps)
    assert count < 2048
    for method in ("local", "knn-constant"):
        sizes = [
            sampler.using(method=method, neighbours=k).evaluate(lines(9, 7)).mean_size
            for k in (count, 2048)
        ]
        assert sizes[0] == pytest.approx(sizes[1], rel=0.002)


def test_a_cold_inner_product_does_not_overflow(sampler_of):
    sampler = sampler_of("opt", distance="inner-product", index="exact")
    assert np.isfinite(knn.thresholds(sampler.store_.calibration, sampler.rule, 1e-4)).all()


def test_hill_climbing_ends_nearer_the_aim_than_it_starts(sampler):
    climbed = sampler.using(method="knn", neighbours=12, alpha=0.3)
    middle = knn.mean_distance(sampler.store_, 12) * (knn.COLDEST + knn.HOTTEST) / 2
    positions, rest = sampler.store_.calibration, sampler.store_.held_out["rest"]
    gaps = [
        abs((rest > knn.thresholds(positions, climbed.rule, temperature)).mean() - 0.7)
        for temperature in (climbed.predictor_.found[0], middle, middle / 1000)
    ]
    assert gaps[0] <= gaps[1] and gaps[0] < gaps[2]


def test_local_without_locality_has_one_threshold_and_widens_on_strange_input(sampler):
    store = sampler.store_
    assert np.ptp(sampler.using(locality=0).predictor_.cut(store.calibration).thresholds) == 0
    near = store.calibration
    far = type(near)(store, near.keys * 5, near.entropy, near.deviation, near.recent)
    lost = type(near)(store, near.keys, near.entropy, near.deviation, near.recent + 10)
    cut = sampler.predictor_.cut
    assert np.median(cut(far).thresholds) < np.median(cut(near).thresholds) - 3
    assert np.median(cut(lost).thresholds) < np.median(cut(near).thresholds) - 3


def test_sets_of_one_token_count_in_every_metric(sampler):
    result = sampler.using(method="nucleus", alpha=0.999).evaluate(lines(40, 7))
    assert result.mean_size == result.median_size == 1 and result.spearman is None
    assert result.width == pytest.approx(1 / sampler.network.config.vocab_size)
    assert sum(own.tokens for own in result.by_size) == result.tokens
    assert result.ssc == pytest.approx(result.coverage)
