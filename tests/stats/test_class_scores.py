from dataclasses import replace

import numpy as np
import pytest
from scipy.special import gammaln, xlogy

from unbraid._stats import class_scores
from unbraid._stats.class_scores import CONFIG, TOP_K, ClassScore, TopClasses, compute_log_likelihoods, find_candidates
from unbraid._stats.counts import CountRows

BASE = np.array([0.5, 0.3, 0.15, 0.05])


def build_table(counts):
    rows, codes = np.nonzero(counts)
    return CountRows(np.searchsorted(rows, np.arange(len(counts) + 1)), codes.copy(), counts[rows, codes])


def generate_counts(seed, n=12):
    rng = np.random.default_rng(seed)
    return rng.poisson(rng.choice([0.5, 60, 5000], (n, 1)) * rng.dirichlet(np.ones(4), n)) + np.array([1, 0, 0, 0])


def compute_evidence(counts):
    return (gammaln(counts + 3 * BASE) - gammaln(3 * BASE)).sum(-1) + gammaln(3) - gammaln(counts.sum(-1) + 3)


def compute_bic(counts):
    return xlogy(counts, counts / counts.sum(-1, keepdims=True)).sum(-1) - 7


@pytest.mark.parametrize(
    ("score", "reference"),
    [(ClassScore.from_dirichlet(BASE, 3), compute_evidence), (ClassScore.from_likelihood(4, 7), compute_bic)],
)
def test_scores_and_gains_match_their_formulas(score, reference):
    for seed in range(10):
        counts = generate_counts(seed)
        table = build_table(counts)
        assert score.score_rows(table) == pytest.approx(reference(counts), abs=1e-6)
        expected = reference(counts + counts[3]) - reference(counts) - reference(counts[3])
        assert score.compute_merge_gains(table.sum_by_label(np.arange(12), 4, 12), 3, np.arange(12)) == pytest.approx(
            expected, abs=1e-6
        )


def test_each_row_is_assigned_where_it_gains_most():
    for seed in range(10):
        counts, classes = generate_counts(seed, 30), []
        for row, row_counts in enumerate(counts):
            pooled = [counts[members].sum(0) for members in classes]
            gains = [
                compute_evidence(s + row_counts) - compute_evidence(s) - compute_evidence(row_counts) + np.log(len(m))
                for s, m in zip(pooled, classes, strict=True)
            ]
            if max(gains, default=-np.inf) < -0.5:
                classes.append([row])
            else:
                classes[np.argmax(gains)].append(row)
        labels, pooled = np.full(30, -1), np.zeros((30, 5), np.int64)
        ClassScore.from_dirichlet(BASE, 3).assign_rows(build_table(counts), np.arange(30), labels, pooled, -0.5)
        assert [np.flatnonzero(labels == label).tolist() for label in range(labels.max() + 1)] == classes
        assert (pooled == build_table(counts).sum_by_label(labels, 4, 30)).all()


@pytest.mark.parametrize("is_ranked", [False, True])
def test_a_row_that_has_a_class_is_scored_without_its_own_counts(is_ranked, monkeypatch):
    monkeypatch.setattr(
        class_scores, "CONFIG", replace(class_scores.CONFIG, max_exhaustive_cost=0 if is_ranked else 1 << 30)
    )
    for seed in range(10):
        counts, score = generate_counts(seed, 30), ClassScore.from_dirichlet(BASE, 3)
        table, labels = build_table(counts), np.arange(30) % TOP_K
        pooled = table.sum_by_label(labels, 4, 9)
        others = [(labels == label) & (np.arange(30) != 7) for label in range(TOP_K)]
        class_counts = np.array([counts[members].sum(0) for members in others])
        gains = (
            compute_evidence(class_counts + counts[7])
            - compute_evidence(class_counts)
            - compute_evidence(counts[7])
            + np.log(np.sum(others, axis=1))
        )
        log_table = score.compute_log_table(pooled[:TOP_K], np.bincount(labels))
        ranking = TopClasses.create_empty(30).add_classes(table, np.arange(30), log_table) if is_ranked else None
        score.assign_rows(table, np.array([7]), labels, pooled, -0.5, ranking)
        assert labels[7] == np.append(gains, -0.5).argmax()
        assert (pooled == table.sum_by_label(labels, 4, 9)).all()


def test_a_row_stays_within_the_class_capacity():
    table = build_table(1000 * np.eye(4, dtype=int))
    labels, pooled = np.full(4, -1), np.zeros((2, 5), np.int64)
    ClassScore.from_dirichlet(BASE, 3).assign_rows(table, np.arange(4), labels, pooled, -0.5)
    assert set(labels) == {0, 1}
    assert (pooled == table.sum_by_label(labels, 4, 2)).all()


