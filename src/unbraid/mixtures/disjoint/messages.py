"""Group the message templates of a raw log by their order, wording and identifiers together.

A real program has more state than a chain, and programs trigger each other, so the chain score alone merges most of a
busy log. Here a link between two templates is one observation, as a word is, however many events repeat it.
"""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.sparse import csr_array, diags_array

from unbraid._arrays import Float64Array
from unbraid._events import Events
from unbraid._scan import Scan
from unbraid.mixtures import Dependency
from unbraid.mixtures.disjoint import CONFIG as SEARCH_CONFIG
from unbraid.mixtures.disjoint import MIN_LOG_BAYES_FACTOR, Mask, Partition, merge_greedily, relabel_partition
from unbraid.mixtures.disjoint.communities import SymbolGraph
from unbraid.mixtures.disjoint.dependence import compute_coincidence_rate, select_largest_groups
from unbraid.mixtures.disjoint.order_score import OrderScorer
from unbraid.mixtures.disjoint.sample import Sample
from unbraid.mixtures.disjoint.time_score import TimeScorer

_WORD_PATTERN = re.compile(r"<word>|([A-Z]?[a-z]{3,}|[A-Z]{3,}|[^\W\d_a-zA-Z]{2,})")
_TIME_PATTERN = r"\d+:\d\d:\d\d(?:[.,]\d+)?|\d{4}-\d\d-\d\dT?"
_IDENTIFIER_PATTERN = r"[0-9a-zA-Z_-]*[0-9][0-9a-zA-Z_-]*"


@dataclass(frozen=True)
class MessageConfig:
    """The weight of each kind of evidence, in observations for a link that every event of two templates has."""

    adjacency_weight: float = 1.0
    transition_weight: float = 1.4
    identifier_weight: float = 1.2
    min_degree: float = 2.5
    """A self-loop of at least `self_weight` fills a template's degree up to this: few links are evidence of none."""
    self_weight: float = 0.4
    link_exponent: float = 0.3
    """Weights grow with this power of a template's events, up to `max_event_count`."""
    word_weight: float = 0.5
    word_exponent: float = 0.2
    prior_weight: float = 0.5
    max_event_count: int = 500
    max_words: int = 6
    """A template with more words has the weight of this many."""
    max_word_templates: int = 500
    identifier_lines: int = 10_000
    max_identifier_lines: int = 50
    min_handoff: tuple[int, float] = (10, 0.5)
    """The lines of a template, and their fraction, that must take an identifier from another source to depend on it."""
    min_handover_gain: float = 0.6
    """Nats for each change between two communities that the chain score must gain to merge them."""
    handover_gain_per_template: float = 0.04
    """The same bound for each template of the chain source that they come from: a large one mixes programs."""
    mixed_template_counts: tuple[int, int] = (25, 60)
    """A chain source of more templates than the first value counts as having at least the second."""
    min_coincidence_rate: float = 0.05
    """Nats for each change by which coincidences merge the communities of a smaller chain source."""
    min_group_events: int = 10
    min_event_gain: float = 0.2
    min_cut_fraction: float = 0.01
    """Communities of different chain sources are tested only if this fraction of their degree links them."""


CONFIG = MessageConfig()


