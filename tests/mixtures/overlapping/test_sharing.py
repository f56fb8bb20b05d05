from pathlib import Path

import numpy as np
import pytest

import unbraid as ub
from benchmarks import streams
from benchmarks.shared_streams import generate_mostly_disjoint
from unbraid.io import as_events
from unbraid.mixtures.overlapping.sharing import detect_shared_symbols


@pytest.mark.parametrize("initial_sources", [[0, 1], [3, 4]])
def test_shared_symbols_are_named_whether_they_were_grouped_or_singletons(initial_sources):
    events = as_events(generate_mostly_disjoint(3, 6, 2, 4_000, 0, concentration=0.3)[1])
    hint = detect_shared_symbols(events, np.array([*initial_sources, *np.repeat([0, 1, 2], 6)]))
    assert hint.symbols == (0, 1)
    assert hint.bits_saved > 0.05


@pytest.mark.parametrize("switch", ["independent", "markov", "bursty"])
def test_disjoint_sources_raise_no_hint(switch):
    for seed in range(10):
        stream, groups = streams.generate_mixture((4, 5, 6), 3_000, seed, switch=switch, rows=streams.draw_sparse_rows)
        events, source_by_symbol = as_events(stream), {s: n for n, group in enumerate(groups) for s in group}
        assert detect_shared_symbols(events, np.array([source_by_symbol[symbol] for symbol in events.symbols])) is None


def test_the_halves_of_one_chain_raise_no_hint():
    stream = streams.sample_chain(
        streams.draw_sparse_rows(12, np.random.default_rng(0)), 4_000, np.random.default_rng(1)
    )
    assert detect_shared_symbols(as_events(stream), np.arange(12) // 6) is None


def test_split_names_the_symbols_that_workers_share():
    hint = ub.split(Path(__file__).parents[3] / "examples" / "workers.csv").finding.sharing
    assert hint.symbols == ("ok", "retry")


def test_runs_that_overlap_beside_a_timer_raise_no_hint():
    assert ub.split(Path(__file__).parents[3] / "examples" / "site.log").finding.sharing is None
