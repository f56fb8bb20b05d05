"""FASTA, JSON Lines, Parquet, workbooks and XES, and several files at once."""

import bz2
import io
import json
import zipfile
from datetime import datetime

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from unbraid import InputError, read, write
from unbraid.io import write_parts

XES = """<?xml version="1.0" encoding="UTF-8"?>
<log xmlns="http://www.xes-standard.org/"><string key="concept:name" value="The log"/>
<global scope="event"><string key="concept:name" value="none"/></global>
<trace><string key="concept:name" value="t1"/>
<event><string key="concept:name" value="b &amp; é"/><date key="time:timestamp" value="2026-03-14T10:00:00+02:00"/>
<int key="cost" value="5"><string key="concept:name" value="nested"/></int></event>
<event><string key="concept:name" value="a"/><date key="time:timestamp" value="2026-03-14T09:00:00Z"/></event></trace>
<trace><event><string key="concept:name" value="a"/><date key="time:timestamp" value="2026-03-14T09:30:00Z"/></event>
<string key="concept:name" value="t2"/></trace></log>"""
TEXT = st.text(st.sampled_from("ab7 0.,;\t\"'<>&é\n\\日"), min_size=1, max_size=5).filter(lambda s: s == s.strip())


@pytest.mark.parametrize("name", ["a.csv", "a.tsv.gz", "a.jsonl.xz", "a.parquet", "a.xlsx", "a.xes", "a.xes.csv.zst"])
@settings(max_examples=12)
@given(rows=st.lists(st.tuples(st.datetimes(datetime(1971, 1, 1), datetime(2100, 1, 1)), TEXT, TEXT), min_size=1))
def test_output_reads_back_the_same(tmp_path_factory, name, rows):
    path = tmp_path_factory.mktemp("rows") / name
    events = read(pl.DataFrame(rows, ["time", "event", "case"], orient="row"), case="case")
    write(events, path, label=np.arange(len(rows)))
    again = read(path, event="event", time="time", case="case")
    back = again.column("label").cast(pl.Int64).arg_sort()
    assert again.to_frame()[back].equals(events.to_frame())
    assert again.sequences() == events.sequences()


def test_a_protein_keeps_its_n_and_a_model_remembers_the_molecule(saved):
    protein = read(saved(">p β-globin\nMNLEX*\n", "proteins"))
    assert protein.sequences() == [["M", "N", "L", "E", None, None]]
    assert read(saved(">q\nGANT\n", "b.fa"), like=protein).sequences() == [list("GANT")]


def test_a_json_log_gives_nested_keys_and_templates_and_keeps_other_lines(saved):
    rows = [{"ts": 1773500966 - n, "msg": f"user {n} left", "http": {"id": 7}, "tags": ["a"]} for n in range(2)]
    events = read(saved("{}\n  at line 5\n{}\n".format(*map(json.dumps, rows)), "app.log"), case="http.id")
    assert (events.sequences(), events.cases, events.lines.tolist()) == ([["user <*> left"] * 2], ["7"], [1, 3])
    assert events.table().row(0) == (1773500966, "user 0 left", 7, '["a"]', "  at line 5")


@pytest.mark.parametrize("form", [lambda rows: "\n".join(map(json.dumps, rows)), lambda r: json.dumps(r, indent=1)])
@pytest.mark.parametrize("copies", [1, 1500])
def test_json_symbols_are_text_as_written(saved, form, copies):
    rows = [{"a": {"event": value}} for value in (7, "07", 7.5, None)] * copies
    assert read(saved(form(rows), "a.json"), event="a.event").sequences() == [["7", "07", "7.5", None] * copies]


def test_a_workbook_with_a_title_and_a_sheet_of_notes(saved):
    file = io.BytesIO()
    with xlsxwriter.Workbook(file, {"default_date_format": "dd/mm/yy hh:mm"}) as book:
        book.add_worksheet("About").write_column(0, 0, ["event", "note"])
        sheet = book.add_worksheet("Data")
        sheet.write(0, 0, "Export of March")
        for index, row in enumerate([["Time", "Event"], [datetime(2026, 4, 3, 10), 7], [datetime(2026, 4, 3), "07"]]):
            sheet.write_row(index + 2, 1, row)
    path = saved(file.getvalue(), "a.xlsx")
    events = read(path)
    assert (events.sequences(), events.lines.tolist()) == ([["07", "7"]], [4, 5])
    assert events.times[0] == np.datetime64("2026-04-03T10")
    assert read(path, sheet="About").symbols == ["note"]


