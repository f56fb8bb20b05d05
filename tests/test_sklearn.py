import pickle

import numpy as np
import polars as pl
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline

from benchmarks.clustering import generate_clusters
from unbraid.io import as_events
from unbraid.sklearn import MarkovClassifier, MarkovMixture

SEQUENCES, LABELS, _ = generate_clusters(0, 2, 4, 90, 40)
STRINGS = ["".join("acgt"[code] for code in row) for row in SEQUENCES]


def test_grid_search_finds_the_order():
    sequences, labels, _ = generate_clusters(1, 3, 3, 120, 40, order=2)
    search = GridSearchCV(MarkovClassifier(), {"order": [0, 2]}, cv=3).fit(sequences, labels)
    assert search.best_params_ == {"order": 2}
    assert cross_val_score(MarkovClassifier(), sequences, labels, cv=3).mean() > search.best_score_ - 0.03 > 0.85


@pytest.mark.parametrize(
    "samples", [STRINGS, [" ".join(text) for text in STRINGS], [*map(list, STRINGS)], pl.DataFrame({"dna": STRINGS})]
)
def test_every_form_of_input_gives_the_same_probabilities(samples):
    expected = MarkovClassifier().fit(SEQUENCES, LABELS).predict_proba(SEQUENCES[:5])
    model = pickle.loads(pickle.dumps(MarkovClassifier().fit(samples, np.array(["x", "y"])[LABELS])))
    assert model.predict_proba(samples[:5]) == pytest.approx(expected)
    assert model.predict(samples[:5]).tolist() == ["xy"[label] for label in LABELS[:5]]


def test_leave_one_out_likelihood_equals_refitting():
    model, refitted = (MarkovClassifier(max_order=3).fit(SEQUENCES[start:], LABELS[start:]) for start in (0, 1))
    held_out = model._compute_log_likelihoods(as_events(SEQUENCES), LABELS)
    assert held_out[0] == pytest.approx(refitted._compute_log_likelihoods(as_events(SEQUENCES))[0])


def test_random_labels_get_no_confidence():
    model = MarkovClassifier().fit(SEQUENCES[:60], np.random.default_rng(0).permutation(60) % 2)
    assert model.predict_proba(SEQUENCES[60:]).max(axis=1).mean() < 0.65


def test_unseen_symbols_and_empty_sequences_get_the_class_prior():
    model = MarkovClassifier().fit(STRINGS, LABELS)
    assert model.predict_proba(["zz", ""]) == pytest.approx(np.tile(np.bincount(LABELS) / 90, (2, 1)))


def test_mixture_works_in_a_pipeline_and_in_grid_search():
    assert cross_val_score(make_pipeline(MarkovMixture(2), LogisticRegression()), STRINGS, LABELS, cv=2).mean() > 0.9
    search = GridSearchCV(MarkovMixture(), {"n_clusters": [1, 2]}, cv=2).fit(STRINGS)
    assert search.best_params_ == {"n_clusters": 2}
    assert np.array_equal(search.predict(STRINGS), MarkovMixture().fit_predict(STRINGS))


@pytest.mark.parametrize("estimator", [MarkovClassifier(), MarkovMixture()])
def test_misuse_raises_the_errors_of_scikit_learn(estimator):
    with pytest.raises(NotFittedError):
        estimator.predict(STRINGS)
    with pytest.raises(ValueError, match="must be a sequence"):
        estimator.fit([1, 2, 3], [0, 1, 0])
