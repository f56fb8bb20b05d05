"""The published method, against naive reference implementations."""

from collections import defaultdict
from itertools import combinations, product
from math import log

import numpy as np
import pytest
from scipy.cluster.hierarchy import is_valid_linkage
from scipy.special import xlogy

from benchmarks.fit import MODEL_1, MODEL_2
from unbraid import Chain, fit


def count_contexts(codes, order, symbol_count, skip=0):
    counts = defaultdict(lambda: np.zeros(symbol_count))
    for index in range(max(order, skip), len(codes)):
        counts[tuple(codes[index - order : index])][codes[index]] += 1
    return dict(counts)


def compute_likelihood(counts, members):
    row = sum(counts[context] for context in members)
    return xlogy(row, row / row.sum()).sum()


def merge_naively(counts, n, threshold):
    classes, heights = [[context] for context in counts], []
    while len(classes) > 1:
        d, a, b = min(
            (
                (compute_likelihood(counts, a) + compute_likelihood(counts, b) - compute_likelihood(counts, a + b))
                / log(n),
                a,
                b,
            )
            for a, b in combinations(classes, 2)
        )
        if d >= threshold:
            break
        classes, heights = [item for item in classes if item not in (a, b)] + [a + b], [*heights, d]
    return sorted(map(sorted, classes)), heights


def iter_partitions(items):
    if not items:
        yield []
        return
    for rest in iter_partitions(items[1:]):
        yield [items[:1], *rest]
        for index in range(len(rest)):
            yield [*rest[:index], items[:1] + rest[index], *rest[index + 1 :]]


@pytest.mark.parametrize("seed", range(3))
def test_merging_takes_the_closest_pair_first_and_the_dendrogram_has_the_same_merges(seed):
    codes = MODEL_2.sample(3000, seed).codes.tolist()
    classes, heights = merge_naively(count_contexts(codes, 4, 2), 3000, 0.5)
    chain = fit(codes, order=4, criterion="bic")
    assert sorted(chain.classes) == classes
    assert chain.order_scores == {4: pytest.approx(chain.bic)}
    dendrogram = chain.dendrogram()
    assert is_valid_linkage(dendrogram.linkage)
    assert dendrogram.linkage[: dendrogram.cut, 2] == pytest.approx(heights, abs=1e-9)
    nearest = min(chain.distance(a, b) for a, b in combinations(range(chain.n_classes), 2))
    assert dendrogram.linkage[dendrogram.cut, 2] == pytest.approx(nearest)
    assert nearest >= dendrogram.threshold == 0.5


@pytest.mark.parametrize("seed", range(3))
def test_the_exact_search_finds_the_best_of_all_partitions(seed):
    codes = MODEL_2.sample(600, seed).codes.tolist()
    counts = count_contexts(codes, 3, 2)
    scores = {
        members: compute_likelihood(counts, members) - log(600) / 2
        for n in range(1, 9)
        for members in combinations(counts, n)
    }
    best = max(sum(scores[tuple(members)] for members in item) for item in iter_partitions(list(counts)))
    assert fit(codes, order=3, criterion="bic", exact=True).bic == pytest.approx(best)


@pytest.mark.parametrize("seed", range(3))
def test_the_bic_tree_is_the_best_of_all_trees(seed):
    codes = MODEL_1.sample(3000, seed).codes.tolist()
    counts = {suffix: row for depth in range(5) for suffix, row in count_contexts(codes, depth, 3, skip=4).items()}

    def find_best_tree(suffix):
        as_leaf = compute_likelihood(counts, [suffix]) - log(3000), [suffix]
        children = [find_best_tree((code, *suffix)) for code in range(3) if (code, *suffix) in counts]
        as_subtree = sum(score for score, _ in children), [leaf for _, leaves in children for leaf in leaves]
        return as_subtree if children and as_subtree[0] > as_leaf[0] else as_leaf

    chain = fit(codes, max_order=4, structure="tree", criterion="bic")
    assert sorted(suffix for [suffix] in chain.suffixes) == sorted(find_best_tree(())[1])
    assert chain.order_scores[4] == pytest.approx(find_best_tree(())[0])


def test_a_tree_is_a_partition():
    chain = Chain.from_classes([["0"], ["01"], ["011"], ["111"]], [[0.5, 0.5]] * 4, "01")
    texts = [["".join(context) for context in members] for members in chain.classes]
    assert texts == [["000", "010", "100", "110"], ["001", "101"], ["011"], ["111"]]


def test_merging_may_start_from_a_tree_or_from_given_classes():
    events = MODEL_1.sample(30_000)
    tree = fit(events, structure="tree")
    for start in "tree", tree, [[context] for context in product(range(3), repeat=3)]:
        assert sorted(fit(events, criterion="bic", start=start).classes) == sorted(MODEL_1.classes)
