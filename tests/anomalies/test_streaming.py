"""A stream, however it is cut, gets the rows of the whole file."""

import itertools

import numpy as np
import polars as pl
import pytest

import unbraid as ub
from unbraid.io.follow import Block

FAULTS = [["open", "pick"], ["open", "boom", "pick"], ["open", "pick", "pay", "pack", "pack", "pack", "pack", "ship"]]


@pytest.fixture
def learn_baseline(tmp_path, orders, as_text):
    def learn_baseline(format, case="order"):
        (tmp_path / f"normal.{format}").write_bytes(as_text(orders(400), format))
        event = None if format == "log" else "event"
        return ub.baseline(ub.read(tmp_path / f"normal.{format}", case=case, event=event))

    return learn_baseline


@pytest.fixture
def follow_blocks(monkeypatch):
    """Follows blocks that are known in advance."""

    def follow_blocks(baseline, blocks, **options):
        monkeypatch.setattr(
            "unbraid.io.follow.poll_file",
            lambda _: (each if isinstance(each, Block) else Block(each) for each in blocks),
        )
        return baseline.follow("-", **options)

    return follow_blocks


def split_text(text, cut_count):
    offsets = sorted(np.random.default_rng(0).integers(len(text), size=cut_count).tolist() + list(range(3, 200, 37)))
    return [text[start:stop] for start, stop in itertools.pairwise([0, *offsets, len(text)])]


def sort_rows(rows):
    """A session that times out blames an event that already has a row, so the last row of a line is the final one."""
    rows = rows.with_columns(pl.col("time").first().over("line"))
    return rows.unique("line", keep="last").sort("line", "score")


@pytest.mark.parametrize(
    ("format", "case", "timeout"),
    [("log", "order", 2.5), ("log", "order", 30), ("csv", "order", 30), ("jsonl", "order", 30), ("log", None, None)],
)
def test_following_equals_checking_the_file(
    learn_baseline, follow_blocks, tmp_path, orders, as_text, format, case, timeout
):
    baseline, path = learn_baseline(format, case), tmp_path / f"new.{format}"
    text = as_text([*orders(30, 1), *FAULTS, *orders(60, 2)], format, jitter=2).rstrip()
    path.write_bytes(text)
    expected, warnings = sort_rows(baseline.check(path, timeout=timeout)), []
    assert expected["anomalous"].any()
    assert sort_rows(
        pl.concat(follow_blocks(baseline, split_text(text, 6), timeout=timeout, every=True, note=warnings.append))
    ).equals(expected)
    assert not warnings
    batches = ub.io.read_batches(path, like=baseline, interleaved=True, batch_bytes=8000)
    assert sort_rows(pl.concat(baseline.check_batches(batches, timeout=timeout))).equals(expected)
    findings, name = (
        pl.concat(follow_blocks(baseline, [text[:9000], text[9000:]], timeout=timeout)),
        "case" if case else "line",
    )
    assert sorted(findings[name]) == sorted(expected.filter("anomalous")[name])


@pytest.mark.parametrize("by_sequence", [True, False])
def test_files_of_symbols_can_be_followed(follow_blocks, tmp_path, orders, by_sequence):
    baseline, path = ub.baseline(orders(300) if by_sequence else list("abc") * 99), tmp_path / "new.txt"
    lines = [" ".join(session) for session in orders(20) + FAULTS] if by_sequence else [*"abcab", "", *"acz"] * 20
    path.write_text("\n".join(lines) + "\n")
    expected = baseline.check(path)
    assert pl.concat(follow_blocks(baseline, split_text(path.read_bytes(), 3), every=True)).equals(expected)
    assert pl.concat(baseline.check_batches(ub.io.read_batches(path, batch_bytes=200))).equals(expected)


def test_certain_finding_is_yielded_immediately_and_an_end_after_the_timeout(learn_baseline, follow_blocks):
    cases = []

    def generate_blocks():
        yield b"2026-03-14 10:00:00.000 INFO boom order=1\n2026-03-14 10:00:01.000 INFO open order=2\n"
        yield Block(b"", wait_seconds=1)
        assert cases == ["1"]
        yield b"2026-03-14 10:05:00.000 INFO open order=3\n"
        yield Block(b"", wait_seconds=1)
        assert cases == ["1", "2"]

    for rows in follow_blocks(learn_baseline("log"), generate_blocks()):
        cases.extend(rows["case"])
    assert cases == ["1", "2"]  # The end of the input censors session 3.


def test_a_bad_row_is_skipped_and_a_rotated_table_continues(learn_baseline, follow_blocks):
    def format_rows(*steps):
        return b"".join(b"2026-03-14 10:00:00,%s,7,\n" % step for step in steps)

    header, warnings, baseline = b"time,event,order,note\n", [], learn_baseline("csv")
    blocks = [
        header + format_rows(b"open", b"a,b,c,d", b"pick"),
        Block(b"", is_rotation=True),
        header,
        format_rows(b"pay", b"pack"),
    ]
    blocks += [Block(b"", is_rotation=True), format_rows(b"ship")]
    assert pl.concat(follow_blocks(baseline, blocks, every=True, note=warnings.append))[
        "events", "anomalous"
    ].rows() == [(5, False)]
    assert [warning[:14] for warning in warnings] == ["Line 3 was ski", "standard input", "standard input"]
    with pytest.raises(ub.InputError, match="does not start with a header"):
        list(follow_blocks(baseline, [format_rows(b"open")]))


def test_a_log_without_times_is_timed_by_arrival(follow_blocks, orders, monkeypatch):
    wall_times = itertools.count(10**18, 10**9)
    monkeypatch.setattr("unbraid.anomalies.streaming.time.time_ns", lambda: next(wall_times))
    blocks = [b"event,id\nopen,1\n", b"", b"", b"", b"pick,1\n"]
    rows = pl.concat(follow_blocks(ub.baseline(orders(300)), blocks, timeout=2.5, every=True, event="event", case="id"))
    assert rows["events", "line", "anomalous"].rows() == [(1, 2, True), (1, 3, True)]
