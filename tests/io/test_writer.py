import csv
import gzip

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from unbraid import InputError, read, write
from unbraid.io import as_events, atomic_write, write_parts

TABLE = "time,event,source\n3,07,x\n1,,y\n2,=1+1, z\n"


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_rows_keep_their_order_and_cells_and_a_duplicate_name_gets_a_suffix(saved, tmp_path):
    names = write(read(saved(TABLE), time="time"), tmp_path / "out.csv", source=np.array([1, -1, 0]))
    assert names == {"source": "source_2"}
    assert (tmp_path / "out.csv").read_text() == "time,event,source,source_2\n3,07,x,1\n1,,y,\n2,=1+1, z,0\n"


def test_text_that_was_no_cell_does_not_become_a_formula(tmp_path):
    write(as_events(["=1+1", "-5", 'a"b']), tmp_path / "out.csv", note=["@x", None, "ok"])
    assert read_rows(tmp_path / "out.csv")[1:] == [["'=1+1", "'@x"], ["-5", ""], ['a"b', "ok"]]


def test_standard_output_and_gzip(saved, tmp_path, capfd):
    events = read(saved("event\na\n"))
    write(events, "-", source=[0])
    write(events, tmp_path / "out.tsv.gz", source=[0])
    assert capfd.readouterr().out == "event,source\na,0\n"
    assert gzip.decompress((tmp_path / "out.tsv.gz").read_bytes()) == b"event\tsource\na\t0\n"


def test_the_input_is_never_replaced(saved, tmp_path):
    path = saved(TABLE, "source-0.csv")
    (tmp_path / "link.csv").symlink_to(path)
    with pytest.raises(InputError, match="is the input"):
        write(read(path), tmp_path / "link.csv")
    with pytest.raises(InputError, match="is the input"):
        write_parts(read(path), [0, 0, 1], tmp_path)
    assert path.read_text() == TABLE


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(saved, tmp_path):
    def raise_interrupt():
        with atomic_write(path) as file:
            file.write(b"half")
            raise KeyboardInterrupt

    path = saved("old")
    with pytest.raises(KeyboardInterrupt):
        raise_interrupt()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_bad_path_or_a_short_column_is_rejected(tmp_path):
    with pytest.raises(InputError, match="cannot be written"):
        write(as_events(["a"]), tmp_path / "missing" / "out.csv")
    with pytest.raises(InputError, match="one value for each"):
        write(as_events(["a", "b"]), tmp_path / "out.csv", source=[0])


def test_a_log_entry_is_one_row(saved, tmp_path):
    write(read(saved("2026-03-14 10:00:00 failed 1\n  at x\n", "a.log")), tmp_path / "out.csv", source=[0])
    assert read_rows(tmp_path / "out.csv") == [
        ["line", "time", "event", "text", "source"],
        ["1", "2026-03-14T10:00:00.000000", "failed <*>", "2026-03-14 10:00:00 failed 1\n  at x", "0"],
    ]


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [
        ("a.csv", "n;event\n1;a\n2;b\n3;c\n", ["n;event\n1;a\n3;c\n", "n;event\n2;b\n"]),
        ("a.txt", "a b c\n", ["a c\n", "b\n"]),
        ("a.log", "10:00:02 a\n  x\n10:00:01 b\n10:00:03 c", ["10:00:02 a\n  x\n10:00:03 c\n", "10:00:01 b\n"]),
    ],
)
def test_parts_are_in_the_format_of_the_input(saved, tmp_path, name, text, parts):
    paths = write_parts(read(saved(text, name)), np.array([0, -1, 0]), tmp_path / "parts")
    assert [path.name for path in paths] == ["source-0" + name[1:], "unlabelled" + name[1:]]
    assert [path.read_text() for path in paths] == parts


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text("ab7é,;|\t\"' \n<", min_size=1, max_size=5).map(str.strip).filter(bool), min_size=1))
def test_output_reads_back(tmp_path, symbols):
    write(as_events(symbols), tmp_path / "out.csv", n=np.arange(len(symbols)))
    assert read(tmp_path / "out.csv").sequences() == [symbols]
