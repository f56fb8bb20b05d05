import numpy as np
import polars as pl
import pytest

import unbraid as ub
from benchmarks.nuisance import NUISANCE_KINDS, generate_nuisance_stream
from benchmarks.session_logs import TIME_KINDS, generate_noise, generate_workflow
from benchmarks.sessions import CASE_LOGS
from unbraid._sessions.null_test import _count_pairs


@pytest.mark.parametrize("window", [1, 3, 50])
def test_pairs_are_counted_as_by_the_reference(window):
    ranks, table, expected = np.random.default_rng(0).integers(4, size=40), np.zeros((4, 4), int), np.zeros((4, 4), int)
    _count_pairs(ranks, window, np.zeros(4, int), table)
    for row, rank in enumerate(ranks):
        np.add.at(expected[rank], ranks[max(row - window, 0) : row], 1)
    assert np.array_equal(table, expected)


@pytest.mark.parametrize("time_kind", TIME_KINDS)
@pytest.mark.parametrize("symbol_count", [1, 2, 8, 300])
def test_noise_has_no_sessions(time_kind, symbol_count):
    codes, times = generate_noise(0, 1500, symbol_count, time_kind)
    found = ub.sessions(codes, times=times)
    assert not found.any_found
    assert found.labels.tolist() == list(range(1500))
    assert not found.confidence.any()


@pytest.mark.parametrize("kind", NUISANCE_KINDS)
def test_duplicates_and_drift_are_not_sessions(kind):
    assert not ub.sessions(generate_nuisance_stream(kind, 0)).any_found


def test_no_sessions_is_said_everywhere_and_survives_saving(tmp_path):
    codes, times = generate_noise(1, 600, 3, "bursty")
    ub.sessions(codes, times=times).save(tmp_path / "none.json")
    found = ub.load(tmp_path / "none.json")
    assert "no sessions found" in repr(found)
    assert "no sessions" in repr(found.model)
    assert found.report().finding.startswith("No sessions were found in 600 events")
    assert found.model.report().finding.startswith("No sessions were found")
    assert not found.model.sessions(codes).any_found
    assert len(found.sample(5)) == 5


@pytest.mark.parametrize("values", [2, 30, 400])
def test_a_random_column_makes_no_sessions_of_noise(values):
    codes, times = generate_noise(2, 1000, 4, "random")
    evidence = {"user": np.random.default_rng(0).integers(values, size=1000), "symbol": codes}
    assert not ub.sessions(codes, times=times, evidence=evidence).any_found


def test_a_column_can_show_sessions_that_the_symbols_do_not():
    log = (
        generate_workflow(0, rows=1000, open_count=20)
        .head(1000)
        .with_columns(event=generate_noise(3, 1000, 4, "none")[0])
    )
    assert ub.sessions(log, evidence={"user": log["case"]}).accuracy(log["case"]).links > 0.6


def test_named_starts_give_sessions_of_noise_but_no_confidence():
    assert not ub.sessions(generate_noise(4, 600, 4, "none")[0], starts=0).confidence.any()


def test_a_trained_process_finds_nothing_in_noise_but_labels_a_short_log():
    log = generate_workflow(0, rows=1000)
    process = ub.Process.fit(log, case="case")
    assert not process.sessions(log["event"].shuffle(0)).any_found
    assert process.sessions(log.head(12)).any_found


def test_dozens_of_open_sessions_are_not_noise():
    assert ub.sessions(generate_workflow(0, rows=3000, open_count=24)["event"]).any_found


@pytest.mark.parametrize("name", CASE_LOGS)
def test_a_short_real_log_is_not_noise(real_data, name):
    assert ub.sessions(pl.read_csv(real_data / "cases" / f"{name}.csv.gz").head(200).drop("case")).any_found
