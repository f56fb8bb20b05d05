from math import log

import numpy as np
import pytest

from unbraid._stats.marginal_likelihood import (
    CONCENTRATIONS,
    compute_conditional_log_bayes_factor,
    compute_log_bayes_factor,
    compute_log_marginal_likelihoods,
)


def test_the_evidence_is_the_product_of_sequential_predictions():
    pseudocounts = np.array([[0.5, 2.0, 0.0], [1.0, 1.0, 1.0]])
    sequences, expected = [[0, 1, 1, 0, 0], [2, 2]], []
    for urn, sequence in zip(pseudocounts.copy(), sequences, strict=True):
        expected.append(0.0)
        for outcome in sequence:
            expected[-1] += np.log(urn[outcome] / urn.sum())
            urn[outcome] += 1
    assert compute_log_marginal_likelihoods(
        [np.bincount(item, minlength=3) for item in sequences], pseudocounts
    ) == pytest.approx(expected)


def compute_sequential_bayes_factor(rows, outcomes, base):
    """The evidence as a product of predictions from Pólya urns, over the likelihood under the base."""
    best = 0.0
    for concentration in CONCENTRATIONS:
        urns, total = {}, 0.0
        for row, outcome, fraction in zip(rows, outcomes, base, strict=True):
            urn = urns.setdefault(row, [])
            total += log((urn.count(outcome) + concentration * fraction) / (len(urn) + concentration) / fraction)
            urn.append(outcome)
        best = max(best, total)
    return best


@pytest.mark.parametrize("seed", range(5))
def test_gains_equal_sequential_prediction(seed):
    rng = np.random.default_rng(seed)
    condition, predictor = rng.integers(2, size=150), rng.integers(4, size=150)
    outcome = np.where(rng.random(150) < 0.5, predictor, condition * rng.integers(5, size=150))
    table = np.zeros((4, 5), int)
    np.add.at(table, (predictor, outcome), 1)
    unconditional = compute_sequential_bayes_factor(
        predictor, outcome, [np.mean(outcome == value) for value in outcome]
    )
    assert unconditional > 5
    assert compute_log_bayes_factor(table) == pytest.approx(unconditional)
    assert compute_conditional_log_bayes_factor(predictor, outcome) == pytest.approx(unconditional)
    base = [np.mean(outcome[condition == g] == value) for g, value in zip(condition, outcome, strict=True)]
    assert compute_conditional_log_bayes_factor(predictor, outcome, condition) == pytest.approx(
        compute_sequential_bayes_factor(condition * 4 + predictor, outcome, base)
    )


def test_proportional_rows_and_empty_tables_gain_nothing():
    assert compute_log_bayes_factor(np.array([[30, 60], [10, 20]])) == 0
    assert compute_log_bayes_factor(np.zeros((2, 2), int)) == 0
    assert compute_conditional_log_bayes_factor(np.empty(0, int), np.empty(0, int)) == 0


def test_a_predictor_equal_to_the_condition_gains_nothing():
    condition = np.arange(400) % 2
    assert compute_conditional_log_bayes_factor(condition, condition) > 200
    assert compute_conditional_log_bayes_factor(condition, condition, condition) == pytest.approx(0, abs=1e-6)
