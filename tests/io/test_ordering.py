"""Row order: newest-first files and clock steps."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import unbraid as ub
from tests.scan.test_paths import SEED_COUNT, assert_same_stream, list_rows
from unbraid._events import ReadOptions
from unbraid.io.ordering import TimeSummary, align_batches
from unbraid.io.timestamps import HOUR, SECOND, Times

NOON = int(np.datetime64("2026-10-25T12:00", "us").astype(np.int64))


def create_times(*ranges, start=NOON):
    return start + SECOND * np.concatenate([np.arange(*each) for each in ranges])


def create_table(times):
    events = np.resize(["open", "read", "write", "close"], len(times))
    return pl.DataFrame({"time": times.view("datetime64[us]"), "event": events})


ORDERS = {
    "ascending": (create_times((0, 300)), None),
    "descending": (create_times((300, 0, -1)), "newest_first"),
    "step of 30 s": (create_times((0, 100), (70, 200)), "clock_step"),
    "end of summer time": (create_times((1800, 3600, 20), (0, 1800, 20), start=NOON - 10 * HOUR), "clock_step"),
    "two hosts, appended": (create_times((0, 3600, 20), (5, 3600, 20)), None),
    "one late row": (create_times((0, 100), (50, 51), (100, 200)), None),
    "one late row at night": (create_times((3000, 3500), (100, 101), (3500, 3550), start=NOON - 10 * HOUR), None),
    "one early row": (create_times((0, 100), (150, 151), (100, 200)), None),
    "shuffled": (np.random.default_rng(0).permutation(create_times((0, 300))), None),
}


@pytest.mark.parametrize("name", ORDERS)
@given(cuts=st.lists(st.integers(0, 200), max_size=6))
def test_the_order_is_the_same_for_any_batches(name, cuts):
    times, expected = ORDERS[name]
    parts = filter(len, np.split(times, sorted(cuts)))
    summaries = [TimeSummary.from_times(Times(part), ub.Events.from_codes(part * 0, ["a"])) for part in parts]
    timeline, adjustments = align_batches(summaries, is_single_file=True)
    options = ReadOptions(format="csv", time="time")
    *_, warnings = timeline.align(adjustments, [], options, options)
    assert [each.kind for each in warnings] == [expected] * bool(expected)


def test_a_newest_first_file_is_reversed_with_its_ties(saved):
    table = create_table(np.repeat(create_times((0, 50)), 3))
    events = ub.read(saved(table.reverse().write_csv()))
    assert events.sequences() == [table["event"].to_list()]
    assert "newest first" in events.notes[0]
    assert events.to_frame().equals(table.reverse())


@pytest.mark.parametrize(("name", "gaps"), [("step of 30 s", {0, 1}), ("end of summer time", {20})])
def test_a_clock_step_keeps_the_order_and_the_gaps(name, gaps, saved):
    table = create_table(ORDERS[name][0])
    events = ub.read(path := saved(table.write_csv()))
    assert events.sequences() == [table["event"].to_list()]
    assert "clock steps back" in events.notes[0]
    assert events.to_frame().equals(table)
    assert set(np.diff(events.timestamps) / SECOND) == gaps
    assert_same_stream(ub.scan(path, batch_bytes=700), events)
    batches = list(ub.read_batches(path, batch_bytes=700))
    assert np.concatenate([batch.timestamps for batch in batches]).tolist() == events.timestamps.tolist()


def test_overlapping_files_are_merged(saved):
    tables = [create_table(create_times(each)) for each in [(0, 100), (70, 200)]]
    events = ub.read([saved(table.write_csv(), f"{index}.csv") for index, table in enumerate(tables)])
    assert events.timestamps.tolist() == sorted(create_times((0, 100), (70, 200)))


def test_clocks_that_disagree_in_one_range_decide_for_every_batch(saved):
    lines = [f"2026-03-14 10:{index // 60:02}:{index % 60:02} INFO job done" for index in range(300)]
    lines[200:260:2] = [f"2026/03/14 08:00:{index:02} cache hit" for index in range(30)]
    events = ub.read(path := saved("\n".join(lines), "a.log"))
    assert (events.timed, "clocks that disagree" in events.notes[0]) == (False, True)
    assert_same_stream(ub.scan(path, batch_bytes=1000), events)
    assert list_rows(ub.read_batches(path, batch_bytes=1000)) == list_rows([events])


@pytest.mark.parametrize(("unordered_count", "is_timed"), [(60, True), (360, False)])
def test_all_rows_decide_whether_a_column_holds_durations(unordered_count, is_timed, saved):
    values = np.append(np.arange(400 - unordered_count), np.random.default_rng(0).integers(900, size=unordered_count))
    path = saved(pl.DataFrame({"time": values, "event": np.resize(["open", "close"], 400)}).write_csv())
    events = ub.read(path)
    assert events.timed == is_timed
    assert_same_stream(ub.scan(path, batch_bytes=300), events)
    assert is_timed or not any(batch.timed for batch in ub.read_batches(path, like=events, batch_bytes=300))


@pytest.mark.parametrize("min_kernel_bytes", [0, 1 << 23])
def test_nanoseconds_order_the_rows_at_any_size(min_kernel_bytes, saved, monkeypatch):
    monkeypatch.setattr("unbraid.io.formats.csv._MIN_KERNEL_BYTES", min_kernel_bytes)
    ranks = np.random.default_rng(0).permutation(60)
    path = saved("time,event\n" + "".join(f"2026-03-14T10:00:00.000001{rank:03}Z,e{rank}\n" for rank in ranks))
    events = ub.read(path)
    assert events.sequences() == [[f"e{rank}" for rank in range(60)]]
    assert_same_stream(ub.scan(path, batch_bytes=300), events)


def test_overlapping_cases_are_no_clock_step(saved):
    table = create_table(create_times((0, 100), (70, 170))).with_columns(case=np.repeat(["a", "b"], 100))
    events = ub.read(saved(table.write_csv()), case="case")
    assert (events.notes, events.timestamps.tolist()) == ((), create_times((0, 100), (70, 170)).tolist())


@pytest.mark.parametrize("seed", range(3 * SEED_COUNT))
def test_a_scan_orders_disturbed_times_as_a_whole_read_does(seed, saved):
    rng = np.random.default_rng(seed)
    has_step, has_jitter, is_reversed, has_breaks, has_cases, has_nanoseconds, has_date = rng.random(7) < 0.5
    seconds = rng.integers(3, size=150).cumsum() - has_step * 40 * (np.arange(150) > rng.integers(150))
    times = (NOON + 11 * HOUR + SECOND * (3500 + seconds + has_jitter * rng.integers(3, size=150))) * 1000
    times += has_nanoseconds * rng.integers(1, 999, size=150)
    cells = pl.Series(times.view("datetime64[ns]")).dt.strftime("%FT%T%.9f" if has_date else "%T%.9f")
    is_break = rng.random(150) < 0.3 * has_breaks
    table = pl.DataFrame({"time": cells, "event": rng.choice(list("abc"), 150)})
    table = table.select(pl.when(pl.Series(~is_break)).then(pl.all()).name.keep(), user=rng.integers(3, size=150))
    path, case = saved((table.reverse() if is_reversed else table).write_csv()), "user" if has_cases else None
    events = ub.read(path, case=case)
    scan = ub.scan(path, case=case, batch_bytes=int(rng.integers(200, 1500)))
    assert_same_stream(scan, events)
    assert scan.locate_rows(np.arange(150))["time"].equals(events.to_frame()["time"])


@pytest.mark.parametrize("batch_bytes", [130, 170])
def test_a_break_at_the_start_of_a_batch_follows_the_row_above(batch_bytes, saved):
    rows = (f"2026-03-14T10:00:{second:02}.000001500,a,1\n,,1\n" for second in range(20))
    scan = ub.scan(saved("time,event,user\n" + "".join(rows)), batch_bytes=batch_bytes)
    assert scan.take_events(np.arange(40)).rows.tolist() == list(range(40))
