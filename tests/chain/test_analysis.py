"""The analysis of chains, against dense linear algebra over all contexts, simulation and published values."""

from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.sparse import csr_array

import unbraid as ub
from benchmarks.fit import MODEL_1, MODEL_2
from benchmarks.toolkit import compare_reference_values, generate_sparse_matrix
from unbraid._chain import transition_graph

CASES = [list("abc")] * 30 + [list("abd")] * 10 + [list("abbc")] * 10


def generate_chain(seed):
    """Cycle through fixed and fitted chains whose trees are full, pruned, or lack contexts."""
    rng = np.random.default_rng(seed)
    if seed < 2:
        return [MODEL_1, MODEL_2][seed]
    if seed < 4:
        return ub.fit(MODEL_1.sample(4000, seed), max_order=3)
    data = rng.integers(0, 3, (6, 5)).tolist() if seed % 2 else [MODEL_2.sample(150, seed).codes.tolist()]
    return ub.fit(data, order=seed % 4, structure=["full", "tree", "partition"][seed % 3], prior=0.5)


def build_context_matrix(chain):
    """Return the dense transition matrix over all contexts, and each context's last symbol."""
    size = len(chain.symbols)
    contexts = list(product(chain.symbols, repeat=max(chain.order, 1)))
    matrix, table = np.zeros((len(contexts),) * 2), np.broadcast_to(chain.table(), (len(contexts), size))
    for row, code in product(range(len(contexts)), range(size)):
        matrix[row, (row * size + code) % len(contexts)] = table[row, code]
    return matrix, np.arange(len(contexts)) % size


@pytest.mark.parametrize("seed", range(12))
def test_long_run_values_and_passage_times_match_the_dense_chain_of_contexts(seed, monkeypatch):
    monkeypatch.setitem(vars(transition_graph.CONFIG), "max_unshared_transitions", seed % 2 << 16)
    chain = generate_chain(seed)
    matrix, last = build_context_matrix(chain)
    stationary = np.linalg.matrix_power(matrix, 1 << 12)[0]
    assert chain.stationary == pytest.approx(np.bincount(last, stationary))
    entropies = -(matrix * np.log2(np.where(matrix > 0, matrix, 1))).sum(axis=1)
    assert chain.entropy_rate == pytest.approx(stationary @ entropies)
    for target, actual in enumerate(chain.compute_first_passage_times().T):
        times, is_other = np.zeros(len(matrix)), last != target
        times[is_other] = np.linalg.inv(np.eye(is_other.sum()) - matrix[is_other][:, is_other]).sum(axis=1)
        assert actual == pytest.approx(np.bincount(last, stationary * times) / chain.stationary)
    assert (chain.period, chain.find_communicating_classes()) == (1, [chain.symbols])


