"""The `Clusters` model, the posterior of its sequences, and its saved form."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import log
from typing import Annotated, Any, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array

from unbraid._arrays import Float64Array, Int64Array, make_read_only
from unbraid._chain import Chain
from unbraid._chain.serialization import ChainRecord
from unbraid._chain.validation import validate_probabilities
from unbraid._events import Events, Symbol
from unbraid._inference.ngrams import (
    NgramIndex,
    build_trellis,
    compute_emissions,
    compute_hidden_state_surprisal,
    validate_state_chains,
)
from unbraid._inference.trellis import PROBABILITY_FLOOR
from unbraid._model import Model, Provenance, Record
from unbraid._text import format_count
from unbraid.errors import InputError
from unbraid.io import Data


class ClusterFinding(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The diagnostics of `cluster_sequences`."""

    sequences: tuple[int, ...]
    """The number of training sequences with each label."""
    bits_saved: float
    """The log Bayes factor of the clusters against one chain, in bits per sequence."""
    mean_posterior: float
    """The mean probability of the training labels: their expected accuracy, if the model is right."""
    converged: bool = True


class Clusters(Model):
    """A mixture of Markov chains in which one chain, drawn by `weights`, generates each whole sequence.

    Parameters
    ----------
    chains
        The chain of each cluster. All have the same symbols in the same order.
    weights
        The prior probability of each cluster. By default they are equal.

    Examples
    --------
    >>> mostly_a, mostly_b = Chain.from_shares([0.9, 0.1], "ab"), Chain.from_shares([0.1, 0.9], "ab")
    >>> Clusters([mostly_a, mostly_b]).label([list("aaba"), list("bb")]).tolist()
    [0, 1]
    """

    chains: tuple[Chain, ...]
    weights: Float64Array
    labels: NDArray[np.int32]
    """The result of `label` for the training data. It is empty for a model that was not fitted."""
    finding: ClusterFinding | None

    def __init__(
        self,
        chains: Iterable[Chain],
        weights: ArrayLike | None = None,
        *,
        labels: ArrayLike = (),
        finding: ClusterFinding | None = None,
        origin: Provenance | None = None,
    ) -> None:
        chains, labels = validate_state_chains(chains, "clusters"), np.array(labels, np.int32)
        count = len(chains)
        weights = [1 / count] * count if weights is None else weights
        weights = validate_probabilities(weights, (count,), "weights", "chain")
        if labels.max(initial=0) >= count or (finding is not None and len(finding.sequences) != count):
            raise InputError(f"the labels and the finding must describe {count} clusters, one for each chain")
        self._set_attributes(
            chains=chains,
            weights=weights,
            labels=make_read_only(labels),
            finding=finding,
            origin=origin or Provenance(),
        )

    @property
    def symbols(self) -> list[Symbol]:
        return self.chains[0].symbols

    @property
    def n_clusters(self) -> int:
        return len(self.chains)

    @property
    def converged(self) -> bool:
        """False if EM reached its limit on iterations."""
        return self.finding is None or self.finding.converged

    def posterior(self, data: Data) -> Float64Array:
        """Return the probabilities `[sequence, cluster]`. Breaks and unseen symbols carry no evidence.

        Parameters
        ----------
        data
            One or more sequences, or a path that is read as the training data was. Rows follow `Events.cases`.
        """
        return self.classify_sequences(self._read_events(data))[1]

    def label(self, data: Data) -> NDArray[np.int32]:
        """Return the most probable cluster of each sequence, or -1 for one without a known symbol.

        Parameters
        ----------
        data
            One or more sequences, or a path that is read as the training data was.
        """
        return self.classify_sequences(self._read_events(data))[0]

    def score_sequences(self, data: Data) -> Float64Array:
        """Return the log-likelihood of each sequence in nats, given its length.

        Parameters
        ----------
        data
            One or more sequences, or a path that is read as the training data was.
        """
        events = self._read_events(data)
        return -log(2) * np.bincount(events.get_sequence_indices(), self._compute_surprisal(events), events.n_sequences)

    def classify_sequences(self, events: Events) -> tuple[NDArray[np.int32], Float64Array]:
        """Return the results of `label` and `posterior` from one pass."""
        order = max(chain.order for chain in self.chains)
        ngrams = NgramIndex.from_codes(events.map_codes(self.symbols), events.offsets, len(self.symbols), max(order, 1))
        counts = SequenceCounts.from_ngrams(ngrams, events.offsets)
        posterior = compute_posterior(self.chains, self.weights, ngrams, counts)
        is_known = counts.matrix @ np.ones(len(ngrams.table)) > 0
        return np.where(is_known, posterior.argmax(axis=1), -1).astype(np.int32), posterior

    def build_event_columns(self, events: Events) -> dict[str, NDArray[np.generic]]:
        """Return the `cluster` of each event's sequence and its `posterior`, in input order, for `write`."""
        labels, posterior = self.classify_sequences(events)
        sequences = events.to_input_order(events.get_sequence_indices())
        confidence = np.where(labels >= 0, posterior.max(axis=1).round(4), np.nan)
        return {"cluster": labels[sequences], "posterior": confidence[sequences]}

    def predict_codes(self, codes: NDArray[np.int32]) -> Float64Array:
        trellis = build_trellis(self.chains, np.eye(self.n_clusters), self.weights, codes, np.array([0, len(codes)]))
        return np.asarray(trellis.predict_next_state() @ [chain.predict_codes(codes) for chain in self.chains])

    def sample_codes(self, n: int, rng: np.random.Generator) -> NDArray[np.int32]:
        return self.chains[rng.choice(self.n_clusters, p=self.weights)].sample_codes(n, rng)

    def _compute_surprisal(self, events: Events) -> Float64Array:
        return compute_hidden_state_surprisal(self.chains, np.eye(self.n_clusters), self.weights, events)

    def _describe(self) -> str:
        weights = ", ".join(f"{weight:.1%}" for weight in self.weights)
        return f"{format_count(self.n_clusters, 'cluster')}: {weights}; {format_count(len(self.symbols), 'symbol')}"


