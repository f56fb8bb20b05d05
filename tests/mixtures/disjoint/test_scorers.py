"""The kernels against reference implementations, and the search against enumeration."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise, product
from math import lgamma, log

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.special import gammaln

from benchmarks import streams
from unbraid._events import Events
from unbraid._stats.marginal_likelihood import CONCENTRATIONS, compute_log_bayes_factors
from unbraid.mixtures.disjoint import relabel_partition, time_score
from unbraid.mixtures.disjoint.communities import SymbolGraph, build_cooccurrence_graph
from unbraid.mixtures.disjoint.order_score import MAX_SWITCH_CONCENTRATION, OrderScorer, SparseScorer
from unbraid.mixtures.disjoint.sample import draw_sample
from unbraid.mixtures.disjoint.search import search_by_order
from unbraid.mixtures.disjoint.time_score import TimeScorer


def create_sample(sizes, n, seed, switch="markov"):
    """A mixture with breaks, three sequences, and times with ties."""
    rng = np.random.default_rng(seed)
    codes = streams.generate_mixture(sizes, n, seed, switch=switch)[0]
    codes[rng.integers(n, size=4)] = -1
    events = replace(
        Events.from_codes(codes, range(sum(sizes))),
        offsets=np.array([0, n // 3, n // 2, n]),
        timestamps=np.cumsum(rng.geometric(0.3, n) ** 3 // 2) * 1000,
    )
    return draw_sample(events, np.bincount(codes[codes >= 0], minlength=sum(sizes)), n)


def count_transitions(sample, label, is_kept):
    """Counts of label-to-label transitions in the subsequence of the kept symbols."""
    counts, last = np.zeros((label.max() + 1,) * 2, int), None
    for code in sample.codes:
        if code == sample.symbol_count:
            last = None
        elif is_kept[code]:
            if last is not None:
                counts[label[last], label[code]] += 1
            last = code
    return counts


def compute_reference_gain(sample, is_kept):
    """The gain at the best of a fine grid of concentrations."""
    counts, frequency = count_transitions(sample, np.arange(sample.symbol_count), is_kept), sample.frequency * is_kept

    def compute_repeat_term(prior, count):
        return lgamma(prior + count) - lgamma(prior) - count * log(prior)

    return max(
        0.0,
        *(
            sum(
                compute_repeat_term(weight * frequency[j], counts[i, j])
                for i, j in zip(*np.nonzero(counts), strict=True)
            )
            - sum(compute_repeat_term(weight * frequency.sum(), total) for total in counts.sum(axis=1))
            for weight in np.geomspace(1e-4, 1, 100)
        ),
    )


def compute_reference_time_score(sample, is_kept):
    sequence = np.cumsum(sample.codes == sample.symbol_count)[sample.codes != sample.symbol_count]
    members = [event for event in zip(sample.events, sample.timestamps, sequence, strict=True) if is_kept[event[0]]]
    tick, size = sample.ticks[is_kept].min(), is_kept.sum()
    span = int((sample.timestamps[-1] - sample.timestamps[0]) // tick)
    total = lgamma(size) - log(span + 1) - log(size)
    total += sum(lgamma(tie_count + 1) for tie_count in Counter(time for _, time, _ in members).values())
    counts, pairs, by_symbol, by_gap = Counter(), set(), np.zeros(4), np.zeros(4)
    for n, ((last, previous_time, previous_sequence), (symbol, current_time, current_sequence)) in enumerate(
        pairwise(members)
    ):
        pair, gap = (
            (last if previous_sequence == current_sequence else None, symbol),
            int((current_time - previous_time) // tick).bit_length(),
        )
        base = (sum(second == symbol for _, second in pairs) + 1) / (len(pairs) + size)
        c = np.array(time_score.SYMBOL_STRENGTHS)
        by_symbol += np.log((counts["pair", pair] + c * base) / (counts["from", pair[0]] + c))
        c = np.array(time_score.GAP_STRENGTHS)
        probability = (counts["gap", gap] + 0.1) / (n + 0.1 * (span.bit_length() + 1))
        for level in (("to", symbol), ("pair", pair)):
            probability = (counts[level, gap] + c * probability) / (counts[level] + c)
            counts.update([level, (level, gap)])
        by_gap += np.log(probability / 2 ** max(gap - 1, 0))
        counts.update([("gap", gap), ("from", pair[0])])
        pairs.add(pair)
    return total + by_symbol.max() + by_gap.max()


def draw_partition(sample, seed):
    return relabel_partition(np.random.default_rng(seed).integers(3, size=sample.symbol_count))


@pytest.mark.parametrize("seed", range(4))
def test_scores_match_the_reference_implementations(seed):
    sample = create_sample((3, 4), 500, seed)
    partition = draw_partition(sample, seed)
    groups = [partition == source for source in range(partition.max() + 1)]
    gains = OrderScorer(sample, markov=False).compute_gains(partition)
    assert gains == pytest.approx([compute_reference_gain(sample, is_kept) for is_kept in groups], abs=0.25)
    assert TimeScorer(sample).score(partition) == pytest.approx(
        sum(compute_reference_time_score(sample, is_kept) for is_kept in groups)
    )


@pytest.mark.parametrize("kind", ["independent", "markov", "timed"])
@pytest.mark.parametrize("seed", range(4))
def test_the_odds_of_a_move_equal_the_change_in_score(kind, seed):
    sample = create_sample((3, 4), 500, seed)
    partition, all_symbols = draw_partition(sample, seed), np.ones(sample.symbol_count, bool)
    scorer = TimeScorer(sample) if kind == "timed" else OrderScorer(sample, markov=kind == "markov")

    def compute_switch_gains(candidate):
        return compute_log_bayes_factors(
            count_transitions(sample, candidate, all_symbols), np.bincount(candidate, sample.frequency)
        )

    def score(candidate):
        if kind != "markov":
            return scorer.score(candidate)
        return OrderScorer(sample, markov=False).score(candidate) + compute_switch_gains(candidate)[concentration_index]

    concentration_index = min(
        compute_switch_gains(partition).argmax(), np.abs(CONCENTRATIONS - MAX_SWITCH_CONCENTRATION).argmin()
    )
    blocks = relabel_partition(partition * 2 + np.arange(sample.symbol_count) % 2)
    odds = np.zeros((blocks.max() + 1, partition.max() + 1))
    after, _ = scorer.move_blocks(partition, blocks, np.arange(len(odds)), odds)
    assert np.array_equal(after, partition)
    for block, source in np.ndindex(odds.shape):
        merged, separate = (
            score(relabel_partition(np.where(blocks == block, target, partition))) for target in (source, 9)
        )
        assert odds[block, source] == pytest.approx(merged - separate, abs=0.01)


@pytest.mark.parametrize("switch", ["independent", "markov", "bursty"])
def test_the_search_finds_the_best_of_all_partitions(switch):
    sample = create_sample((3, 3), 400, 5, switch)
    scorer = OrderScorer(sample, markov=True)
    partitions = {tuple(relabel_partition(np.array(labels))) for labels in product(*map(range, range(1, 7)))}
    assert len(partitions) == 203
    best = max(scorer.score(np.array(partition)) for partition in partitions)
    assert scorer.score(search_by_order(scorer, [], np.random.default_rng(0))) == pytest.approx(best)


def test_the_sparse_scorer_matches_the_dense_one():
    sample = create_sample((3, 4), 500, 0)
    partition = draw_partition(sample, 0)
    expected = OrderScorer(sample, markov=True).score(partition)
    assert SparseScorer(sample, markov=True).score(partition) == pytest.approx(expected, abs=1)


def test_cooccurrence_deviances_match_a_direct_count():
    sample = create_sample((3, 4), 2_000, 0)
    counts, last = np.zeros((7, 7)), np.full(7, -99)
    for index, code in enumerate(sample.events):
        counts[index - last <= 3, code] += 1
        last[code] = index
    np.fill_diagonal(counts, 0)
    mean = np.outer(counts.sum(axis=1) / (sample.event_count - sample.frequency), sample.frequency)
    deviances = counts * np.log(np.maximum(counts, 1) / mean) - counts + mean
    deviances *= (deviances > 3) & (counts >= 2)
    assert deviances.any()
    assert build_cooccurrence_graph(sample, 3).toarray() == pytest.approx(np.maximum(deviances, deviances.T))


@pytest.mark.parametrize("seed", range(3))
def test_communities_are_a_local_optimum_of_the_reference_score(seed):
    rng = np.random.default_rng(seed)
    edges, words = rng.exponential(2, (12, 12)) * (rng.random((12, 12)) < 0.15), rng.random((12, 6)) < 0.4
    edges, words = edges + edges.T + np.eye(12), np.column_stack([words, np.ones(12)])
    graph = SymbolGraph(csr_array(edges), csr_array(words), prior_weight=0.5)

    def score(partition):
        total, prior = 0, 100 * words.sum(axis=0) / words.sum()
        for members in partition == np.unique(partition)[:, None]:
            total += edges[members][:, members].sum() / 2 * log(1 + 10 * edges.sum() / edges[members].sum())
            total += (gammaln(prior + words[members].sum(axis=0)) - gammaln(prior)).sum()
            total += lgamma(100) - lgamma(100 + words[members].sum()) + 0.5 * lgamma(members.sum())
        return total

    partition = graph.find_communities(rng)
    confidence = graph.compute_confidence(partition, partition)
    assert partition.max() > 0
    for symbol in range(12):
        targets = [*np.unique(np.delete(partition, symbol)), 99]
        scores = np.array([score(np.where(np.arange(12) == symbol, target, partition)) for target in targets])
        assert scores.max() == pytest.approx(score(partition))
        assert confidence[symbol] == pytest.approx(1 / np.exp(scores - score(partition)).sum(), abs=1e-4)
