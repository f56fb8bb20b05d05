"""Memory, batches, a pipe, a scan and `--follow` give the same events at any chunk size."""

import gzip
import io
import os
from itertools import pairwise

import numpy as np
import pytest

import unbraid as ub
from tests.scan.irregular import GENERATORS
from unbraid.io import chunking, planning
from unbraid.io.follow import StreamParser
from unbraid.io.input_file import InputFile

SEED_COUNT = int(os.environ.get("UNBRAID_FUZZ_SEEDS", "2"))


@pytest.fixture(autouse=True)
def shrink_samples(monkeypatch):
    """Make the files large in relation to the planner's sample and the chunker's window."""
    monkeypatch.setattr(planning, "SAMPLE_BYTES", 1500)
    monkeypatch.setattr(chunking, "_WINDOW_BYTES", 100)


def list_rows(batches):
    """Return the line, symbol, time and case of each event, in input order."""
    rows = []
    for batch in batches:
        frame = batch.to_frame()
        times = frame["time"] if "time" in frame.columns else [None] * len(frame)
        cases = frame["case"] if batch.cases else [None] * len(frame)
        rows += zip(batch.lines.tolist(), frame["event"], times, cases, strict=True)
    return rows


def assert_same_stream(scan, events):
    assert (scan.symbols, scan.reading, sorted(scan.notes)) == (events.symbols, events.reading, sorted(events.notes))
    run = scan.take_events(np.arange(len(scan)))
    np.testing.assert_equal(
        (run.codes, run.timestamps, run.offsets, run.rows),
        (events.codes, events.timestamps, events.offsets, events.to_stream_order(np.arange(len(events)))),
    )
    if events.lines is not None:
        assert scan.locate_rows(np.arange(len(events)))["line"].to_list() == events.lines.tolist()


@pytest.mark.parametrize("seed", range(SEED_COUNT))
@pytest.mark.parametrize("name", GENERATORS)
def test_every_path_gives_the_events_of_a_whole_read(name, seed, saved, monkeypatch):
    rng = np.random.default_rng(seed)
    content, arguments = GENERATORS[name](rng, 240)
    path, sizes = saved(content, name), rng.integers(len(content) // 20, len(content) // 3, 4).tolist()
    events = ub.read(path, **arguments)
    expected = list_rows([events])

    scan = ub.scan(path, batch_bytes=sizes[0], **arguments)
    assert_same_stream(scan, events)
    assert list_rows(scan.map_batches(lambda batch, _: batch)) == expected
    assert_same_stream(ub.scan(saved(gzip.compress(content), name + ".gz"), batch_bytes=sizes[1], **arguments), events)
    assert list_rows(ub.read_batches(path, like=events, batch_bytes=sizes[2])) == expected

    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    arguments["format"] = events.reading.format
    assert list_rows(ub.read_batches("-", batch_bytes=sizes[3], **arguments)) == expected

    parser = StreamParser(InputFile.open(path), events.reading, None, pytest.fail)
    offsets = [0, *sorted(rng.integers(300, len(content), size=6).tolist()), len(content)]
    batches = [batch for start, stop in pairwise(offsets) for batch in parser.feed(content[start:stop])]
    assert list_rows([*batches, *parser.finish()]) == expected


def test_a_time_in_whole_seconds_does_not_precede_the_line_above(saved):
    lines = ["01,700 INFO enqueued", "01 INFO started", "01 INFO ended", "02,100 INFO replied", "01 INFO late"]
    events = ub.read(saved("".join(f"2026-03-14 10:00:{line}\n" for line in lines), "a.log"))
    assert events.sequences() == [["late", "enqueued", "started", "ended", "replied"]]
    assert [str(time)[17:23] for time in events.times] == ["01.700", "01.700", "01.700", "02.100", "01.000"]


@pytest.mark.parametrize("batch_bytes", [50, 90, 1000])
def test_a_time_in_whole_seconds_follows_the_latest_line_of_its_second(batch_bytes, saved):
    lines = ["01,468 INFO sent", "01,465 INFO replied", "01 INFO completed", "02,100 INFO idle"]
    path = saved("".join(f"2026-03-14 10:00:{line}\n" for line in lines), "a.log")
    assert ub.read(path).sequences() == [["replied", "sent", "completed", "idle"]]
    assert_same_stream(ub.scan(path, batch_bytes=batch_bytes), ub.read(path))