@pytest.mark.parametrize("seed", range(12))
def test_a_forecast_is_the_sum_over_all_paths(seed, monkeypatch):
    monkeypatch.setitem(vars(transition_graph.CONFIG), "max_dense_size", seed // 2 % 2 << 8)
    chain = generate_chain(seed)
    for history in [], [1], [0, None, 1], [0, 1, 1, 0, 0]:
        expected = sum(
            chain.predict(history)[a] * chain.predict([*history, a])[b] * pd.Series(chain.predict([*history, a, b]))
            for a, b in product(chain.symbols, repeat=2)
        )
        assert chain.predict(history, steps=3) == pytest.approx(expected.to_dict())
    assert list(chain.predict([1], steps=10**6).values()) == pytest.approx(chain.stationary)


def test_passage_times_match_simulation_above_order_one():
    codes = MODEL_1.sample(300_000).codes
    hits = np.flatnonzero(codes == 0)
    starts = np.arange(hits[-1])
    delays = hits[np.searchsorted(hits, starts)] - starts
    simulated = np.bincount(codes[starts], delays) / np.bincount(codes[starts])
    assert MODEL_1.compute_first_passage_times(0) == pytest.approx(simulated, rel=0.02)


@pytest.mark.parametrize("kind", ["random", "line", "grid"])
@pytest.mark.parametrize("config", [{}, {"max_banded_cost": 0}, {"max_banded_cost": 0, "max_krylov_iterations": 1}])
def test_every_sparse_solver_matches_a_dense_solve(kind, config, monkeypatch):
    for name, value in config.items():
        monkeypatch.setitem(vars(transition_graph.CONFIG), name, value)
    matrix = generate_sparse_matrix(kind, 289, np.random.default_rng(0))
    chain, dense = ub.Chain.from_matrix(matrix, range(289)), matrix.toarray()
    expected = np.linalg.solve(np.eye(288) - dense[1:, 1:], np.ones(288))
    assert chain.compute_first_passage_times(0) == pytest.approx([0, *expected], rel=1e-7)
    assert chain.stationary @ dense == pytest.approx(chain.stationary, abs=1e-11)
    if kind == "random":
        assert chain.compute_first_passage_times()[1:, 0] == pytest.approx(expected)


def test_a_strong_drift_does_not_overflow_the_stationary_distribution():
    matrix = np.diag(np.full(1999, 0.9), 1) + np.diag(np.full(1999, 0.1), -1)
    matrix[0, 0], matrix[-1, -1] = 0.1, 0.9
    assert ub.Chain.from_matrix(matrix, range(2000)).stationary[-2:] == pytest.approx([8 / 81, 8 / 9])


def test_gamblers_ruin():
    matrix = np.diag([0, 0.5, 0.5, 0.5], 1) + np.diag([0.5, 0.5, 0.5, 0], -1) + np.diag([1, 0, 0, 0, 1])
    chain = ub.Chain.from_matrix(matrix, range(5))
    assert chain.compute_absorption_probabilities()[:, 4] == pytest.approx(np.arange(5) / 4)
    assert chain.compute_first_passage_times([0, 4]) == pytest.approx([0, 3, 4, 3, 0])
    assert chain.compute_first_passage_times()[:, 4].tolist() == [np.inf] * 4 + [0]
    assert chain.find_communicating_classes() == [[0], [1, 2, 3], [4]]
    assert chain.find_communicating_classes(closed_only=True) == [[0], [4]]
    games = chain.sample_sequences(4000, start=1).sequences()
    assert (len(games), {game[0] for game in games}, {game[-1] for game in games}) == (4000, {1}, {0, 4})
    assert np.mean([game[-1] == 4 for game in games]) == pytest.approx(0.25, abs=0.025)
    assert np.mean([len(game) - 1 for game in games]) == pytest.approx(3, rel=0.06)


def test_period_counts_contexts_and_every_closed_class():
    assert ub.fit(list("aab" * 30), order=2, structure="full", prior=0).period == 3
    assert ub.fit(list("aab" * 30), order=1, structure="full", prior=0).period == 1
    assert ub.Chain.from_matrix(np.eye(5)[[1, 0, 3, 4, 2]], "abcde").period == 6


def test_stationary_is_that_of_the_matrix_and_not_of_the_data():
    chain = ub.fit([list("sssswwww")] * 20 + [list("wwwwwwsw")], order=1)
    assert chain.stationary @ chain.matrix == pytest.approx(chain.stationary)
    assert chain.class_shares == pytest.approx(chain.stationary)
    assert chain.stationary[0] < 0.1 < 0.4 < chain.marginal[0]


def test_a_chain_that_is_too_large_for_analysis_gets_a_simulated_stationary_distribution(monkeypatch):
    exact = generate_chain(2).stationary
    monkeypatch.setitem(vars(transition_graph.CONFIG), "max_transitions", 3)
    monkeypatch.setitem(vars(transition_graph.CONFIG), "stationary_sample_size", 100_000)
    assert generate_chain(2).stationary == pytest.approx(exact, abs=0.01)
    with pytest.raises(ub.InputError, match="lower max_order"):
        generate_chain(2).compute_first_passage_times(0)


def test_a_terminal_symbol_ends_predictions_samples_and_paths():
    chain = ub.fit(CASES)
    assert chain.terminal_symbols == ["c", "d"]
    assert chain.predict(list("abc"))[None] > 0.97
    assert None not in chain.predict(["a"])
    assert chain.predict(["a"], steps=6)[None] > 0.95
    for events in chain.sample(500), chain.sample_sequences(150, length=9):
        assert not {"c", "d"} & {symbol for sequence in events.sequences() for symbol in sequence[:-1]}
    assert len(chain.sample(500)) == 500
    assert ub.fit(CASES, prior=0).predict(list("abd")) == {**dict.fromkeys("abcd", 0), None: 1}
    assert ub.fit(CASES, order=1, prior=0).compute_absorption_probabilities()[0] == pytest.approx([0, 0, 0.8, 0.2])


def test_a_rare_symbol_that_ends_a_sequence_by_chance_is_not_terminal():
    data = [*np.random.default_rng(0).integers(0, 3, (60, 5)).tolist(), [0, 1, 9]]
    assert ub.fit(data).terminal_symbols == []


def test_sampled_sequences_end_as_the_data_did():
    chain = ub.fit([*CASES, *[list("ab")] * 50], order=1, prior=0)
    last = pd.Series([sequence[-1] for sequence in chain.sample_sequences(4000).sequences()])
    expected = chain.compute_absorption_probabilities(include_ends=True)[0]
    assert expected == pytest.approx([0, 0.5, 0.4, 0.1])
    assert last.value_counts(normalize=True)[list("bcd")].tolist() == pytest.approx(expected[1:], abs=0.03)
    exact = ub.fit([list("aba")] * 9, order=2, structure="full", prior=0)
    assert [exact.predict_end(list(history)) for history in ("a", "ab", "aba")] == [0, 0, 1]
    assert exact.sample_sequences(20).sequences() == [list("aba")] * 20
    assert np.diff(MODEL_1.sample_sequences(3, length=5000).offsets).tolist() == [5000] * 3


def test_sequence_scores_are_log_likelihoods():
    chain = ub.Chain.from_matrix([[0.5, 0.5], [1, 0]], "ab")
    assert np.exp(chain.score_sequences([list("aab"), list("bb"), ["b"]])) == pytest.approx([1 / 6, 0, 1 / 3])


def test_rows_follow_the_symbols_at_order_one():
    truth = ub.Chain.from_matrix([[0.1, 0.1, 0.8], [0.6, 0.1, 0.3], [0.05, 0.25, 0.7]], "abc")
    chain = ub.fit(truth.sample(5000))
    assert chain.patterns == [["a"], ["b"], ["c"]]
    frame = chain.to_frame()
    assert frame.select("from", "to").rows() == list(product("abc", repeat=2))
    for name, expected in zip(
        ["count", "probability", "lower", "upper"], [chain.counts, chain.matrix, *chain.intervals()], strict=True
    ):
        assert frame[name].to_numpy() == pytest.approx(expected.ravel())
    assert frame["estimate"].to_numpy() == pytest.approx((chain.counts / chain.counts.sum(1, keepdims=True)).ravel())


def test_the_frame_has_a_pattern_for_each_leaf_above_order_one():
    frame = ub.fit(MODEL_1.sample(20_000)).to_frame()
    assert frame["from"].unique(maintain_order=True).to_list() == ["*0", "002", "*1", "102", "*12", "202", "*22"]
    assert MODEL_1.to_frame().filter(pl.col("from") == "102")["probability"].to_list() == [0.1, 0.4, 0.5]


def test_a_data_frame_is_matched_by_its_labels():
    frame = pd.DataFrame([[0.1, 0.9], [0.7, 0.3]], index=["wet", "dry"], columns=["dry", "wet"])
    labelled = pl.DataFrame({"": ["wet", "dry"], "dry": [0.1, 0.7], "wet": [0.9, 0.3]})
    for matrix, symbols in product([frame, labelled], [None, ["dry", "wet"], ["wet", "dry"]]):
        assert ub.Chain.from_matrix(matrix, symbols).predict(["wet"]) == {"dry": 0.1, "wet": 0.9}
    assert ub.Chain.from_matrix(pd.DataFrame(np.eye(2)[::-1]), "xy").predict(["x"])["y"] == 1
    with pytest.raises(ub.InputError, match="label 'wet'"):
        ub.Chain.from_matrix(frame, ["dry", "damp"])


def test_count_matrices_and_large_sparse_matrices_round_trip(tmp_path):
    counted = ub.Chain.from_counts([[2, 6, 2], [1, 0, 3], [0, 0, 0]], "abc")
    assert counted.matrix[:2].tolist() == [[0.2, 0.6, 0.2], [0.25, 0, 0.75]]
    assert (counted.terminal_symbols, counted.counts.sum()) == (["c"], 14)
    cycle = ub.Chain.from_matrix(csr_array(np.roll(np.eye(400), 1, axis=1)), range(400))
    for chain in counted, cycle:
        chain.save(tmp_path / "chain.json")
        assert (tmp_path / "chain.json").stat().st_size < 10_000
        assert ub.load(tmp_path / "chain.json").matrix.tolist() == chain.matrix.tolist()


@pytest.mark.parametrize("options", [{}, {"order": 2, "structure": "full"}, {"classes": [["*"], ["1"]]}])
def test_integer_weights_repeat_sequences(options):
    data = [[*sequence[:9], None, *sequence[9:]] for sequence in MODEL_1.sample_sequences(30, length=99).sequences()]
    weights = np.arange(30) % 4
    weighted = ub.fit(data, weights=weights, **options)
    repeated = ub.fit(
        [sequence for sequence, weight in zip(data, weights, strict=True) for _ in range(weight)], **options
    )
    assert (weighted.ngram_counts, weighted.patterns) == (repeated.ngram_counts, repeated.patterns)


def test_fractional_weights_are_kept_exactly_and_may_be_a_column():
    frame = pl.DataFrame({"id": [1, 2, 1, 2], "event": list("aaab"), "weight": [0.3, 0.9, 0.3, 0.9]})
    chain = ub.fit(ub.read(frame, event="event", case="id"), order=1, structure="full", prior=0, weights="weight")
    assert chain.matrix[0] == pytest.approx([0.25, 0.75])
    assert ub.fit(MODEL_1.sample_sequences(60, length=900), weights=[0.3] * 60).patterns == MODEL_1.patterns


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MODEL_1.predict([0, 7]), "history has 7"),
        (lambda: MODEL_1.predict([0], steps=0), "steps must be"),
        (lambda: MODEL_1.compute_first_passage_times("x"), "target has 'x'"),
        (lambda: MODEL_1.sample_sequences(5), "Pass a length"),
        (lambda: MODEL_1.compute_absorption_probabilities(include_ends=True), "several sequences"),
        (lambda: ub.Chain.from_matrix(np.eye(2)), "no labels"),
        (lambda: ub.Chain.from_counts([[1, -1], [0, 1]], "ab"), "not -1"),
        (lambda: ub.fit(CASES, weights=[1, 2]), "each of the 50 sequences"),
        (lambda: ub.fit(CASES, weights=[0] * 50), "not all 0"),
        (lambda: ub.fit(CASES, weights=[np.nan] * 50), "no value at index 0"),
    ],
)
def test_invalid_arguments_are_named(call, message):
    with pytest.raises(ub.InputError, match=message):
        call()