@dataclass(frozen=True)
class MessageFeatures:
    """What the text of a log says about each symbol of the stream."""

    words: csr_array
    """`[symbol, word]`: 1 where the template has the word. A layout counts as a word."""
    identifier_links: csr_array
    """`[symbol, symbol]`: the fraction of their events that are consecutive lines with the same identifier."""
    identifier_pairs: pl.DataFrame
    """For such lines: the `previous`, `next` and `origin` symbols, the `lag`, and the `line_count` of `next`."""

    @classmethod
    def from_events(cls, events: Events | Scan) -> Self:
        """Read the templates of `events`, and the identifiers of their first lines."""
        vocabulary: dict[str | int, int] = {}
        rows, columns, size = [], [], len(events.symbols)
        for code, symbol in enumerate(events.symbols):
            words: list[str | int] = [word.lower() for word in _WORD_PATTERN.findall(str(symbol)) if word]
            for word in dict.fromkeys(words if events.layouts is None else [*words, int(events.layouts[code])]):
                rows.append(code)
                columns.append(vocabulary.setdefault(word, len(vocabulary)))
        matrix = csr_array((np.ones(len(rows)), (rows, columns)), shape=(size, len(vocabulary)))
        matrix = matrix[:, np.flatnonzero(matrix.sum(axis=0) <= min(CONFIG.max_word_templates, size - 1))]
        head = events if isinstance(events, Events) else events.read_head(2 * CONFIG.identifier_lines)
        pairs, counts = _link_identifier_lines(head)
        first, second = pairs.unique(["line", "previous_line"], maintain_order=True)["previous", "next"].to_numpy().T
        links = csr_array((1 / np.sqrt(counts[first] * counts[second]), (first, second)), shape=(size, size))
        return cls(matrix, csr_array(links + links.T), pairs.with_columns(line_count=counts[pairs["next"].to_numpy()]))

    def find_handoffs(self, source_of: Partition) -> list[Dependency]:
        """Return the pairs of sources in which identifiers that one introduces recur in the other, at 1 nat each."""
        pairs = self.identifier_pairs
        source, target, origin = (source_of[pairs[name].to_numpy()] for name in ("previous", "next", "origin"))
        handoffs = (
            pairs.with_columns(source=source, target=target)
            .filter((source != target) & (source == origin))
            .unique(["line", "source"], maintain_order=True)
            .group_by("source", "target", "next", maintain_order=True)
            .agg(score=pl.len(), line_count=pl.first("line_count"), lag_seconds=pl.median("lag").clip(0) / 1e6)
            .filter(pl.col("score") >= (pl.col("line_count") * CONFIG.min_handoff[1]).clip(CONFIG.min_handoff[0]))
            .select("source", "target", "lag_seconds", pl.col("score").cast(float))
        )
        return [Dependency(**row) for row in handoffs.drop_nulls().iter_rows(named=True)]

    def compute_shared_fraction(self, sample: Sample, a: Mask, b: Mask) -> float:
        """Return the identifier links between the symbols in the masks `a` and `b`, for each event of the smaller."""
        links = self.identifier_links[sample.alphabet[a]][:, sample.alphabet[b]]
        link_count = np.sqrt(sample.frequency[a]) @ links @ np.sqrt(sample.frequency[b])
        return float(link_count / min(sample.frequency[a].sum(), sample.frequency[b].sum()))


def group_messages(
    sample: Sample, chain_partition: Partition, features: MessageFeatures, rng: np.random.Generator
) -> tuple[Partition, Float64Array]:
    """Return the sources of the templates of `sample`, and the confidence in each template's source.

    Transitions are counted within the sources of `chain_partition`, the optimum of the chain score.
    """
    counts = np.minimum(sample.frequency, CONFIG.max_event_count)
    indices = np.flatnonzero(np.diff(sample.sequence_ids) == 0)
    links = (
        CONFIG.adjacency_weight * _link_pairs(sample, indices, indices + 1, chain_partition * 0)
        + CONFIG.transition_weight * _link_pairs(sample, *sample.find_transitions(chain_partition), chain_partition)
        + CONFIG.identifier_weight * features.identifier_links[sample.alphabet][:, sample.alphabet]
    )
    links += diags_array(np.maximum(CONFIG.min_degree - links.sum(axis=1), CONFIG.self_weight))
    scale, words = diags_array(counts ** (CONFIG.link_exponent / 2)), features.words[sample.alphabet]
    word_scale = np.minimum(CONFIG.max_words / np.maximum(words.sum(axis=1), 1), 1) * counts**CONFIG.word_exponent
    words = csr_array(diags_array(CONFIG.word_weight * word_scale) @ words)
    graph = SymbolGraph(csr_array(scale @ links @ scale), words, CONFIG.prior_weight)
    communities = graph.find_communities(rng)
    chain_sizes = np.bincount(chain_partition, sample.is_frequent)[chain_partition]
    edges, degrees = graph.edges, graph.edges.sum(axis=1)

    def test_merge(a: Mask, b: Mask) -> float:
        is_linked = (edges @ a)[b].sum() > CONFIG.min_cut_fraction * min(degrees[a].sum(), degrees[b].sum())
        first, second = (np.argmax(sample.frequency * mask) for mask in (a, b))
        if chain_partition[first] != chain_partition[second]:
            return _compute_merge_ratio(sample, chain_sizes, a, b) if is_linked else 0.0
        ratio = _compute_merge_ratio(sample, chain_sizes, a, b)
        # Concurrent runs of one workflow blur its order, but its steps still coincide in time.
        if sample.timestamps is not None and chain_sizes[first] <= CONFIG.mixed_template_counts[0]:
            return max(ratio, compute_coincidence_rate(sample, a, b) / CONFIG.min_coincidence_rate)
        return ratio

    largest = select_largest_groups(communities, sample.frequency * sample.is_frequent)
    groups = merge_greedily(communities, largest, test_merge, threshold=1)
    confidence = graph.compute_confidence(communities, groups)
    # A group too small for that test stays with its chain source, if that is small and otherwise intact.
    is_small = (np.bincount(groups, sample.frequency) < CONFIG.min_group_events)[groups]
    for symbol in np.flatnonzero(is_small & (chain_sizes > 1) & (chain_sizes <= SEARCH_CONFIG.max_chain_templates)):
        counts = np.bincount(groups, sample.frequency * (chain_partition == chain_partition[symbol]))
        if counts.max() >= 0.9 * counts.sum():
            groups[symbol], confidence[symbol] = counts.argmax(), 0.5
    return relabel_partition(groups), confidence


