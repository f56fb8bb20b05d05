"""scikit-learn estimators whose samples are whole sequences. They require the extra `unbraid[sklearn]`.

`X` holds one sequence per sample: lists or arrays of symbols, the rows of a matrix or data frame, or strings. Strings
are split at whitespace if any training string contains some, and otherwise into characters.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import batched
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.sparse import issparse
from scipy.special import log_softmax

from unbraid._arrays import Float64Array, Int64Array
from unbraid._clustering import cluster_sequences
from unbraid._events import Events
from unbraid._inference.ngrams import NgramIndex
from unbraid._stats.counts import encode_ngrams, get_digit_bits, get_max_order
from unbraid.errors import InputError, validate_integer
from unbraid.io import as_events

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, column_or_1d
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("unbraid.sklearn requires scikit-learn: install unbraid[sklearn]") from error

__all__ = ["MarkovClassifier", "MarkovMixture"]

DEFAULT_MAX_ORDER = 7
WEIGHT_PENALTY = 5.0
"""The ridge penalty on the weights of the orders."""


class _SequenceEstimator(BaseEstimator):  # type: ignore[misc]
    splits_words_ = False

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.one_d_array = tags.input_tags.string = tags.input_tags.categorical = True
        tags.input_tags.allow_nan = True
        return tags

    def _encode_samples(self, samples: Any, *, is_training: bool = False) -> Events:
        if not is_training:
            check_is_fitted(self)
        if isinstance(samples, Events):
            return samples
        if hasattr(samples, "to_numpy"):
            samples = samples.to_numpy()
        if isinstance(samples, str) or issparse(samples) or not hasattr(samples, "__len__") or not len(samples):
            raise InputError(f"X must hold one or more sequences, not {samples!r:.60}")
        if isinstance(samples, np.ndarray) and samples.ndim == 2:
            if samples.shape[1] > 1 or samples.dtype.kind not in "OUT":
                offsets = np.arange(len(samples) + 1, dtype=np.int64) * samples.shape[1]
                return replace(as_events(samples), offsets=offsets)
            samples = samples[:, 0]
        if not all(hasattr(sample, "__len__") for sample in samples):
            raise InputError("each sample of X must be a sequence: a list, an array or a string")
        if is_training:
            self.splits_words_ = any(isinstance(sample, str) and len(sample.split()) > 1 for sample in samples)
        split = str.split if self.splits_words_ else lambda text: list(text.strip())
        return as_events([split(sample) if isinstance(sample, str) else sample for sample in samples])


class MarkovClassifier(ClassifierMixin, _SequenceEstimator):  # type: ignore[misc]
    """Classify sequences by an interpolated Markov chain for each class.

    The score of a class is a weighted sum of the sequence's log-likelihoods at each order. The weights maximise the
    leave-one-out probability of the training labels, which also calibrates `predict_proba`.

    Parameters
    ----------
    order
        The only order to use, or `"auto"` to weight the orders from 0 to `max_order`.
    max_order
        The highest order for `order="auto"`. A large alphabet may lower it.
    prior
        The pseudocounts that shrink each context towards the next shorter one.

    Attributes
    ----------
    classes_
        The sorted class labels.
    order_weights_
        The weight of each order from 0.
    """

    def __init__(
        self, order: int | Literal["auto"] = "auto", *, max_order: int = DEFAULT_MAX_ORDER, prior: float = 8.0
    ) -> None:
        self.order, self.max_order, self.prior = order, max_order, prior

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the classifier to the sequences `X` and their class labels `y`."""
        events, y = self._encode_samples(X, is_training=True), column_or_1d(y, warn=True)
        check_classification_targets(y)
        if len(y) != events.n_sequences or not events.symbols:
            raise InputError(
                f"X must hold events in {len(y):,} sequences, one per label; it has {events.n_sequences:,}"
            )
        if not isinstance(self.prior, int | float | np.number) or not 0 < self.prior < np.inf:
            raise InputError(f"prior must be a positive number, not {self.prior!r}")
        limit = get_max_order(len(events.symbols))
        if self.order == "auto":
            depth = min(validate_integer("max_order", self.max_order), limit)
        else:
            depth = validate_integer("order", self.order, 0, limit, otherwise="auto")
        self.classes_, labels = np.unique(y, return_inverse=True)
        self.symbols_, self.class_log_prior_ = events.symbols, np.log(np.bincount(labels) / len(labels))
        ngrams = NgramIndex.from_codes(events.codes, events.offsets, len(events.symbols), depth)
        cells = ngrams.rows * np.int64(len(self.classes_)) + labels[events.get_sequence_indices()]
        cell_count = len(ngrams.table) * len(self.classes_)
        class_counts = np.bincount(cells, events.codes >= 0, cell_count).reshape(len(ngrams.table), -1).T
        self.tables_ = []
        for keys in _iter_keys(ngrams.table, len(events.symbols)):
            unique, inverse = np.unique(keys, return_inverse=True)
            self.tables_.append((unique, np.array([np.bincount(inverse, column) for column in class_counts])))
        first_order = 0 if self.order == "auto" else depth
        features = self._compute_log_likelihoods(events, held_out_labels=labels)[..., first_order:]
        self.order_weights_ = np.pad(_fit_order_weights(features, labels, self.class_log_prior_), (first_order, 0))
        return self

    def predict_log_proba(self, X: Any) -> Float64Array:
        """Return the log probabilities `[sequence, class]` of the sequences `X`."""
        scores = self._compute_log_likelihoods(self._encode_samples(X)) @ self.order_weights_
        return np.asarray(log_softmax(scores + self.class_log_prior_, axis=1))

    def predict_proba(self, X: Any) -> Float64Array:
        """Return the probabilities `[sequence, class]` of the sequences `X`."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the most probable class of each of the sequences `X`."""
        best = self.predict_log_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[best])

    def _compute_log_likelihoods(self, events: Events, held_out_labels: NDArray[np.intp] | None = None) -> Float64Array:
        """Return `[sequence, class, order]`. With `held_out_labels`, each sequence is left out of the counts."""
        codes, order_count = events.map_codes(self.symbols_), len(self.tables_) // 2
        ngrams = NgramIndex.from_codes(codes, events.offsets, len(self.symbols_), order_count - 1)
        sequences, rows = events.get_sequence_indices()[codes >= 0], ngrams.rows[codes >= 0]

        def count_matches(keys: Int64Array, table: tuple[Int64Array, Float64Array]) -> Float64Array:
            """Return `[class, event]`: the training count of the key of each event's n-gram."""
            known_keys, counts = table
            indices = np.searchsorted(known_keys, keys).clip(max=len(known_keys) - 1)
            matches = (counts[:, indices] * (known_keys[indices] == keys))[:, rows]
            if held_out_labels is not None:
                pairs = sequences * len(known_keys) + indices[rows]
                _, inverse, own_counts = np.unique(pairs, return_inverse=True, return_counts=True)
                matches[held_out_labels[sequences], np.arange(len(rows))] -= own_counts[inverse]
            return np.asarray(matches)

        result = np.empty((events.n_sequences, len(self.classes_), order_count))
        probabilities = np.full(1, 1 / len(self.symbols_))
        all_matches = map(count_matches, _iter_keys(ngrams.table, len(self.symbols_)), self.tables_, strict=True)
        for order, (ngram_counts, context_counts) in enumerate(batched(all_matches, 2, strict=True)):
            probabilities = (ngram_counts + self.prior * probabilities) / (context_counts + self.prior)
            for index, log_probabilities in enumerate(np.log(probabilities)):
                result[:, index, order] = np.bincount(sequences, log_probabilities, events.n_sequences)
        return result


