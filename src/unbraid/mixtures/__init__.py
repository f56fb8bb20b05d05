"""The `Mixture` model of sources that take turns to write one stream, its findings, and its saved form."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from heapq import nlargest
from typing import TYPE_CHECKING, Literal, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from unbraid._chain import Chain
from unbraid._chain.serialization import ChainRecord
from unbraid._chain.validation import validate_probabilities
from unbraid._events import Events, Symbol
from unbraid._model import MIN_TEMPLATE_COUNT, Model, Provenance, Record
from unbraid._text import format_count
from unbraid.errors import InputError

if TYPE_CHECKING:
    import polars as pl

    from unbraid.io import Data
    from unbraid.mixtures.overlapping.inference import OverlappingInference
from unbraid.mixtures.inference import DisjointInference, _group_indices

__all__ = ["Mixture"]

Outcome = Literal["sources", "one process", "noise"]

HIGH_CONFIDENCE = 0.9
"""Summaries and reports mark a symbol or a label whose confidence is below this."""

_NAME_WORD_COUNT, _MAX_WORD_LENGTH = 3, 16
_WORD_PATTERN = re.compile(r"(?<![\w<])[^\W\d_][\w-]+\w")
_STOP_WORD_PATTERN = re.compile(
    "and|are|for|from|has|have|into|not|the|this|that|was|were|will|with|true|false|none|null|info|debug", re.IGNORECASE
)


class MergeTest(msgspec.Struct, frozen=True, kw_only=True):
    """The hypothesis test that put two symbols in one source."""

    symbols: tuple[Symbol, Symbol]
    word: tuple[Symbol, ...]
    """The word whose count differs from its expectation under separate sources."""
    observed: int
    expected: float
    p_value: float
    """Corrected for the number of tests."""


class SharedSymbols(msgspec.Struct, frozen=True, kw_only=True):
    """Evidence that sources share symbols, which `unmix` can model and `split` cannot."""

    symbols: tuple[Symbol, ...]
    bits_saved: float
    """Bits per event that sharing them gains on a sample, net of the complexity penalty."""


class Dependency(msgspec.Struct, frozen=True, kw_only=True, rename={"source": "from", "target": "to"}):
    """Events of the source numbered `target` follow those of `source` at a typical lag more often than by chance."""

    source: int
    target: int
    lag_seconds: float
    score: float
    """The log likelihood ratio over independent sources, in nats, corrected for the number of tests."""


class FitDiagnostics(msgspec.Struct, frozen=True, kw_only=True):
    """How a mixture was found, and how strongly the data supports it."""

    verdict: Outcome
    n_events: int
    bits_saved: float
    """Bits per event that this mixture gains over one process, net of the complexity penalty."""
    used_times: bool = False
    """Whether the gaps between events helped to separate the sources."""
    used_layouts: bool = False
    """Whether the lines of a raw log had several layouts, which no source mixes."""
    used_wording: bool = False
    """Whether the words and identifiers of the messages were part of the score."""
    level: float | None = None
    """The probability of any false merge that `method="tests"` allowed."""
    witnesses: tuple[MergeTest, ...] = ()
    """The test behind each merge of `method="tests"`."""
    sharing: SharedSymbols | None = None
    """Set by `split` if sharing some symbols would explain the data much better."""
    converged: bool | None = None
    """Whether EM converged within its iteration limit. None if the method does not iterate."""
    steps: int | None = None
    """The number of EM iterations over the whole data."""


class Mixture(Model):
    """Interleaved chains: at each event a switch selects one source, which emits its next symbol.

    Parameters
    ----------
    sources
        The chain of each source.
    weights
        The probability that each source emits any event. Without `weights` or `switch`, they are equal.
    switch
        Instead of `weights`: `switch[a][b]` is the probability that source `b` emits the event after source `a`.
    confidence
        For each symbol, the probability that it is in the right group.
    finding
        The diagnostics of the search that found the mixture.
    writers
        For each source, the program or service that the log names, or None.
    dependencies
        Which source triggers which.
    origin
        How the model was made.

    Examples
    --------
    >>> files = Chain.from_matrix([[0, 1], [1, 0]], ["open", "close"])
    >>> network = Chain.from_matrix([[0, 1], [1, 0]], ["ping", "pong"])
    >>> Mixture([files, network], weights=[0.5, 0.5]).label(["open", "ping", "close"]).tolist()
    [0, 1, 0]
    """

    switch_chain: Chain
    """The chain over source numbers: of order 0 for weights, and 1 for a Markov switch."""
    finding: FitDiagnostics | None
    """The diagnostics of the search, if a search found this mixture."""
    dependency_records: tuple[Dependency, ...]
    _writers: tuple[str | None, ...]
    _sources: tuple[Chain, ...]
    _confidence: dict[Symbol, float]

    def __init__(
        self,
        sources: Iterable[Chain],
        weights: ArrayLike | None = None,
        *,
        switch: ArrayLike | Chain | None = None,
        confidence: Mapping[Symbol, float] | None = None,
        finding: FitDiagnostics | None = None,
        writers: Sequence[str | None] | None = None,
        dependencies: Sequence[Dependency] = (),
        origin: Provenance | None = None,
    ) -> None:
        chains = tuple(sources) if isinstance(sources, Iterable) else ()
        if not chains or not all(isinstance(chain, Chain) for chain in chains):
            raise InputError("sources must be a list of one or more chains, such as Chain.from_matrix(matrix, symbols)")
        if origin is None:
            reading = chains[0].reading
            origin = Provenance(reading=reading if all(chain.reading == reading for chain in chains) else None)
        switch_chain = _build_switch_chain(len(chains), weights, switch)
        self._set_attributes(_sources=chains, switch_chain=switch_chain, finding=finding, origin=origin)
        if writers is not None and len(writers) != len(chains):
            raise InputError(f"writers must have one entry for each of the {len(chains)} sources, not {len(writers)}")
        if not all(0 <= index < len(chains) for each in dependencies for index in (each.source, each.target)):
            raise InputError(f"dependencies must refer to the numbers of the sources, 0 to {len(chains) - 1}")
        self._set_attributes(_writers=tuple(writers or [None] * len(chains)), dependency_records=tuple(dependencies))
        if confidence is None:
            confidence = dict.fromkeys(self._code_of, 1.0)
            confidence |= {symbol: max(proportions.values()) for symbol, proportions in self.shared.items()}
        if confidence.keys() != self._code_of.keys() or not all(0 <= value <= 1 for value in confidence.values()):
            raise InputError("confidence must give each symbol a probability, from 0 to 1")
        self._set_attributes(_confidence={symbol: float(confidence[symbol]) for symbol in self._code_of})

    @property
    def sources(self) -> list[Chain]:
        return list(self._sources)

    @property
    def symbols(self) -> list[Symbol]:
        return list(self._code_of)

    @property
    def groups(self) -> list[list[Symbol]]:
        """The symbols of each source. A shared symbol is listed once, with the source that writes it most."""
        if not self._has_shared_symbols:
            return [source.symbols for source in self._sources]
        main_sources = self._rates.argmax(axis=0)
        return [
            [symbol for symbol in source.symbols if main_sources[self._code_of[symbol]] == index]
            for index, source in enumerate(self._sources)
        ]

    @property
    def shared(self) -> dict[Symbol, dict[int, float]]:
        """For each symbol that several sources write, the fraction of its events that each of them writes."""
        if not self._has_shared_symbols:
            return {}
        proportions = self._rates / self._rates.sum(axis=0)
        return {
            symbol: {source: float(proportions[source, code]) for source in np.flatnonzero(is_written).tolist()}
            for (symbol, code), is_written in zip(self._code_of.items(), self._rates.T > 0, strict=True)
            if is_written.sum() > 1
        }

    @property
    def converged(self) -> bool:
        """False if the mixture comes from EM that stopped at its iteration limit."""
        return self.finding is None or self.finding.converged is not False

    @property
    def memoryless(self) -> list[Symbol]:
        """The symbols that depend on no other and have no named writer. Each is a group of its own."""
        unnamed = (source.symbols for source, writer in zip(self._sources, self._writers, strict=True) if not writer)
        shared = self.shared
        return [symbols[0] for symbols in unnamed if len(symbols) == 1 and symbols[0] not in shared]

    @property
    def writers(self) -> list[str | None]:
        """For each source, the program or service that the log names, or None."""
        return list(self._writers)

    @property
    def names(self) -> list[str]:
        """A name for each source: its writer, its most distinctive words, or both if the writer has several sources."""
        return list(self._names)

    @property
    def dependencies(self) -> pl.DataFrame:
        """Which source triggers which, strongest first: `from`, `to` (source numbers), `lag_seconds` and `score`."""
        import polars as pl

        schema = {"from": pl.Int64, "to": pl.Int64, "lag_seconds": pl.Float64, "score": pl.Float64}
        return pl.DataFrame(msgspec.to_builtins(list(self.dependency_records)), schema)

    @property
    def confidence(self) -> dict[Symbol, float]:
        """For each symbol, the probability that it is in the right group."""
        return dict(self._confidence)

    @property
    def weights(self) -> NDArray[np.float64]:
        """Each source's fraction of the events."""
        return self.switch_chain.marginal

    @property
    def markov(self) -> bool:
        """Whether the next source depends on the last one."""
        return self.switch_chain.order > 0

    @property
    def switch(self) -> NDArray[np.float64]:
        """`switch[a, b]` is the probability that source `b` follows source `a`. Unless `markov`, all rows are equal."""
        return self.switch_chain.matrix

    def label(self, data: Data) -> NDArray[np.int32]:
        """Return each event's most probable source, in input order, with -1 for a break or an unseen symbol.

        Parameters
        ----------
        data
            The events to label, or a path to read them from.
        """
        events = self._read_events(data)
        return events.to_input_order(self._inference.label_events(events.map_codes(self.symbols), events.offsets))

    def posterior(self, data: Data) -> NDArray[np.float64]:
        """Return `[event, source]`: the probability that the source wrote the event, given its whole sequence.

        Parameters
        ----------
        data
            The events. Rows are in their input order, and all 0 for a break or an unseen symbol.
        """
        events = self._read_events(data)
        return events.to_input_order(self._inference.compute_posteriors(events.map_codes(self.symbols), events.offsets))

    def probability(self, word: Iterable[Symbol]) -> float:
        """Return the exact probability of a word in the stationary stream.

        Parameters
        ----------
        word
            Consecutive symbols.
        """
        from unbraid.mixtures.published import probability

        return probability(self, word)

    def canonical(self) -> Mixture:
        """Return the canonical form, which is equal for all equivalent mixtures of disjoint sources."""
        from unbraid.mixtures.published import compute_canonical_parameters

        return Mixture(**compute_canonical_parameters(self))

    def predict_codes(self, codes: NDArray[np.int32]) -> NDArray[np.float64]:
        return self._inference.predict_codes(codes)

    def sample_codes(self, n: int, rng: np.random.Generator) -> NDArray[np.int32]:
        return self.sample_labelled_codes(n, rng)[0]

    def sample_labelled_codes(self, n: int, rng: np.random.Generator) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Return `n` indices into `symbols`, and the source that wrote each."""
        labels = self.switch_chain.sample_codes(n, rng)
        codes = np.empty(n, np.int32)
        for source, indices in zip(self._sources, _group_indices(labels, len(self._sources)), strict=True):
            source_codes = np.array([self._code_of[symbol] for symbol in source.symbols], np.int32)
            codes[indices] = source_codes[source.sample_codes(len(indices), rng)]
        return codes, labels

    def _compute_surprisal(self, events: Events) -> NDArray[np.float64]:
        return self._inference.compute_surprisal(events.map_codes(self.symbols), events.offsets)

    def _describe(self) -> str:
        sizes = [str(size) for source in self._sources if (size := len(source.symbols)) > 1]
        shown = ", ".join(sizes[:8]) + (", ..." if len(sizes) > 8 else "")
        parts = [f"{format_count(len(sizes), 'source')} of {shown} symbols"] if sizes else []
        if memoryless_count := len(self.memoryless):
            parts.append(format_count(memoryless_count, "memoryless symbol"))
        if self._has_shared_symbols:
            parts.append(f"{len(self.shared):,} shared")
        parts.append("Markov switch" if self.markov else "independent switch")
        return "; ".join(parts + ["not converged"] * (not self.converged))

    @cached_property
    def _names(self) -> list[str]:
        weights = [_count_words(source, writer) for source, writer in zip(self._sources, self._writers, strict=True)]
        document_counts = Counter(word for each in weights for word in {word.lower() for word in each})
        source_counts, names = Counter(self._writers), []
        for writer, each in zip(self._writers, weights, strict=True):
            words = _select_distinctive_words(document_counts, each)
            names.append(words if not writer else writer if source_counts[writer] == 1 else f"{writer}: {words}")
        return names

    @cached_property
    def _has_shared_symbols(self) -> bool:
        return sum(len(source.symbols) for source in self._sources) > len(self._code_of)

    @cached_property
    def _rates(self) -> NDArray[np.float64]:
        """`[source, symbol]`: the fraction of all events, which is positive exactly where the source has the symbol."""
        rates = np.zeros((len(self._sources), len(self._code_of)))
        for row, source, weight in zip(rates, self._sources, self.weights, strict=True):
            row[[self._code_of[symbol] for symbol in source.symbols]] = weight * source.marginal + 1e-300
        return rates

    @cached_property
    def _code_of(self) -> dict[Symbol, int]:
        distinct = dict.fromkeys(symbol for source in self._sources for symbol in source.symbols)
        return {symbol: code for code, symbol in enumerate(distinct)}

    @cached_property
    def _inference(self) -> DisjointInference | OverlappingInference:
        """The implementation of labelling, scoring and prediction."""
        if not self._has_shared_symbols:
            return DisjointInference.from_sources(self._sources, self.switch_chain)
        from unbraid.mixtures.overlapping.inference import OverlappingInference

        return OverlappingInference.from_chains(self._sources, self.switch_chain, self.symbols)


def _build_switch_chain(source_count: int, weights: ArrayLike | None, switch: ArrayLike | Chain | None) -> Chain:
    indices = range(source_count)
    if switch is None:
        proportions = np.full(source_count, 1 / source_count) if weights is None else weights
        return Chain(indices, validate_probabilities(proportions, (source_count,), "the weights", "source"))
    if weights is not None:
        raise InputError("pass weights or switch, not both: a switch determines the weights")
    if not isinstance(switch, Chain):
        return Chain(indices, validate_probabilities(switch, (source_count, source_count), "the switch", "source"))
    if switch.symbols != list(indices):
        raise InputError(f"the symbols of the switch must be the numbers of the sources, 0 to {source_count - 1}")
    return switch


def _select_distinctive_words(document_counts: Counter[str], weights: Counter[str]) -> str:
    """Return the words of `weights` with the highest TF-IDF over sources, in the order in which they first occur."""
    top = nlargest(_NAME_WORD_COUNT, weights, key=lambda word: weights[word] / document_counts[word.lower()] ** 2)
    return " ".join(word for word in weights if word in top) or "rare messages"


def _count_words(chain: Chain, writer: str | None) -> Counter[str]:
    """Weight the words of a source's symbols by their events, omitting rare templates, whose text may be private."""
    counts = chain.marginal if chain.ngram_counts is None else chain.ngram_counts.count_symbols(len(chain.symbols))
    min_count = MIN_TEMPLATE_COUNT if chain.ngram_counts is not None and chain.origin.has_templates else 0
    weights, symbols = Counter[str](), chain.symbols
    for code in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts >= min_count)]:
        text = str(symbols[code]).removeprefix(f"{writer}: ")
        words = [
            word[:_MAX_WORD_LENGTH]
            for word in _WORD_PATTERN.findall(text)
            if not _STOP_WORD_PATTERN.fullmatch(word) and word != writer
        ]
        weights.update(dict.fromkeys(words if " " in text and words else [text[:_MAX_WORD_LENGTH]], counts[code]))
    return weights


