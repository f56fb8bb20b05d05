"""The kernel and column projection for large CSV files, against parsing them whole."""

from datetime import datetime

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from unbraid import InputError, read
from unbraid.io.formats import csv, csv_kernel

ISO_TIMES = st.datetimes(datetime(1700, 1, 1), datetime(2300, 1, 1)).map(lambda time: time.isoformat())
TIMES = st.one_of(
    st.lists(st.tuples(ISO_TIMES, st.sampled_from(["", "Z", "+02:00", "-05:30"])).map("".join), min_size=1, max_size=9),
    st.lists(st.integers(10**9, 2 * 10**9).map(lambda number: f"{number}.25"), min_size=1, max_size=9),
    st.lists(st.integers(10**12, 2 * 10**12).map(str), min_size=1, max_size=9),
)
CELLS = st.sampled_from(["a", "b", "é", " a", "", '"a"', '"c,d"', '"e""f"', "07", "7"])
IRREGULAR_ROWS = st.sampled_from(
    ["", "", "", "\n", "time,event,note\n", ",,\n", "2026-02-30T10:00:00,a,x\n", "5,a,x,y\n"]
)


def read_or_get_error(path, **options):
    try:
        events = read(path, **options)
    except InputError as error:
        return str(error)
    return events.symbols, events.to_frame().rows(), events.lines.tolist(), events.table().rows(), events.notes


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(TIMES, st.data(), IRREGULAR_ROWS, st.sampled_from(["\n", "\r\n"]), st.sampled_from([None, "note"]))
def test_a_large_file_reads_as_a_small_one(saved, times, data, irregular_row, line_end, case):
    rows = [f"{time},{data.draw(CELLS)},{data.draw(CELLS)}\n" for time in times]
    path = saved("".join(["time,event,note\n", *rows[:4], irregular_row, *rows[4:]]).replace("\n", line_end))
    expected = read_or_get_error(path, time="time", case=case)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv, "_MIN_KERNEL_BYTES", 0)
        patch.setattr(csv_kernel, "_TASK_BYTES", 64)
        assert read_or_get_error(path, time="time", case=case) == expected


def test_a_regular_file_is_never_parsed_whole(saved, monkeypatch):
    monkeypatch.setattr(csv, "_MIN_KERNEL_BYTES", 0)
    monkeypatch.setattr(csv, "_load_all_columns", None)
    events = read(saved('time,note,event\r\n2024-02-29 10:00:00.5,"x ""y""",b\r\n2024-02-29T09:00:00Z,,"a"\r\n'))
    assert (events.sequences(), str(events.times[0])) == ([["a", "b"]], "2024-02-29T10:00:00.500000")


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("quote", ["", '"'])
def test_cells_of_every_length_that_differ_in_one_byte_get_distinct_codes(saved, monkeypatch, line_end, quote):
    cells = ["a" * index + "b" + "a" * (length - index - 1) for length in range(1, 70) for index in range(length)]
    rows = [f"{quote}{cell}{quote},{1_700_000_000 + row},{quote}{cell}{quote}" for row, cell in enumerate(cells * 2)]
    monkeypatch.setattr(csv, "_MIN_KERNEL_BYTES", 0)
    monkeypatch.setattr(csv, "_load_all_columns", None)
    for header in "event,time,note", "note,time,event":
        assert read(saved(line_end.join([header, *rows]))).sequences() == [cells * 2]