def test_published_reference_values_are_reproduced(real_data):
    assert [figure for figure in compare_reference_values(real_data) if not figure.holds] == []


def test_reducible_chains_match_the_limits_of_their_matrix_powers():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        matrix = rng.random((6, 6)) * (rng.random((6, 6)) < 0.2) + 0.1 * np.eye(6)[rng.integers(6, size=6)]
        matrix /= matrix.sum(axis=1, keepdims=True)
        chain = ub.Chain.from_matrix(matrix, range(6))
        for target, actual in enumerate(chain.compute_first_passage_times().T):
            is_other = np.arange(6) != target
            power, times = matrix * np.outer(is_other, is_other), is_other.astype(float)
            for _ in range(40):
                times, power = times + power @ times, power @ power
            assert actual == pytest.approx(np.where(times > 1e7, np.inf, times))


def test_absorption_above_order_one_is_that_of_the_occurrences_in_the_data():
    orders = [["cart", "pay", "paid"]] * 60 + [["cart", "pay", "cart", "left"]] * 20 + [["cart", "left"]] * 20
    chain = ub.fit(orders, order=2, prior=0)
    assert chain.compute_absorption_probabilities()[0] == pytest.approx([0, 60 / 120, 60 / 120, 0])
    assert chain.compute_first_passage_times(["left", "paid"])[0] == pytest.approx((120 + 80 + 20) / 120)