def test_xes_gives_its_traces_and_takes_sessions(saved, tmp_path):
    events = read(saved(XES, "export.xml"))
    assert (events.sequences(), events.cases) == ([["b & é", "a"], ["a"]], ["t1", "t2"])
    assert events.table()["cost", "cost.concept:name"].row(0) == (5, "nested")
    write(events, tmp_path / "out.xes", session=[4, 9, 4])
    again = read(tmp_path / "out.xes")
    assert (again.sequences(), again.cases) == ([["b & é", "a"], ["a"]], ["4", "9"])
    assert again.column("input:case:concept:name").to_list() == ["t1", "t2", "t1"]
    assert read(write_parts(events, [0, 1, 1], tmp_path)[1]).sequences() == [["a"], ["a"]]


def test_traces_of_one_name_stay_apart(saved):
    assert read(saved(XES.replace("t2", "t1"), "a.xes")).n_sequences == 2


@pytest.mark.parametrize(
    ("name", "traces", "size"),
    [("receipt.xes.gz", 1434, 8577), ("roadtraffic100traces.xes", 100, 390), ("running-example.xes", 6, 42)],
)
def test_real_xes_files_give_their_counts(real_data, name, traces, size):
    events = read(real_data / "xes" / name)
    assert (events.n_sequences, len(events), events.timestamps is not None) == (traces, size, True)


def test_other_compressions_are_opened(saved):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("a.csv", "n,event\n1,a\n")
    for content in archive.getvalue(), bz2.compress(b"n,event\n1,a\n"):
        assert read(saved(content, "packed")).symbols == ["a"]


def test_tables_with_times_are_merged_and_each_row_knows_its_file(saved, tmp_path):
    paths = [
        saved("time,event\n1000000001,a\n1000000003,c\n", "a.csv"),
        saved('{"Event": "b", "Time": 1000000002, "x": true}', "b.jsonl"),
    ]
    events = read(paths)
    assert events.sequences() == [["a", "b", "c"]]
    assert events.table().row(2) == (str(paths[1]), "1000000002", "b", True)
    assert read(paths, case="file").sequences() == [["a", "c"], ["b"]]
    with pytest.raises(InputError, match="is the input"):
        write(events, paths[1])


def test_logs_share_their_templates_and_are_merged_by_time(saved, tmp_path):
    saved("2026-03-14 10:00:00 INFO login for user ann\n2026-03-14 10:00:02 INFO bye", "a.log")
    saved("2026-03-14 10:00:01 INFO login for user bob\n", "b.log")
    events = read(tmp_path / "*.log")
    assert (events.sequences(), events.lines.tolist()) == ([["login for user <word>"] * 2 + ["bye"]], [1, 2, 1])


@pytest.mark.parametrize(("name", "head"), [("csv", "event\n"), ("txt", ""), ("fa", ">r\n")])
def test_no_transition_runs_from_one_untimed_file_into_the_next(saved, name, head):
    paths = [saved(head + "A\nC\n", f"a.{name}"), saved(head + "G\nA\n", f"b.{name}")]
    assert read(paths).sequences() == [["A", "C"], ["G", "A"]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"event": "a"}\n{"event": "b', "line 2: broken JSON"),
        ("a.json", "[1, 2]", "an object for each event"),
        ("a.xes", XES[:-30], "line 9: broken XML"),
        ("a.xes", "<html/>", "no XES events"),
        ("a.parquet", b"PAR1\0\0\0", "not a complete Parquet file"),
        ("a.xlsx", b"\xd0\xcf\x11\xe0\0\0", "not a workbook"),
        ("a.fa", ">a\nAC=GT\n", "'=' is not a base"),
    ],
)
def test_a_damaged_file_gets_a_message(saved, name, content, message):
    with pytest.raises(InputError, match=message):
        read(saved(content, name))


def test_the_sentences_of_a_json_log_become_templates_under_any_key(saved):
    text = "".join(json.dumps({"event": f"user {n} logged in"}) + "\n" for n in range(30))
    assert read(saved(text, "a.log")).symbols == ["user <*> logged in"]
