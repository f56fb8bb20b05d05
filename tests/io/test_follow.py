import io

import pytest

import unbraid as ub
from unbraid.io.follow import follow_files, poll_file
from unbraid.io.input_file import InputFile

HEADER = "time,event\n"


def format_rows(*events):
    return "".join(f"2026-03-14 10:00:00,{event}\n" for event in events)


def collect_until_idle(polls):
    """Return the file name, line and symbol of each event up to the next idle poll."""
    rows = []
    while (poll := next(polls)).batches or poll.rotated_files:
        for name, batch in poll.batches:
            rows += [(name[-5:], *row) for row in zip(batch.lines.tolist(), batch.to_frame()["event"], strict=True)]
    assert poll.wait_seconds >= 0
    return rows


@pytest.fixture
def options(saved):
    return ub.read(saved(HEADER + format_rows("a", "b"), "training.csv")).reading


@pytest.mark.parametrize("from_end", [False, True])
def test_several_files_are_followed_with_true_line_numbers(saved, options, from_end):
    paths = [saved(HEADER + format_rows("a", "b"), "x.csv"), saved(HEADER + "2026-03-14 10:00:00,", "y.csv")]
    polls = follow_files(paths, options, from_end=from_end, on_warning=pytest.fail)
    assert collect_until_idle(polls) == ([] if from_end else [("x.csv", 2, "a"), ("x.csv", 3, "b")])
    for path, text in zip(paths, [format_rows("c"), "d\n"], strict=True):
        with path.open("a") as file:
            file.write(text)
    assert collect_until_idle(polls) == [("x.csv", 4, "c"), ("y.csv", 2, "d")]


def test_malformed_rows_are_skipped_and_reported(saved, options):
    path, warnings = saved(HEADER + format_rows("a", "b,c", '"d"', 'e,"f', '"g\nh"'), "x.csv"), []
    rows = collect_until_idle(follow_files(path, options, on_warning=warnings.append))
    assert [row[1:] for row in rows] == [(2, "a"), (4, "d"), (6, "g\nh")]
    assert [warning[:19] for warning in warnings] == ["Line 3 was skipped.", "Line 5 was skipped."]


def test_a_file_is_followed_through_renaming_and_truncation(saved, tmp_path):
    path = saved("one\n", "app.log")
    blocks = ((block.data, block.is_rotation) for block in poll_file(InputFile.open(path)))
    assert next(blocks) == (b"one\n", False)
    renamed = path.rename(tmp_path / "app.log.1")
    assert next(blocks) == (b"", False)
    renamed.write_bytes(b"one\ntwo\n")
    path.write_bytes(b"three\n")
    assert [next(blocks) for _ in range(3)] == [(b"two\n", False), (b"", True), (b"three\n", False)]
    path.write_bytes(b"longer than before\n")
    assert [next(blocks) for _ in range(2)] == [(b"", True), (b"longer than before\n", False)]


def test_a_pipe_is_followed_until_it_closes(options, monkeypatch):
    monkeypatch.setattr("unbraid.io.follow.BLOCK_BYTES", 1 << 16)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO((HEADER + format_rows(*"ab" * 5000)).encode())))
    batches = [batch for poll in follow_files("-", options, on_warning=pytest.fail) for _, batch in poll.batches]
    assert len(batches) > 1
    assert [line for batch in batches for line in batch.lines] == list(range(2, 10_002))
