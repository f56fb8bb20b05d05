from collections import Counter
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import unbraid as ub
from benchmarks.session_logs import generate_workflow
from benchmarks.sessions import CASE_LOGS, read_compressed_lines, score_case_log
from unbraid._sessions.boundaries import compute_imbalance, rank_balanced_events
from unbraid._sessions.data import find_predecessors

CLICKS = Path(__file__).parents[2] / "examples" / "clicks.csv"


@pytest.fixture(scope="module")
def clicks():
    return pl.read_csv(CLICKS).rename({"page": "event"}).head(1000)


@pytest.fixture(scope="module")
def found(clicks):
    return ub.sessions(clicks)


def test_visits_are_recovered_and_the_confidence_is_calibrated(clicks, found):
    result = found.accuracy(clicks["visit"])
    assert result.links > 0.7
    assert result.flow > 0.93
    assert result.sure_right > 0.93
    assert found.expected_accuracy == pytest.approx(result.links, abs=0.06)
    assert found.n_sessions == pytest.approx(result.true_sessions, rel=0.05)


@pytest.mark.parametrize("times", [None, "row numbers"])
def test_without_times_the_log_does_not_collapse_into_one_session(times):
    log = generate_workflow(0, rows=2000)
    result = ub.sessions(log["event"], times=times and np.arange(len(log))).accuracy(log["case"])
    assert result.links > 2 * result.previous_row
    assert result.sessions == pytest.approx(result.true_sessions, rel=0.2)


@pytest.mark.parametrize("seed", [0, 2])
def test_several_start_symbols_that_also_recur_give_the_right_count(seed):
    log = generate_workflow(seed, start_count=3)
    assert ub.sessions(log["event"]).n_sessions == pytest.approx(log["case"].n_unique(), rel=0.2)


@pytest.mark.parametrize("columns", [["time", "event", "visit"], ["event", "visit"]])
def test_cases_that_were_read_have_no_effect(clicks, columns):
    log = clicks.head(300).with_columns(pl.col("time").str.head(19)).select(columns)
    with_cases, without = ub.sessions(ub.read(log, case="visit")), ub.sessions(log.drop("visit"))
    assert np.array_equal(with_cases.labels, without.labels)
    assert np.array_equal(with_cases.confidence, without.confidence)
    assert with_cases.model.reading.case is None


def test_results_are_in_input_order(clicks, found):
    order = np.random.default_rng(0).permutation(len(clicks))
    assert np.array_equal(ub.sessions(clicks[order]).labels, found.labels[order])


def test_known_ids_help_and_are_never_contradicted(clicks, found):
    informed = ub.sessions(clicks, known="login")
    assert informed.accuracy(clicks["visit"]).links > found.accuracy(clicks["visit"]).links
    assert all(login in (None, name) for login, name in zip(clicks["login"], informed.ids, strict=True))
    assert len(set(informed.ids)) == informed.n_sessions


@pytest.mark.parametrize("seed", range(3))
def test_even_random_ids_are_kept(clicks, seed):
    rng = np.random.default_rng(seed)
    known = np.where(rng.random(200) < 0.4, rng.integers(12, size=200), -1)
    labels = ub.sessions(clicks.head(200), known=known, max_gap=5, starts="home").labels[known >= 0]
    assert np.array_equal(labels[:, None] == labels, known[known >= 0][:, None] == known[known >= 0])


def test_an_informative_column_is_used_and_useless_ones_are_not(clicks, found):
    n = len(clicks)
    useless = {"coin": np.random.default_rng(0).integers(2, size=n), "row": np.arange(n), "page": clicks["event"]}
    ignored = ub.sessions(clicks, evidence={**useless, "same": ["x"] * n, "empty": [None] * n})
    assert not any(ignored.model.evidence.values())
    assert ignored.accuracy(clicks["visit"]).links > found.accuracy(clicks["visit"]).links - 0.02
    informed = ub.sessions(clicks, evidence="address")
    assert informed.model.evidence["address"] > 0.95
    assert informed.accuracy(clicks["visit"]).links > 0.95