class ClustersRecord(Record, kw_only=True):
    chains: list[ChainRecord]
    weights: list[float]
    labels: list[Annotated[int, msgspec.Meta(ge=-1, lt=2**31)]] = msgspec.field(default_factory=list)
    finding: ClusterFinding | None = None

    @classmethod
    def from_model(cls, model: Clusters) -> Self:
        chains = [ChainRecord.from_model(chain, within=model.origin) for chain in model.chains]
        return cls(chains=chains, weights=model.weights.tolist(), labels=model.labels.tolist(), finding=model.finding)

    def to_model(self, origin: Provenance) -> Clusters:
        chains = [chain.to_model(origin) for chain in self.chains]
        return Clusters(chains, self.weights, labels=self.labels, finding=self.finding, origin=origin)


@dataclass(frozen=True, eq=False)
class SequenceCounts:
    """How often each sequence contains each n-gram."""

    matrix: csr_array
    """`matrix[sequence, ngram]`, possibly with duplicate entries. The n-gram of a break has count 0."""
    contexts: NDArray[np.int32]
    """The index of each n-gram's context."""

    @classmethod
    def from_ngrams(cls, ngrams: NgramIndex, offsets: Int64Array) -> Self:
        is_event = (ngrams.table[:, -1] >= 0).astype(np.float64)
        indptr = offsets.astype(np.int32 if len(ngrams) < 2**31 else np.int64)
        shape = len(offsets) - 1, len(is_event)
        return cls(csr_array((is_event[ngrams.rows], ngrams.rows, indptr), shape), ngrams.contexts)

    def __len__(self) -> int:
        return int(self.matrix.shape[0])

    def select_sequences(self, indices: Int64Array) -> Self:
        """Return a copy of the rows `indices`, without duplicate entries."""
        matrix = self.matrix[indices]
        matrix.sum_duplicates()
        return type(self)(matrix, self.contexts)

    @cached_property
    def transposed(self) -> Any:
        return self.matrix.T

    @cached_property
    def totals(self) -> Float64Array:
        return np.asarray(self.transposed @ np.ones(len(self)))

    @cached_property
    def context_sums(self) -> csr_array:
        """The `[context, ngram]` indicator matrix, which sums over the n-grams of each context."""
        return csr_array((np.ones(len(self.contexts)), (self.contexts, np.arange(len(self.contexts)))))

    @cached_property
    def pooled_probabilities(self) -> Float64Array:
        """The probability of each n-gram's last symbol under one chain for all the sequences."""
        context_totals = np.maximum(self.context_sums @ self.totals, 1)
        return np.asarray(np.maximum(self.totals / context_totals[self.contexts], 1e-12))


def compute_responsibilities(
    counts: SequenceCounts, log_probabilities: Float64Array, log_weights: Float64Array
) -> tuple[Float64Array, float]:
    """Perform the E step: return the posteriors `[sequence, cluster]` and the log-likelihood."""
    # NumPy reduces over a short axis far faster when it is the outer one.
    joint = np.add((counts.matrix @ log_probabilities).T, log_weights[:, None], order="C")
    peaks = joint.max(axis=0)
    np.exp(joint - peaks, out=joint)
    totals = joint.sum(axis=0)
    return np.divide(joint, totals, out=joint).T, float((peaks + np.log(totals)).sum())


def compute_posterior(
    chains: Sequence[Chain], weights: Float64Array, ngrams: NgramIndex, counts: SequenceCounts
) -> Float64Array:
    """Return the probabilities `[sequence, cluster]` of the sequences whose `counts` index `ngrams.table`."""
    log_probabilities = np.log(np.maximum(compute_emissions(chains, ngrams.table), PROBABILITY_FLOOR))
    return compute_responsibilities(counts, log_probabilities, np.log(np.maximum(weights, PROBABILITY_FLOOR)))[0]