def _iter_keys(table: NDArray[np.int32], symbol_count: int) -> Iterator[Int64Array]:
    """For each order from 0, yield an integer key for each n-gram of `table`, and then one for its context."""
    bits = get_digit_bits(symbol_count)
    for order in range(table.shape[1]):
        keys = encode_ngrams(table[:, -order - 1 :], bits)
        yield from (keys, keys >> bits)


def _fit_order_weights(features: Float64Array, labels: NDArray[np.intp], log_prior: Float64Array) -> Float64Array:
    """Fit a conditional logit with positive weights to `features[sequence, class, order]`."""
    features, targets = features - features.mean(axis=1, keepdims=True), np.eye(len(log_prior))[labels]

    def compute_loss(weights: Float64Array) -> tuple[float, Float64Array]:
        log_posterior = log_softmax(features @ weights + log_prior, axis=1)
        gradient = np.tensordot(np.exp(log_posterior) - targets, features) + 2 * WEIGHT_PENALTY * weights
        return float(WEIGHT_PENALTY * weights @ weights - (targets * log_posterior).sum()), gradient

    # The lower bound keeps the ranking of the classes when leave-one-out is uninformative, as with one sample each.
    order_count = features.shape[2]
    bounds = [(1e-6, None)] * order_count
    return np.asarray(minimize(compute_loss, np.full(order_count, 1 / order_count), jac=True, bounds=bounds).x)


