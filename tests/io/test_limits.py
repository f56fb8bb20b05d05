import gzip
import io

import pytest
import xlsxwriter

from unbraid import InputError, read
from unbraid.io import limits


def create_sparse_workbook():
    file = io.BytesIO()
    with xlsxwriter.Workbook(file) as book:
        sheet = book.add_worksheet()
        sheet.write(0, 0, "event")
        sheet.write(1_000_000, 9000, "outlier")
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "create_content", "message"),
    [
        ("a.txt", lambda: "\n".join(f"s{n}" for n in range(100_001)), "limit is 100,000 symbols"),
        ("a.log", lambda: "10:00:00 up\n" + "x" * (limits.MAX_LINE_BYTES + 1), "line 2: longer than 16 MB"),
        ("a.xes", lambda: "<log>" + "<list>" * 100_000, "nested more than 64"),
        ("a.xes", lambda: '<!DOCTYPE log [<!ENTITY a "aa">]><log>&a;</log>', "entities"),
        ("a.jsonl", lambda: '{"a":' * 70 + "1" + "}" * 70, "nested more than 64"),
        ("a.jsonl", lambda: '{"a":' * 100_000, "too deep"),
        ("a.csv", lambda: "a," * 20_000, "too many"),
        ("a.xlsx", create_sparse_workbook, "too many"),
    ],
)
def test_input_past_a_limit_is_rejected(saved, name, create_content, message):
    with pytest.raises(InputError, match=message):
        read(saved(create_content(), name))


def test_a_file_that_exceeds_the_compression_ratio_is_rejected(saved, monkeypatch):
    monkeypatch.setattr(limits, "_MIN_DECOMPRESSED_LIMIT", 1 << 20)
    with pytest.raises(InputError, match="decompresses to over"):
        read(saved(gzip.compress(b"a\n" * (1 << 21)), "a.gz"))


def test_an_id_column_is_named_as_such(saved):
    path = saved("request,step\n" + "".join(f"r{row},s{row % 3}\n" for row in range(300)))
    with pytest.raises(InputError, match=r"'request' looks like an id.*'step'"):
        read(path, event="request")