def _link_pairs(sample: Sample, first: NDArray[np.intp], second: NDArray[np.intp], sources: Partition) -> csr_array:
    """Return the symmetric excess of the event pairs over independence within `sources`, as a fraction of events."""
    shape = (sample.symbol_count,) * 2
    pairs = csr_array((np.ones(len(first)), (sample.events[first], sample.events[second])), shape=shape).tocoo()
    row_totals, column_totals = (np.bincount(each, pairs.data, shape[0]) for each in (pairs.row, pairs.col))
    expected = row_totals[pairs.row] * column_totals[pairs.col] / np.bincount(sources, row_totals)[sources[pairs.row]]
    scale = np.sqrt(sample.frequency[pairs.row] * sample.frequency[pairs.col])
    fractions = np.maximum(pairs.data - expected, 0) / scale
    links = csr_array((fractions, (pairs.row, pairs.col)), shape=shape)
    return csr_array(links + links.T)


def _link_identifier_lines(events: Events) -> tuple[pl.DataFrame, NDArray[np.intp]]:
    """Return the consecutive lines of each identifier in the head of `events`, and each symbol's lines there.

    An identifier is a token of five or more characters, with a digit, that few lines have.
    """
    rows = np.arange(CONFIG.identifier_lines)[: len(events)]
    indices = rows if events.rows is None else np.flatnonzero(events.rows < len(rows))
    indices = indices[events.codes[indices] >= 0]
    lines, codes = (indices if events.rows is None else events.rows[indices]), events.codes[indices]
    texts = events.get_texts(lines).str.slice(0, 1_000).str.replace_all(_TIME_PATTERN, " ")
    times = pl.lit(None, pl.Int64) if events.timestamps is None else pl.Series(events.timestamps[indices])
    is_repeat = pl.col("value") == pl.col("value").shift()
    pairs = (
        pl.DataFrame({"line": lines, "next": codes, "value": texts.str.extract_all(_IDENTIFIER_PATTERN).list.unique()})
        .with_columns(time=times)
        .explode("value")
        .filter(pl.col("value").str.len_bytes() >= 5)
        .sort("value", "line")
        .filter(pl.len().over("value") <= CONFIG.max_identifier_lines)
        .with_columns(previous=pl.col("next").shift(), previous_line=pl.col("line").shift(), lag=pl.col("time").diff())
        .with_columns(origin=pl.when(is_repeat).then(None).otherwise("next").forward_fill())
        .filter(is_repeat)
    )
    return pairs.drop("value", "time"), np.bincount(codes, minlength=len(events.symbols))


def _compute_merge_ratio(sample: Sample, chain_sizes: Float64Array, a: Mask, b: Mask) -> float:
    """Return the chain score's gain from merging the symbols in the masks `a` and `b`, over the gain required.

    `chain_sizes` is the number of frequent templates in each symbol's source under the chain score alone.
    """
    is_member = (a | b) & sample.is_frequent
    if is_member.sum() > 256:
        return 0.0
    pair, parts = sample.select_symbols(is_member), b[is_member].astype(np.int64)
    scorer = OrderScorer(pair, markov=False) if pair.timestamps is None else TimeScorer(pair)
    gain, labels = scorer.score(parts * 0) - scorer.score(parts) - MIN_LOG_BAYES_FACTOR, parts[pair.events]
    template_count = max(pair.symbol_count, np.average(chain_sizes[is_member], weights=pair.frequency))
    if template_count > CONFIG.mixed_template_counts[0]:
        template_count = max(template_count, CONFIG.mixed_template_counts[1])
    per_handover = max(CONFIG.min_handover_gain, CONFIG.handover_gain_per_template * template_count)
    required = max(per_handover * np.count_nonzero(np.diff(labels)), CONFIG.min_event_gain * np.bincount(labels).min())
    return float(gain / required)