class MarkovMixture(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _SequenceEstimator):  # type: ignore[misc]
    """Cluster sequences with `unbraid.cluster_sequences`. As a transformer, it gives the posterior of each cluster.

    Parameters
    ----------
    n_clusters
        The number of clusters, or `"auto"` to choose it.
    order
        The order of each cluster's chain.
    random_state
        The seed. None means 0, so that a fit is always reproducible.

    Attributes
    ----------
    model_
        The fitted `Clusters`, which can be saved and reported.
    labels_, weights_, n_clusters_
        The cluster of each training sequence, the weight of each cluster, and their number.
    """

    def __init__(self, n_clusters: int | Literal["auto"] = "auto", *, order: int = 1, random_state: Any = None) -> None:
        self.n_clusters, self.order, self.random_state = n_clusters, order, random_state

    def fit(self, X: Any, y: object = None) -> Self:
        """Fit the mixture to the sequences `X`. `y` is ignored."""
        state, events = self.random_state, self._encode_samples(X, is_training=True)
        seed = state.randint(2**31) if isinstance(state, np.random.RandomState) else state or 0
        self.model_ = cluster_sequences(events, n_clusters=self.n_clusters, order=self.order, seed=seed)
        self.labels_, self.weights_ = self.model_.labels, self.model_.weights
        self.n_clusters_ = self._n_features_out = self.model_.n_clusters
        return self

    def fit_predict(self, X: Any, y: object = None) -> NDArray[np.int32]:
        """Fit the mixture to the sequences `X`, and return their clusters. `y` is ignored."""
        return self.fit(X).labels_

    def predict(self, X: Any) -> NDArray[np.int32]:
        """Return the most probable cluster of each of the sequences `X`, or -1 for one without a known symbol."""
        events = self._encode_samples(X)
        return self.model_.label(events)

    def predict_proba(self, X: Any) -> Float64Array:
        """Return the probabilities `[sequence, cluster]` of the sequences `X`."""
        events = self._encode_samples(X)
        return self.model_.posterior(events)

    def transform(self, X: Any) -> Float64Array:
        """Return `predict_proba(X)`."""
        return self.predict_proba(X)

    def score_samples(self, X: Any) -> Float64Array:
        """Return the log-likelihood of each of the sequences `X`, in nats."""
        events = self._encode_samples(X)
        return self.model_.score_sequences(events)

    def score(self, X: Any, y: object = None) -> float:
        """Return the mean log-likelihood of the sequences `X`, for model selection. `y` is ignored."""
        return float(self.score_samples(X).mean())
