"""Timestamps that are easy to misread."""

import io
from datetime import UTC, date, datetime, time

import numpy as np
import polars as pl
import pytest
import xlsxwriter

import unbraid as ub
from unbraid.io.time_columns import parse_time_column
from unbraid.io.timestamps import NO_TIME


def read_log(saved, *timestamps, **options):
    return ub.read(saved("".join(f"{each} job done\n" for each in timestamps), "a.log"), **options)


def get_gap_seconds(events):
    return (events.times[1] - events.times[0]) / np.timedelta64(1, "s")


@pytest.mark.parametrize(
    ("first", "second", "seconds"),
    [
        ("2026-04-05 02:59:58 NZDT [11]", "2026-04-05 02:00:01 NZST [11]", 3),
        ("2026-04-05 02:59:58 ACDT [11]", "2026-04-05 02:00:01 ACST [11]", 3),
        ("2026-03-14 15:09:26,120-1234-INFO", "2026-03-14 15:09:27,120-0987-INFO", 1),
        ("2026-03-14 15:09:26,120-1200-INFO", "2026-03-14 15:09:27,120-0930-INFO", 1),
        ("Oct 30 23:59:59 h app[1]:", "Jan  2 00:00:01 h app[1]:", 63 * 86_400 + 2),
        ("Feb 28 23:59:59 h app[1]:", "Mar  1 00:00:01 h app[1]:", 2),
        ("Feb 28 23:59:59 h app[1]:", "Feb 29 00:00:01 h app[1]:", 2),
        ("Dec 31 00:00:00 h app[1]:", "Feb 29 00:00:00 h app[1]:", 60 * 86_400),
        ("Mär 31 23:59:59 h app[1]:", "Apr  1 00:00:01 h app[1]:", 2),
        ("30 nov. 2026 23:59:59", "01 déc. 2026 00:00:01", 2),
        ("2026年3月31日 23:59:59", "2026年4月1日 00:00:01", 2),
        ("2016-12-31T23:59:60.500Z", "2017-01-01T00:00:00.100Z", 0.100001),
    ],
)
def test_the_gap_between_two_lines(first, second, seconds, saved):
    assert get_gap_seconds(read_log(saved, first, second)) == seconds


@pytest.mark.parametrize(
    ("timestamp", "note"),
    [("2026-03-14 15:09:26 IST", "'IST'"), ("2026-03-14 15:09:26 IRST", "'IRST'"), ("14 tammi 2026 15:09:26", "date")],
)
def test_an_unknown_zone_or_date_is_reported(timestamp, note, saved):
    assert note in " ".join(read_log(saved, timestamp, timestamp).notes)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("202603141559", "2026-03-14T15:59"),
        (202603141559, "2026-03-14T15:59"),
        (20260314, "2026-03-14"),
        ("46095.0104166667", "2026-03-14T00:15"),
        ("2026-03-14t15:09:26z", "2026-03-14T15:09:26"),
        ("14 de marzo de 2026 15:09", "2026-03-14T15:09"),
        ("14. Oktober 2026", "2026-10-14"),
        ("3 juil. 2026", "2026-07-03"),
        ("2016-12-31T23:59:60.500Z", "2016-12-31T23:59:59.999999"),
    ],
)
def test_the_time_in_a_cell(cell, expected):
    assert parse_time_column(pl.Series([cell])).values.view("datetime64[us]")[0] == np.datetime64(expected)


@pytest.mark.parametrize("prefix", ["2026-03-14T15:09:26.000000", "14.03.2026 15:09:26.000000", "1773500966000000"])
def test_nanoseconds_break_ties(prefix, saved):
    events = ub.read(saved(f"time,event\n{prefix}900,second\n{prefix}100,first\n"))
    assert events.sequences() == [["first", "second"]]


@pytest.mark.parametrize(
    ("pattern", "cell"),
    [
        ("%Y-%m-%d %H:%M:%S,%f", "2026-03-14 15:09:58,120"),
        ("%d.%m.%Y %H:%M:%S:%f", "14.03.2026 15:09:58:12"),
        ("%Y%m%d%H%M%S%f", "20260314150958120"),
        ("%Y-%m-%d %H:%M:%S %Z", "2026-03-14 15:09:58 UTC"),
        ("%Y-%m-%dT%H:%M:%S%z", "2026-03-14T15:09:58Z"),
        ("%Y-%j %I%p", "2026-073 03PM"),
        ("%H:%M:%S", "15:09:58"),
    ],
)
def test_a_time_format_is_read_as_strptime_reads_it(pattern, cell):
    expected = datetime.strptime(cell, pattern).replace(tzinfo=UTC).timestamp()
    assert parse_time_column(pl.Series([cell, "other"]), pattern).values.tolist() == [round(expected * 1e6), NO_TIME]


def test_a_time_format_applies_to_logs_and_zone_names(saved):
    events = read_log(saved, "2026-03-14 15:09:58,020", "2026-03-14 15:09:58,120", time_format="%Y-%m-%d %H:%M:%S,%f")
    assert get_gap_seconds(events) == 0.1
    table = saved("time,event\n2026-10-25 02:59:58 CEST,first\n2026-10-25 02:00:01 CET,second\n")
    assert get_gap_seconds(ub.read(table, time_format="%Y-%m-%d %H:%M:%S %Z")) == 3


def test_the_date_and_time_cells_of_a_workbook_are_joined(saved):
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"default_date_format": "yyyy-mm-dd hh:mm"}) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["date", "time", "event"])
        sheet.write_row(1, 0, [date(2026, 3, 14), time(23, 59), "first"])
        sheet.write_row(2, 0, [date(2026, 3, 15), time(0, 1), "second"])
    events = ub.read(saved(buffer.getvalue(), "a.xlsx"))
    assert events.times.tolist() == [datetime(2026, 3, 14, 23, 59), datetime(2026, 3, 15, 0, 1)]


def test_the_standard_time_of_xes_precedes_another_attribute(saved):
    events = "".join(
        f'<event><string key="concept:name" value="{name}"/><string key="timestamp" value="2026-03-{day} 00:00:00"/>'
        f'<date key="time:timestamp" value="2026-03-14T15:09:{second}Z"/></event>'
        for name, day, second in [("first", 15, 26), ("second", 11, 27)]
    )
    assert ub.read(saved(f"<log><trace>{events}</trace></log>", "a.xes")).sequences() == [["first", "second"]]


@pytest.mark.parametrize("february", ["Feb 28", "Feb 29"])
def test_yearless_batches_align_with_the_whole_column(february, saved):
    cells = pl.Series([f"{day} 12:00:00" for day in ("Nov 30", "Dec 31", "Jan 15", february, "Mar 1", "Apr 1")])
    path = saved(pl.DataFrame({"time": cells, "event": "a"}).write_csv())
    timestamps = [batch.timestamps for batch in ub.read_batches(path, batch_bytes=30)]
    assert len(timestamps) > 2
    assert np.concatenate(timestamps).tolist() == parse_time_column(cells).values.tolist()


def test_a_malformed_time_is_reported_after_an_empty_one(saved):
    cells = ["2026-03-14 15:00", "", "2026-03-14 15:02", "soon", "2026-03-14 15:04", "2026-03-14 15:05"]
    with pytest.raises(ub.InputError, match="line 5: 'soon'"):
        ub.read(saved("time,event\n" + "".join(f"{cell},a\n" for cell in cells)))


def test_the_year_of_a_glog_line_is_read(saved):
    assert str(read_log(saved, "I20230817 11:45:20.994307", "W20230817 11:45:21.000000").times[0])[:10] == "2023-08-17"
