from datetime import datetime

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unbraid import InputError, read
from unbraid.io.time_columns import parse_time_column
from unbraid.io.timestamps import NO_TIME


def parse_cells(cells, time_format=None):
    return parse_time_column(pl.Series(cells), time_format).values.view("datetime64[us]").tolist()


@pytest.mark.parametrize(
    "cell",
    ["2026-03-14T15:09:26", "2026-03-14 15:09:26.000Z", "2026-03-14T17:09:26+02:00", "2026-03-14 10:09:26 -0500",
     "2026-03-14 16:09:26+01", "2026/3/14 15:09:26,0", "14.03.2026 15:09:26", "3/14/2026 3:09:26 PM", "1773500966",
     "14/Mar/2026:16:09:26 +0100", "Sat Mar 14 16:09:26 CET 2026", "Sat, 14 Mar 2026 15:09:26 GMT", "1773500966000",
     "March 14, 2026 at 3:09:26 pm", "20260314T150926Z", "20260314150926", " 1773500966.0", 1773500966 * 10**9],
)  # fmt: skip
def test_the_common_formats(cell):
    assert parse_cells([cell]) == [datetime(2026, 3, 14, 15, 9, 26)]


@settings(max_examples=40)
@given(st.lists(st.datetimes(datetime(1970, 1, 1), datetime(2200, 1, 1)), min_size=1))
def test_any_instant_survives_formatting(moments):
    assert parse_cells([moment.isoformat() for moment in moments]) == moments
    assert parse_cells([f"{moment:%d %b %Y %I:%M:%S.%f %p}" for moment in moments]) == moments


def test_offsets_decide_the_order(saved):
    path = saved("time,event\n2026-03-14T09:00:00Z,second\n2026-03-14T10:30:00+02:00,first\n")
    assert read(path).sequences() == [["first", "second"]]


def test_the_order_of_day_and_month_is_found_or_given_and_then_kept(saved):
    assert (
        parse_cells(["03/04/2026"], "month-first") == parse_cells(["03/04/2026"], "%m/%d/%Y") == [datetime(2026, 3, 4)]
    )
    training = read(saved("time,event\n03/04/2026,a\n13/04/2026,b\n"))
    assert read(saved("time,event\n03/04/2026,a\n"), like=training).times[0] == np.datetime64("2026-04-03")


def test_times_without_a_year_or_a_date_roll_over():
    for cells in (["Dec 31 23:59:59", "Jan  1 00:00:01"], ["23:59:59", "00:00:01"]):
        before, after = parse_cells(cells)
        assert (after - before).total_seconds() == 2
    assert sorted(days := parse_cells(["09:00:00"] * 50 + ["17:00:00", "09:00:00"])) == days


@pytest.mark.parametrize("cell", ["2026-02-30 10:00:00", "2026-03-14 25:00:00", "2026-13-01", "soon", ""])
def test_an_invalid_time_gives_no_time(cell):
    assert parse_time_column(pl.Series([cell])).values[0] == NO_TIME


def test_iso_times_may_change_their_offset_and_format():
    cells = ["2026-03-14T12:00:00+02:00", "2026-03-14T05:00:00-05:00", "2026-03-14T10:00:00Z", "2026-03-14 10:00:00.0"]
    assert parse_cells(cells) == [datetime(2026, 3, 14, 10)] * 4


def test_a_stray_number_in_the_first_row_is_the_malformed_time(saved):
    path = saved("time,event\n0,a\n" + "".join(f"{day}/03/2026 10:00,a\n" for day in range(13, 20)))
    with pytest.raises(InputError, match="line 2: '0'"):
        read(path)
