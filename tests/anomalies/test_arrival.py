"""The tests of arrival times on Poisson streams, and the CUSUM kernel against a reference implementation."""

import numpy as np
import polars as pl
import pytest

import unbraid as ub
from unbraid.anomalies import find_incidents_within
from unbraid.anomalies.detectors import cusum
from unbraid.anomalies.detectors.arrival import estimate_timeout


def generate_poisson_table(seed, rates_by_message):
    """Each message has a rate per second for each consecutive minute."""
    rng = np.random.default_rng(seed)
    rows = [
        (int(6e7 * (minute + offset)), message)
        for message, rates in rates_by_message.items()
        for minute, rate in enumerate(rates)
        for offset in rng.random(rng.poisson(60 * rate))
    ]
    return pl.DataFrame(sorted(rows), schema={"time": pl.Datetime("us"), "event": pl.String}, orient="row")


@pytest.fixture(scope="module")
def baseline():
    return ub.baseline(generate_poisson_table(0, {"served": [8] * 5, "polled": [4] * 5, "login failed": [1] * 5}))


def test_cumulative_sums_match_a_loop():
    rng = np.random.default_rng(0)
    accumulators, gains, losses = rng.integers(3, size=500), rng.exponential(2, 500), rng.exponential(2, 500)
    sums, peaks, expected = [0.0] * 3, [0.0] * 3, []
    for index, gain, loss in zip(accumulators, gains, losses, strict=True):
        if sums[index] - loss <= max(peaks[index] - 8, 0):
            sums[index], peaks[index] = loss, 0
        sums[index] += gain - loss
        peaks[index] = max(peaks[index], sums[index])
        expected.append(sums[index])
    results = np.empty((4, 500))
    cusum._accumulate_runs(accumulators, gains, losses, np.ones(500), np.full(500, 8.0), np.zeros((3, 5)), results)
    assert results[0] == pytest.approx(expected)
    assert results[3, accumulators == 0].tolist() == list(range(1, (accumulators == 0).sum() + 1))


@pytest.mark.parametrize("resolution", [0, 1])
@pytest.mark.parametrize("size", [10, 100, 2000])
def test_timeout_keeps_its_budget_on_poisson_arrivals(size, resolution):
    times = np.random.default_rng(0).exponential(2, (300, size + 1)).cumsum(axis=1)
    samples = np.diff(times.round() if resolution else times)
    timeouts = np.array([estimate_timeout(gaps, 0.01, resolution) for gaps in samples])
    assert np.mean(size * np.exp(-timeouts / 2)) < 0.02


def test_sharp_drop_in_rate_is_one_incident(baseline):
    table = generate_poisson_table(1, {"served": [8, 8, 0.8, 8, 8], "polled": [4] * 5, "login failed": [1] * 5})
    for incidents in baseline.find_incidents(table), find_incidents_within(table):
        (incident,) = incidents.rows(named=True)
        assert incident["start"].minute == 2
        assert "'served' occurs only" in incident["reason"]


def test_moderate_load_change_and_a_failure_that_stops_are_no_incidents(baseline):
    table = generate_poisson_table(1, {"served": [8, 5, 16], "polled": [4, 2.5, 8], "login failed": [1, 0, 0]})
    assert baseline.find_incidents(table).is_empty()


def test_burst_cites_its_true_count_and_the_rate_outside_it():
    table = generate_poisson_table(
        0, {"served": [4] * 12, "retried": [0.5] * 5 + [4] + [0.5] * 6, "moved": [0] * 9 + [3]}
    )
    moved, retried = find_incidents_within(table).sort("start", descending=True).rows(named=True)
    count = table.filter(pl.col("time").is_between(retried["start"], retried["end"]), event="retried").height
    assert f"occurs {count} times" in retried["reason"]
    assert 27 <= int(retried["reason"].split("normally ")[1].removesuffix(" per minute")) <= 33
    assert moved["reason"].endswith("normally never")


@pytest.mark.parametrize(("new_per_minute", "kind"), [(1, "new message"), (5, "burst")])
def test_failures_are_found_in_a_log_that_keeps_introducing_messages(new_per_minute, kind):
    rates = {f"task {minute} {index}": [0] * minute + [0.1] for minute in range(6) for index in range(new_per_minute)}
    table = generate_poisson_table(0, rates | {"served": [4] * 6, "write failed": [0, 0, 0, 1]})
    (incident,) = find_incidents_within(table).rows(named=True)
    assert incident["reason"].startswith(f"{kind}: 'write failed'")


@pytest.mark.parametrize(("gap", "incident_count"), [(18, 0), (40, 1)])
def test_gap_within_one_log_is_a_silence_only_beyond_chance(gap, incident_count):
    gaps = np.random.default_rng(0).exponential(1, 4000)
    gaps[1500] = gap
    table = pl.DataFrame({"time": (gaps.cumsum() * 1e6).astype("datetime64[us]"), "event": list("ab") * 2000})
    assert len(find_incidents_within(table)) == incident_count