def test_maximum_likelihood_also_holds_at_the_start_of_a_sequence():
    data = [list("aba"), list("bac")]
    assert np.exp(ub.fit(data * 3, order=2, structure="full", prior=0).score_sequences(data)) == pytest.approx(0.5)


def test_a_symbol_that_an_absorbing_context_excludes_is_transient():
    chain = ub.Chain.from_classes([["00"], ["*1", "10"]], [[1, 0], [0.5, 0.5]], [0, 1])
    assert (chain.find_communicating_classes(), chain.find_communicating_classes(closed_only=True)) == (
        [[0], [1]],
        [[0]],
    )


def test_an_empty_row_of_counts_is_terminal_after_a_single_transition():
    assert ub.Chain.from_counts([[3, 1], [0, 0]], "ab").terminal_symbols == ["b"]


def test_a_distant_forecast_sums_to_one():
    assert sum(MODEL_1.predict([0], steps=10**15).values()) == pytest.approx(1, abs=1e-12)


def test_smoothing_does_not_hide_absorbing_symbols():
    chain = ub.fit([list("aaaaabbbbb"), list("aaaccccccc"), list("aabbbbbbbb")] * 20, order=1)
    assert chain.compute_absorption_probabilities()[0] == pytest.approx([0, 2 / 3, 1 / 3])
