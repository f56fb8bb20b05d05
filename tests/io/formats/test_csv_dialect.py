"""Quoting and separators, at the sizes of both CSV parsers."""

import csv as reference_csv
import io

import numpy as np
import pytest

from unbraid import InputError, read
from unbraid.io.formats import csv
from unbraid.io.formats.csv_dialect import RowTokenizer

REGULAR_ROWS = "open,x\nclose,y\n" * 3000


@pytest.fixture(autouse=True, params=["small", "large"])
def select_parser(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(csv, "_MIN_KERNEL_BYTES", 0)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "a.tsv",
            'event\tmsg\na\t"open quote\nb\tplain\nc\tclose quote"\nd\t"x" and "y"\n',
            [("a", '"open quote'), ("b", "plain"), ("c", 'close quote"'), ("d", '"x" and "y"')],
        ),
        ("a.tsv", 'event\tmsg\na\t"open\nb\tclose"\n', [("a", '"open'), ("b", 'close"')]),
        ("a.tsv", 'event\tmsg\na\t5" disk\nb\t"quoted"\n', [("a", '5" disk'), ("b", '"quoted"')]),
        ("a.tsv", 'event\tmsg\na\t"Error\n\tat b"\nc\t"x ""y"""\n', [("a", "Error\n\tat b"), ("c", 'x "y"')]),
        ("a.csv", 'event,msg\na,"say \\"hi\\" now"\nb,plain\n', [("a", 'say "hi" now'), ("b", "plain")]),
        ("a.csv", 'event,msg\na,"\\"x\\", then"\nb,"C:\\dir\\"\n', [("a", '"x", then'), ("b", "C:\\dir\\")]),
        ("a.csv", "event,a;b;c\nx,1\ny,2\n", [("x", "1"), ("y", "2")]),
        ("a.csv", "event;a,b,c\nx;1\ny;2\n", [("x", "1"), ("y", "2")]),
        ("a.csv", "x^2,event\n1,a\n4,b\n", [("1", "a"), ("4", "b")]),
        ("a.csv", "x^y,event\n1,a\n2,b\n", [("1", "a"), ("2", "b")]),
        ("a.csv", "```csv\nn,event\n1,a\n2,b\n```\n", [("1", "a"), ("2", "b")]),
    ],
)
def test_cells_keep_their_text(saved, name, text, expected):
    events = read(saved(text, name))
    assert (len(events), events.table().rows()) == (len(expected), expected)


@pytest.mark.parametrize("case", [None, "n"])
def test_a_long_row_is_rejected_even_if_a_short_row_cancels_it(saved, case):
    with pytest.raises(InputError, match="line 6,002: 3 cells"):
        read(saved("event,n\n" + REGULAR_ROWS + "a,b,c\nd\n"), case=case)


@pytest.mark.parametrize("case", [None, "n"])
@pytest.mark.parametrize("row", [' "open",x', '"open" ,x', 'open, "x,y"', 'open,"\\"x\\""'])
def test_irregular_quoting_may_first_occur_late(saved, row, case):
    events = read(saved("event,n\n" + REGULAR_ROWS + row + "\n"), case=case)
    assert (events.symbols, len(events)) == (["close", "open"], 6001)


def test_skipped_lines_are_counted_in_a_note(saved):
    (note,) = read(saved("Export\n\nn,event\n1,a\nn,event\n2,b\n")).notes
    assert note.endswith("were skipped: 2.")


@pytest.mark.parametrize("quoting", [reference_csv.QUOTE_MINIMAL, reference_csv.QUOTE_ALL])
def test_the_tokenizer_inverts_the_standard_writer(quoting):
    rng = np.random.default_rng(0)
    rows = [["".join(rng.choice(list('ab,"\n;'), rng.integers(5))) for _ in range(3)] for _ in range(300)]
    reference_csv.writer(buffer := io.StringIO(), quoting=quoting).writerows(rows)
    tokenized = RowTokenizer(",", 3, True).iter_rows(buffer.getvalue().encode())
    assert [[cell.decode() for cell in row.cells] for row in tokenized] == rows
