from dataclasses import replace

import numpy as np
import pytest

import unbraid as ub
from unbraid._chain import search
from unbraid._stats import class_scores
from unbraid._stats.class_scores import TopClasses


@pytest.fixture(scope="module")
def events():
    """Order 2 after three symbols of 20, and order 1 after the rest."""
    rng = np.random.default_rng(0)
    classes = [[(old, new)] for old in range(20) for new in range(3)] + [[(new,)] for new in range(3, 20)]
    rows = rng.dirichlet(np.full(20, 0.3), len(classes))
    return ub.Chain.from_classes(classes, rows, range(20)).sample(100_000, 1)


def get_best_score(chain):
    return max(chain.selection.scores.values())


@pytest.mark.parametrize(
    ("ranking_config", "config"),
    [
        ({"max_exhaustive_cost": 0}, {}),
        ({"max_exhaustive_cost": 0, "max_unranked_classes": 1}, {}),
        ({"max_exhaustive_cost": 0, "candidates_per_symbol": 30, "gather_cost": 0}, {}),
        ({}, {"max_full_cost": 0}),
    ],
)
def test_the_approximations_for_many_classes_find_as_good_a_model(events, ranking_config, config, monkeypatch):
    exact = ub.fit(events, max_order=3)
    monkeypatch.setattr(class_scores, "CONFIG", replace(class_scores.CONFIG, **ranking_config))
    monkeypatch.setattr(search, "CONFIG", replace(search.CONFIG, **config))
    approximate = ub.fit(events, max_order=3)
    assert approximate.order == exact.order == 2
    assert abs(approximate.n_classes - exact.n_classes) <= 2
    assert get_best_score(approximate) == pytest.approx(get_best_score(exact), rel=2e-4)


def test_lazy_assignment_ranks_less_than_half_of_the_nodes(events, monkeypatch):
    row_counts, add_classes = [], TopClasses.add_classes

    def count_ranked_rows(self, table, rows, log_table):
        row_counts[-1] += len(rows)
        return add_classes(self, table, rows, log_table)

    monkeypatch.setattr(TopClasses, "add_classes", count_ranked_rows)
    for limit in 1 << 40, 0:
        row_counts.append(0)
        monkeypatch.setattr(search, "CONFIG", replace(search.CONFIG, max_full_cost=limit))
        ub.fit(events, max_order=3)
    assert row_counts[1] < row_counts[0] / 2


@pytest.mark.parametrize(("class_count", "is_clustered"), [(900, False), (450, True), (3, True)])
def test_a_large_tree_is_clustered_only_if_a_sample_of_its_leaves_shares_classes(
    class_count, is_clustered, monkeypatch
):
    rng, clustered_orders, cluster_leaves = np.random.default_rng(0), set(), search._OrderSearch._cluster_leaves
    classes = [
        [divmod(int(index), 30) for index in members] for members in rng.permutation(900).reshape(class_count, -1)
    ]
    truth = ub.Chain.from_classes(classes, rng.dirichlet(np.full(30, 0.3), class_count), range(30))

    def record_order(self, *arguments):
        clustered_orders.add(self.order)
        return cluster_leaves(self, *arguments)

    monkeypatch.setattr(search._OrderSearch, "_cluster_leaves", record_order)
    monkeypatch.setattr(search, "CONFIG", replace(search.CONFIG, sample_leaf_count=200))
    chain = ub.fit(truth.sample(150_000), max_order=3)
    assert (chain.order, 2 in clustered_orders) == (2, is_clustered)
    assert chain.n_classes == pytest.approx(class_count, rel=0.05)