def test_top_k_assignment_equals_exhaustive_assignment(monkeypatch):
    rng = np.random.default_rng(0)
    truth = rng.integers(30, size=300)
    table = build_table(rng.multinomial(400, rng.dirichlet(np.ones(20), 30)[truth]))
    actual = []
    for max_cost in 0, 1 << 30:
        monkeypatch.setattr(class_scores, "CONFIG", replace(class_scores.CONFIG, max_exhaustive_cost=max_cost))
        monkeypatch.setattr(class_scores, "CONFIG", replace(class_scores.CONFIG, min_batch_size=10))
        labels, pooled = np.full(300, -1), np.zeros((300, 21), np.int64)
        ClassScore.from_dirichlet(np.full(20, 0.05), 20).assign_rows(table, np.arange(300), labels, pooled, -0.5)
        actual.append(labels.tolist())
    assert actual[0] == actual[1]
    assert len(set(actual[0])) == len(set(zip(actual[0], truth, strict=True))) == 30


def test_the_nearest_classes_are_the_likeliest_and_have_their_exact_gains(monkeypatch):
    monkeypatch.setattr(class_scores, "CONFIG", replace(class_scores.CONFIG, max_exhaustive_cost=0))
    rng = np.random.default_rng(1)
    counts, sizes = rng.poisson(rng.gamma(1, 30, (40, 4))) + 1, rng.integers(1, 9, 40)
    score, pooled = ClassScore.from_dirichlet(BASE, 3), build_table(counts).sum_by_label(np.arange(40), 4, 40)
    others, gains = score.find_neighbors(pooled, sizes)
    approximate = counts @ np.log((counts + 3 * BASE) / (counts.sum(1, keepdims=True) + 3)).T + np.log(sizes)
    for label in range(40):
        is_listed = others[label] >= 0
        assert others[label, is_listed].tolist() == [
            item for item in np.argsort(-approximate[label])[:TOP_K] if item != label
        ]
        assert gains[label, is_listed] == pytest.approx(
            score.compute_merge_gains(pooled, label, others[label, is_listed])
        )
        assert (gains[label, ~is_listed] == -np.inf).all()


def test_pooled_counts_convert_back_to_their_rows():
    table = build_table(generate_counts(3))
    assert all(map(np.array_equal, CountRows.from_pooled(table.sum_by_label(np.arange(12), 4, 12)), table, strict=True))


def generate_classes_and_rows(class_count, symbol_count, row_count, events):
    rng = np.random.default_rng(class_count)
    marginal = rng.dirichlet(np.full(symbol_count, 0.3), class_count) * 0.99 + 0.01 / symbol_count
    log_table = np.log(np.column_stack([marginal, rng.integers(1, 9, class_count)])).astype(np.float32)
    counts = rng.multinomial(events, marginal[rng.integers(class_count, size=row_count)])
    return log_table, counts, counts @ log_table[:, :-1].astype(float).T + log_table[:, -1]


@pytest.mark.parametrize("class_count", [1, 3, 32, 33, 500])
@pytest.mark.parametrize("batch_size", [7, 500])
def test_top_classes_match_a_matrix_product_for_any_batch_size(class_count, batch_size, monkeypatch):
    monkeypatch.setattr(class_scores, "CONFIG", replace(class_scores.CONFIG, products_per_task=10_000))
    log_table, counts, scores = generate_classes_and_rows(class_count, 11, 90, 9)
    rows, ranking, n = np.arange(89, 0, -2), TopClasses.create_empty(45), min(class_count, TOP_K)
    for start in range(0, class_count, batch_size):
        ranking = ranking.add_classes(build_table(counts), rows, log_table[start : start + batch_size])
    assert ranking.ranked_count == class_count
    assert ranking.labels[:, :n].tolist() == np.argsort(-scores[rows])[:, :n].tolist()
    assert ranking.scores[:, :n] == pytest.approx(-np.sort(-scores[rows])[:, :n], abs=1e-3)
    assert (ranking.labels[:, n:] == -1).all()


def test_log_likelihoods_match_a_matrix_product():
    log_table, counts, scores = generate_classes_and_rows(5, 11, 20, 300)
    rows, labels = np.arange(10, 20), np.arange(10) % 5
    actual = compute_log_likelihoods(build_table(counts), rows, labels, log_table)
    assert actual == pytest.approx(scores[rows, labels] - log_table[labels, -1])


def test_among_many_classes_the_candidates_are_few_and_include_the_likeliest():
    log_table, counts, scores = generate_classes_and_rows(8 * CONFIG.candidates_per_symbol, 30, 3000, 60)
    table, rows = build_table(counts), np.arange(3000)
    groups = find_candidates(table, rows, log_table)
    assert sorted(np.concatenate([indices for indices, _ in groups])) == rows.tolist()
    assert sum(len(indices) * len(classes) for indices, classes in groups) < scores.size / 6
    assert (
        np.mean(TopClasses.create_empty(3000).add_classes(table, rows, log_table).labels[:, 0] == scores.argmax(1))
        > 0.95
    )