def test_a_column_that_follows_the_clock_is_ignored():
    log = generate_workflow(0, rows=800)
    assert ub.sessions(log, evidence={"hour": log["time"] // 3600}).model.evidence == {"hour": 0}


def test_starts_ends_and_max_gap_are_obeyed():
    log = generate_workflow(1, rows=1000)
    paths = ub.sessions(log, starts=0, ends=[9]).sequences()
    assert {(path[0], path[-1]) for path in paths} == {(0, 9)}
    before, times = ub.sessions(log, max_gap=timedelta(minutes=1)).predecessors, log["time"].to_numpy()
    assert 50 < (times - times[before])[before >= 0].max() <= 60


def test_sessions_do_not_cross_separate_streams():
    labels = ub.sessions([list("abcab"), list("cabc")] * 20).labels
    streams = np.repeat(np.arange(40), [5, 4] * 20)
    assert len(set(zip(labels, streams, strict=True))) == len(set(labels))


@pytest.mark.parametrize("symbols", [["a"], ["a", "a"], ["a", None, "b"], list("abc"), ["a"] * 50])
@pytest.mark.parametrize("timed", [False, True])
def test_tiny_logs_and_empty_rows(symbols, timed):
    tiny = ub.sessions(symbols, times=np.arange(len(symbols)) ** 2 if timed else None)
    assert [label < 0 for label in tiny.labels] == [symbol is None for symbol in symbols]
    assert ((tiny.confidence >= 0) & (tiny.confidence <= 1)).all()
    assert len(tiny.model.label(symbols)) == len(symbols)
    assert len(tiny.sample(7)) == 7


def test_the_summaries_of_known_sessions():
    result = ub.sessions(list("aabcb"), times=[0, 1, 4, 6, 9], known=list("xyxxy"))
    assert result.labels.tolist() == [0, 1, 0, 0, 1]
    assert result.predecessors.tolist() == [-1, -1, 0, 2, 1]
    assert result.open_sessions.tolist() == [1, 2, 2, 2, 1]
    assert result.paths() == [(("a", "b", "c"), 1), (("a", "b"), 1)]
    assert result.transitions().row(0) == ("a", "b", 2, 1.0, 6.0)
    assert result.accuracy(list("xyyyx"))[:2] == (0.6, 1.0)
    assert (result.accuracy(list("xyxxy")).exact, result.accuracy(list("xyxzy")).exact) == (1, 0.4)


def test_ranked_paths_equal_the_counts_of_the_sequences(found):
    expected = Counter(map(tuple, found.sequences())).most_common()
    assert found.paths() == expected
    assert (list(found.rank_paths()[2:5]), len(found.rank_paths())) == (expected[2:5], len(expected))


def test_a_process_trained_on_ids_labels_a_new_log(clicks):
    process, later = ub.Process.fit(ub.read(clicks, case="visit")), pl.read_csv(CLICKS).rename({"page": "event"})[1000:]
    assert process.predict(["search"])["results"] > 0.95
    assert process.sessions(later).accuracy(later["visit"]).links > 0.72
    for other in later["event"], later.with_columns(pl.col("time").str.head(19)):
        assert process.sessions(other).accuracy(later["visit"]).flow > 0.9
    assert process.label(["home", "never seen", "search"]).min() == 0


def test_a_sample_is_an_interleaved_log_of_the_process(found):
    log = found.model.sample(1000, seed=1)
    assert log.sequences() == found.sample(1000, seed=1).sequences()
    again = ub.sessions(log, known="session")
    assert again.paths(1)[0][0][0] == "home"
    assert np.median(again.open_sessions) == pytest.approx(np.median(found.open_sessions), abs=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"times": [1, 2]}, "2 values for 3 events"),
        ({"times": [1, None, 3]}, "event 2, is not a time"),
        ({"known": "user"}, "no column 'user'"),
        ({"evidence": 3}, "name of a column"),
        ({"starts": "z"}, "no symbol"),
        ({"max_gap": 5}, "needs times"),
        ({"max_gap": -1, "times": [1, 2, 4]}, "0 or more"),
        ({"seed": -1}, "whole number"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ub.InputError, match=message):
        ub.sessions(list("abc"), **options)


def test_too_many_symbols_are_rejected():
    with pytest.raises(ub.InputError, match="at most 2,000"):
        ub.sessions(np.arange(3000))


def test_steps_with_equal_counts_occur_once_in_each_session():
    rng = np.random.default_rng(0)
    times = np.arange(150)[:, None] * 10 + rng.uniform(5, 7, (150, 5)).cumsum(axis=1)
    order = np.argsort(times.ravel())
    codes = (order % 5).astype(np.int32)
    steps, sessions = rank_balanced_events(codes, 0)
    assert sessions.tolist() == (order // 5).tolist()
    assert compute_imbalance(steps, find_predecessors(sessions)) == 0
    assert rank_balanced_events(rng.permutation(codes), 0)[0].max() == 0


def test_sessions_that_seldom_overlap_are_not_chained(real_data):
    found = ub.sessions(real_data / "sessions" / "openssh_without_id.log.gz", keys=[])
    assert found.accuracy(read_compressed_lines(real_data / "sessions" / "openssh.truth.txt.gz")).exact > 0.85


@pytest.mark.parametrize(("jitter", "path"), [(0.01, ("open", "read", "close")), (10, ("read", "close", "open"))])
def test_a_regular_pause_separates_sessions_and_any_long_one_lowers_the_confidence(jitter, path):
    gaps = np.tile([0.1, 0.1, 30], 100) + np.random.default_rng(0).random(300) * np.tile([0.01, 0.01, jitter], 100)
    found = ub.sessions(["read", "close", "open"] * 100, times=gaps.cumsum())
    assert found.paths(1)[0][0] == path
    assert found.confidence.max() < 0.9


def test_true_starts_and_ends_do_no_harm_to_a_truncated_queue(real_data):
    log = pl.read_csv(real_data / "cases" / "patients.csv.gz")
    assert score_case_log(log, starts="Registration", ends="Check-out").links > 0.45


def test_a_real_log(real_data):
    result = score_case_log(pl.read_csv(real_data / "cases" / f"{CASE_LOGS[0]}.csv.gz").head(6000))
    assert result.links > 0.73
    assert result.flow > 0.85


def test_an_interleaved_log_is_scored_along_its_sessions_and_one_session_as_it_stands(clicks, found):
    process, labelled = found.model, clicks.with_columns(found=found.model.label(ub.read(clicks)))
    bits = process.surprise(ub.read(clicks))
    assert bits.tolist() == process.surprise(ub.read(labelled, case="found")).tolist()
    assert bits.mean() < process.chain.surprise(ub.read(clicks)).mean() / 2
    backwards = clicks.filter(pl.col("visit") == clicks["visit"][0])["event"].reverse()
    assert process.surprise(backwards).tolist() == process.chain.surprise(backwards).tolist()


def test_an_interleaved_log_is_not_scored_by_batches(found):
    with pytest.raises(ub.InputError, match="cannot run in batches"):
        ub.score(found, ub.scan(CLICKS, event="page"))
    assert ub.score(found, ub.scan(CLICKS, event="page", case="visit")).bits_per_event < 3


def test_a_daily_batch_is_not_a_confident_loop(real_data):
    log = pl.read_csv(real_data / "cases" / "traffic_fines_10k.csv.gz").head(12_000)
    found = ub.sessions(ub.read(log.drop("case"), event="event", time="time"))
    truth = log.select(pl.int_range(pl.len()).alias("row"), "case").select(pl.col("row").shift().over("case"))
    is_correct = found.predecessors == truth["row"].fill_null(-1).to_numpy()
    assert is_correct[found.confidence >= 0.9].mean() > 0.7
    assert abs(found.expected_accuracy - is_correct.mean()) < 0.1
