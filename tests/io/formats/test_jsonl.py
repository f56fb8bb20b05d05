import json

import polars as pl
import pytest

import unbraid as ub


@pytest.mark.parametrize("pair_count", [1, 2500, 2501])
@pytest.mark.parametrize(
    ("lines", "event", "expected"),
    [
        ('{"log.level":"warn"}\n{"log":{"level":"info"}}\n', "log.level", ["warn", "info"]),
        ('{"a.b":{"c":1}}\n{"a":{"b.c":2}}\n', "a.b.c", ["1", "2"]),
        ('{"event":7}\n{"event":7.0}\n', None, ["7", "7.0"]),
        ('{"event":true,"x":NaN}\n{"event":[1, 2]}\n', None, ["true", "[1,2]"]),
    ],
)
def test_symbols_do_not_depend_on_the_row_count(saved, lines, event, expected, pair_count):
    assert ub.read(saved(lines * pair_count, "a.jsonl"), event=event).sequences() == [expected * pair_count]


def test_a_column_of_integers_and_floats_stays_numeric(saved):
    table = ub.read(saved('{"event":7,"ms":1}\n{"event":7.0,"ms":2.5}\n', "a.jsonl")).table()
    assert (table["ms"].dtype, table.rows()) == (pl.Float64, [("7", 1.0), ("7.0", 2.5)])


def test_a_named_key_is_found_in_one_row_of_many(saved, monkeypatch):
    monkeypatch.setattr("unbraid.io.planning.SAMPLE_BYTES", 50_000)
    path = saved('{"n":1}\n' * 30_000 + json.dumps({"kind": "rare"}) + "\n", "a.jsonl")
    assert ub.read(path, event="kind").symbols == ub.scan(path, event="kind", batch_bytes=100_000).symbols == ["rare"]
    with pytest.raises(ub.InputError, match="no column 'sort'"):
        ub.scan(path, event="sort", batch_bytes=100_000)


def test_comments_and_code_fences_are_not_events(saved):
    events = ub.read(saved('```jsonl\n// exported\n{"event": "a"}\n{"event": "b"}\n```\n', "a.jsonl"))
    assert (events.sequences(), events.notes[0][:20]) == ([["a", "b"]], "3 lines are not JSON")


def test_a_crash_line_is_an_event_with_the_time_of_the_row_above(saved):
    record = '{"time": "2026-03-14T10:00:0%d", "event": "%s", "n": 1}\n'
    events = ub.read(saved(record % (1, "a") + "Segmentation fault\n  core dumped\n" + record % (2, "b"), "a.jsonl"))
    assert (events.sequences(), events.lines.tolist()) == ([["a", "Segmentation fault", "b"]], [1, 2, 4])
    assert events.table().row(1) == ("2026-03-14T10:00:01", "Segmentation fault", None, "  core dumped")


def test_a_crash_line_after_blank_lines_is_an_event(saved):
    text = '{"event": "open"}\n\n' * 3 + 'Killed\n{"event": "open"}\n'
    assert ub.read(saved(text, "a.jsonl")).sequences() == [["open", "open", "open", "Killed", "open"]]
