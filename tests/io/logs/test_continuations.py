import numpy as np
import polars as pl
import pytest

from unbraid import baseline, read
from unbraid._events import ReadOptions
from unbraid.io.formats.log import find_entry_boundary
from unbraid.io.logs.continuations import find_foreign_entries
from unbraid.io.logs.entries import read_entries

INFO, ERROR = "2026-03-14 10:00:00 INFO job 7 done", "2026-03-14 10:00:00 ERROR job 7 failed"
TRACES = {
    "java": "java.io.IOException: closed\n\tat a.B.c(B.java:7)\nCaused by: a.Oops: x\n\t... 3 more",
    "python": 'Traceback (most recent call last):\n  File "a.py", line 1\nKeyError: 1\n\nDuring handling of the above '
    'exception, another exception occurred:\n\nTraceback (most recent call last):\n  File "a.py", line 2\ncart.Missing',
    "node": "Error: boom\n    at main (/app/a.js:3:9)\n    at run (/app/b.js:1:1) {\n  code: 'E1'\n}",
    "dotnet": "System.InvalidOperationException: closed\n ---> System.IO.IOException: x\n   at A.B() in a.cs:line 7",
    "ruby": "/app/a.rb:3:in `run': boom (RuntimeError)\n\tfrom /app/a.rb:9:in `<main>'",
    "php": "Stack trace:\n#0 /app/a.php(12): run()\n#1 {main}",
    "go": "goroutine 1 [running]:\nmain.(*Cart).save(0x1)\n\t/app/a.go:12 +0x1d\nmain.main()\n\t/app/a.go:3 +0x2",
    "elixir": "** (RuntimeError) boom\n    (shop 0.1.0) lib/a.ex:3: Shop.run/0",
}
CRASHES = [
    "Segmentation fault (core dumped)",
    "Killed",
    "panic: runtime error: index out of range\n\n" + TRACES["go"],
    "thread 'main' panicked at src/a.rs:2:5:\nnote: run with `RUST_BACKTRACE=1`",
    "free(): invalid pointer",
    '{"level":"error","msg":"database down"}',
    "Connection to the database was closed.",
    "the worker could not reach the database.",
    *(TRACES[language] for language in ("java", "python", "node")),
]
BLOCKS = [
    "2026-03-14 10:00:00 INFO query 5\nSELECT a\nFROM b\nWHERE c = 1",
    "2026-03-14 10:00:00 INFO sending the letter:\nDear customer\nyour order has left",
    "2026-03-14 10:00:00 WARN The option is deprecated.\nIt will be removed in version 5\nPlease use a pool instead",
    "2026-03-14 10:00:00 INFO The schema was migrated.\nOld tables are kept.\nBackups run at night.",
    "2026-03-14 10:00:00 INFO The files of this\ndatabase will be owned by the user who also owns\nthe server process.",
    "Start-Date: 2026-03-14  10:00:00\nCommandline: apt install a\nInstall: a:amd64 (1.0)\n",
    "Source: shop\nDate: 2026-03-14 10:00:00\nEvent ID: 7\nDescription:\n  The cart is empty\n",
    "# Time: 2026-03-14T10:00:00.000000Z\n# Query_time: 2.5  Lock_time: 0.0\nSET timestamp=7;\nselect sleep(2);",
    "Mar 14, 2026 10:00:00 AM org.shop.Cart save\nWARNING: cart is empty",
]


@pytest.mark.parametrize("language", TRACES)
@pytest.mark.parametrize("prefix", ["", "api-1 | ", "2026-03-14T10:00:00.000000001Z stderr F "])
def test_trace_continues_the_error_above(saved, language, prefix):
    lines = "\n".join([INFO, ERROR, TRACES[language], INFO]).split("\n")
    events = read(saved("\n".join(prefix + line for line in lines), "a.log"))
    assert (events.lines.tolist(), events.timed) == ([1, 2, len(lines)], True)


@pytest.mark.parametrize("block", BLOCKS)
def test_block_of_lines_is_one_event(saved, block):
    events = read(saved("\n".join([block] * 3) + "\n", "a.log"))
    assert (len(events), len(events.symbols), events.timed) == (3, 1, True)


@pytest.mark.parametrize("crash", CRASHES)
def test_crash_below_a_routine_message_is_an_event_with_its_time(saved, crash):
    normal = read(saved("\n".join([INFO] * 20), "normal.log"))
    events = read(saved("\n".join([INFO, crash, INFO]), "a.log"), like=normal)
    assert (events.codes.tolist(), events.lines[1]) == ([0, 1, 0], 2)
    assert len(set(events.times)) == 1


def test_crash_is_a_finding(saved):
    model = baseline(saved("\n".join([INFO, ERROR] * 200), "normal.log"))
    rows = model.check(saved("\n".join([INFO, ERROR, "Killed", INFO, ERROR]), "a.log"))
    assert 3 in rows.filter("anomalous")["line"]


def test_text_in_a_json_log_is_an_entry_unless_it_is_the_trace_of_an_error():
    lines = pl.Series(['{"level":"info"}', "Killed", '{"level":"error"}', *TRACES["java"].split("\n"), INFO])
    assert np.flatnonzero(find_foreign_entries(lines, lines.str.starts_with("{"))).tolist() == [1, 7]


def test_blank_lines_in_a_json_log_do_not_hide_later_text():
    lines = pl.Series(["", "", '{"level":"info"}', "Killed"])
    assert np.flatnonzero(find_foreign_entries(lines, lines.str.starts_with("{"))).tolist() == [3]


def test_lines_that_resemble_frames_are_events(saved):
    lines = ["#5 [2/4] RUN make", "#5 DONE 0.1s", "shop.send_receipt(7)", "+ echo done", "created by admin"]
    assert len(read(saved("\n".join([INFO, *lines]), "a.log"))) == 6


def test_untimed_writer_is_not_absorbed_by_an_open_message(saved):
    events = read(saved("2026-03-14 10:00:00 INFO starting:\n" + "tick of the watchdog\n" * 1000, "a.log"))
    assert len(events) > 750


@pytest.mark.parametrize("seed", range(2))
def test_chunks_cut_at_entry_boundaries_give_the_same_entries(seed):
    rng, entries = (
        np.random.default_rng(seed),
        [INFO, *CRASHES, *BLOCKS, *(f"{ERROR}\n{each}" for each in TRACES.values())],
    )
    lines = "\n".join(rng.choice(entries, 70)).split("\n")
    if seed % 2:
        other = "\n".join(rng.choice(entries, 70)).split("\n")
        sources = [(f"api-1 | {line}" for line in lines), (f"db-1 | {line}" for line in other)]
        lines = [next(sources[index]) for index in rng.permutation([0] * len(lines) + [1] * len(other))]
    text, options = "".join(line + "\n" for line in lines).encode(), ReadOptions(format="log")
    starts, offset, size = [], 0, 0
    while offset < len(text):
        size += int(rng.integers(1500, 5000))
        chunk = text[offset : offset + size]
        if cut := find_entry_boundary(chunk) if offset + size < len(text) else len(chunk):
            starts += (read_entries(chunk[:cut], options).lines + text.count(b"\n", 0, offset)).tolist()
            offset, size = offset + cut, 0
    assert starts == read_entries(text, options).lines.tolist()