class MixtureRecord(Record, kw_only=True):
    sources: list[ChainRecord]
    switch: ChainRecord
    confidence: list[float]
    """In the order of the mixture's symbols. The keys of a JSON object could not distinguish 7 from "7"."""
    finding: FitDiagnostics | None = None
    writers: list[str | None] | None = None
    dependencies: tuple[Dependency, ...] = ()

    @classmethod
    def from_model(cls, model: Mixture) -> Self:
        return cls(
            sources=[ChainRecord.from_model(source, within=model.origin) for source in model.sources],
            switch=ChainRecord.from_model(model.switch_chain, within=model.origin),
            confidence=list(model.confidence.values()),
            finding=model.finding,
            writers=model.writers if any(model.writers) else None,
            dependencies=model.dependency_records,
        )

    def to_model(self, origin: Provenance) -> Mixture:
        symbols = dict.fromkeys(symbol for source in self.sources for symbol in source.symbols)
        if len(symbols) != len(self.confidence):
            raise InputError(f"there are {len(symbols)} symbols but {len(self.confidence)} confidences")
        return Mixture(
            [source.to_model(origin) for source in self.sources],
            switch=self.switch.to_model(origin),
            confidence=dict(zip(symbols, self.confidence, strict=True)),
            finding=self.finding,
            writers=self.writers,
            dependencies=self.dependencies,
            origin=origin,
        )
