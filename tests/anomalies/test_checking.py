"""A scan gives the rows, incidents and labels of a whole read."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import unbraid as ub
from unbraid.anomalies.checking import write_labels


def write_log(path, sessions, *, is_faulty=False):
    """One order starts each second. A faulty log has slow and large payments, a silence and a message without an id."""
    rng, lines = np.random.default_rng(0), []
    for number, session in enumerate(sessions):
        time = datetime(2026, 3, 14) + timedelta(seconds=number + 60 * (is_faulty and number > 250))
        for step in session:
            factor = 30 if is_faulty and 100 < number < 140 and step == "pay" else 1
            time += timedelta(milliseconds=int(rng.integers(100, 200)) * factor)
            lines.append(f"{time:%F %T.%f} INFO {step} order={number + 1000} items={rng.integers(40, 60) * factor}\n")
        lines += [f"{time:%F %T.%f} ERROR the disk is full\n"] * (is_faulty and number == 200)
    path.write_text("".join(lines if is_faulty else sorted(lines)))
    return path


@pytest.mark.parametrize(("case", "timeout"), [(None, None), ("order", 2)])
def test_scan_that_is_out_of_time_order_equals_a_whole_read(orders, tmp_path, monkeypatch, case, timeout):
    monkeypatch.setattr("unbraid.anomalies.sorted_scan.SORTED_BATCH_SIZE", 640)
    baseline = ub.baseline(ub.read(write_log(tmp_path / "normal.log", orders(400)), case=case))
    sessions = orders(300, seed=1)
    sessions[50], sessions[299] = ["open", "pick", "pay"], ["open"]
    lines = write_log(tmp_path / "faulty.log", sessions, is_faulty=True).read_text().splitlines(keepends=True)
    paths = [tmp_path / "late.log", tmp_path / "early.log"]
    for path, part in zip(paths, (lines[900:], lines[:900]), strict=True):
        path.write_text("".join(part))
    events, scan = ub.read(paths, like=baseline), ub.scan(paths, like=baseline, batch_bytes=30_000)

    expected, result = (baseline.findings(data, timeout=timeout, every=True) for data in (events, scan))
    assert {"unusual value", "silence", "new message"} <= set(expected.incidents["kinds"].explode())
    assert result.checked == expected.checked
    assert_frame_equal(result.rows, expected.rows)
    assert_frame_equal(result.incidents, expected.incidents)

    write_labels(baseline, scan, timeout, tmp_path / "labels.parquet")
    labels = baseline.label(events, timeout=timeout)
    assert_frame_equal(pl.read_parquet(tmp_path / "labels.parquet").select(labels.columns), labels)
