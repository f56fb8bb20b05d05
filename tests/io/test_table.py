"""Table layouts, column types and rows that are not data."""

import base64
import json
from datetime import datetime
from uuid import UUID

import pandas as pd
import polars as pl
import pytest

import unbraid as ub
from unbraid.io import write_table
from unbraid.io.bed import read_bed

WIDE = "id,t1,t2,t3,t4\n1,school,school,work,\n2,school,,work,work\n3,,work,work,NA\n"
WIDE_SEQUENCES = [["school", "school", "work"], ["school", None, "work", "work"], ["work", "work"]]


@pytest.mark.parametrize("format", [None, "wide"])
def test_a_wide_table_has_a_sequence_per_row(format, saved, tmp_path):
    events = ub.read(saved(WIDE), format=format)
    assert (events.sequences(), events.cases) == (WIDE_SEQUENCES, ["1", "2", "3"])
    assert ub.read(pd.read_csv(saved(WIDE)), format=format).sequences() == WIDE_SEQUENCES
    assert ub.read(saved(WIDE), like=ub.fit(events)).sequences() == WIDE_SEQUENCES
    ub.write(events, tmp_path / "long.csv")
    assert ub.read(tmp_path / "long.csv", case="id").sequences() == WIDE_SEQUENCES


def test_wide_columns_are_distinguished_from_covariates_by_their_values(saved):
    months = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug"]
    sequences = [["school"] * row + ["work"] * (8 - row) for row in range(9)]
    rows = [["male", "urban", *months], *(["yes", "no", *sequence] for sequence in sequences)]
    assert ub.read(saved("\n".join(map(",".join, rows)))).sequences() == sequences


@pytest.mark.parametrize("separator", ["", " ", "-", " > "])
def test_a_cell_can_hold_a_sequence(separator):
    sequences = [list("ACGTACGT"), list("GGCCGGCCA")]
    frame = pl.DataFrame({"class": ["+", "-"], "sequence": list(map(separator.join, sequences))})
    assert ub.read(frame).sequences() == sequences


def test_the_standard_process_mining_columns_give_the_cases(saved):
    events = ub.read(saved(",concept:name,org:resource,case:concept:name\n0,a,x,L1\n1,b,y,L1\n2,a,x,L2\n"))
    assert (events.sequences(), events.cases) == ([["a", "b"], ["a"]], ["L1", "L2"])


def test_an_unused_case_column_is_reported(saved):
    path = saved("Case ID,activity\n1,a\n2,b\n")
    assert "'Case ID'" in ub.read(path).notes[0]
    assert ub.read(path, case="Case ID").notes == ()


def test_categories_keep_their_order():
    levels, values = ["low", "medium", "high"], ["high", "low", "medium", "low"]
    assert ub.read(pd.DataFrame({"event": pd.Categorical(values, levels)})).symbols == levels
    assert ub.read(pl.DataFrame({"event": pl.Series(values, dtype=pl.Enum(levels))})).symbols == levels


@pytest.mark.parametrize(
    ("first", "last"),
    [("s,,ms\n", ""), ("[UTC],(name),-\n", ""), ("", "Total,,6\n"), ("", ",Sum,6\n"), ("s,,ms\n", "TOTAL:,,6\n")],
)
def test_units_and_totals_are_not_events(first, last, saved):
    events = ub.read(saved(f"time,event,duration\n{first}1,a,1\n2,b,2\n3,a,3\n{last}"))
    assert events.sequences() == [["a", "b", "a"]]
    assert events.timed
    assert len(events.notes) == bool(first) + bool(last)
    assert events.table().height == 3


def test_an_event_named_like_a_unit_or_a_total_is_kept(saved):
    assert ub.read(saved("time,event\n1,s\n2,b\n3,total\n")).sequences() == [["s", "b", "total"]]


def test_small_numbers_survive_a_workbook(tmp_path):
    values = [1e-12, 3.14159265358979, 2.0]
    write_table(pl.DataFrame({"event": ["a", "b", "a"], "p": values}), tmp_path / "a.xlsx")
    ub.write(ub.read(tmp_path / "a.xlsx"), tmp_path / "b.xlsx")
    assert ub.read(tmp_path / "b.xlsx").column("p").cast(pl.Float64).to_list() == values


def test_every_xes_event_has_a_name(saved, tmp_path):
    events = ub.read(saved("case,event\n1,a\n1,\n1,b\n"), case="case")
    ub.write(events, tmp_path / "a.xes")
    assert (tmp_path / "a.xes").read_text().count('    <string key="concept:name"') == 3
    assert ub.read(tmp_path / "a.xes").sequences() == [["a", None, "b"]]


def test_parquet_with_a_fixed_offset(tmp_path):
    times = pl.Series([datetime(2026, 3, 14, 15)]).dt.replace_time_zone("UTC").dt.convert_time_zone("Israel")
    pl.DataFrame({"time": times, "event": ["a"]}).write_parquet(path := tmp_path / "a.parquet")
    schema = pl.read_parquet_metadata(path)["ARROW:schema"].encode()  # Polars cannot write an offset itself.
    patched = base64.b64encode(base64.b64decode(schema).replace(b"Israel", b"+05:30"))
    path.write_bytes(path.read_bytes().replace(schema, patched))
    events = ub.read(path)
    assert events.times.tolist() == [datetime(2026, 3, 14, 15)]
    ub.write(events, tmp_path / "a.csv")
    assert ub.read(tmp_path / "a.csv").times.tolist() == events.times.tolist()


def test_parquet_with_uuid_and_json_columns(tmp_path):
    case = UUID(int=1 << 127)
    payload = pl.Series(["{}", "[]"]).ext.to(pl.Extension("arrow.json", pl.String))
    pl.DataFrame({"event": ["a", "b"], "case": [case.bytes] * 2, "payload": payload}).write_parquet(tmp_path / "a.pq")
    events = ub.read(tmp_path / "a.pq", case="case")
    assert events.cases == [str(case)]
    for name in ("b.csv", "b.jsonl", "b.xlsx", "b.parquet"):
        ub.write(events, tmp_path / name)
        assert ub.read(tmp_path / name, case="case").cases == [str(case)]
    assert json.loads((tmp_path / "b.jsonl").read_text().splitlines()[0])["payload"] == "{}"


@pytest.mark.parametrize(
    "text", ["@r1\nACGT\n+\nIIII\n@r2\nGGCC\n+\nIIII\n\n", "@r1\nAC\nGT\n+\nII\n@I\n@r2\nGGCC\n+r2\n+III\n"]
)
@pytest.mark.parametrize("name", ["reads.fq", "reads.txt"])
def test_fastq_with_blank_lines_or_wrapped_records(text, name, saved):
    assert ub.read(saved(text, name)).sequences() == [list("ACGT"), list("GGCC")]


def test_bed_lines_without_a_coding_part_or_a_name(saved):
    events = ub.read(saved(">chr1\n" + "ACGT" * 25, "a.fa"))
    lines = (
        "chr1\t0\t50\tgene\t0\t+\t5\t45\t0\t2\t10,10,\t0,40,\nchr1\t60\t90\tlnc\t0\t+\t60\t60\t0\t2\t10,10,\t0,20,\n"
    )
    assert "no coding part were left out: 1" in read_bed(saved(lines, "a.bed"), events).notes[0]
    with pytest.raises(ub.InputError, match="line 1: the sequence name is empty"):
        read_bed(saved('""\t0\t4\n', "b.bed"), events)


def test_a_wide_table_may_end_its_rows_with_a_separator(saved):
    path = saved("id,t1,t2,t3,\n" + "".join(f"{row},a,b,a,\n" for row in range(5)))
    assert ub.read(path).sequences() == [["a", "b", "a"]] * 5


def test_numbered_columns_that_are_sorted_as_text_are_read_by_number(saved):
    numbers = sorted(map(str, range(1, 12)))
    path = saved(
        ",".join(f"t{each}" for each in numbers) + "\n" + (",".join(f"s{each}" for each in numbers) + "\n") * 3
    )
    assert ub.read(path).sequences()[0] == [f"s{number}" for number in range(1, 12)]


def test_only_delimited_text_has_a_row_of_totals(saved):
    lines = [f'{{"event": "{event}", "amount": "7"}}\n' for event in ("add", "add", "pay", "total")]
    assert ub.read(saved("".join(lines), "a.jsonl")).sequences() == [["add", "add", "pay", "total"]]


def test_fastq_lines_may_end_in_spaces(saved):
    assert ub.read(saved("@r1 \nACGT \n+ \nIIII \n", "a.fastq")).sequences() == [list("ACGT")]


@pytest.mark.parametrize("layout", ["{}", "```json\n{}\n```\n", "// An export\n{}"])
def test_a_json_array_may_hold_nan_and_follow_markup(layout, saved):
    array = '[\n  {"event": "open", "size": NaN},\n  {"event": "close", "size": 1}\n]'
    assert ub.read(saved(layout.format(array), "a.json")).sequences() == [["open", "close"]]


def test_sequences_of_letters_are_written_as_fasta(tmp_path):
    ub.write(ub.io.as_events([["A", "C", None, "G"], ["T"] * 61]), path := tmp_path / "a.fa")
    assert path.read_text() == ">1\nAC-G\n>2\n" + "T" * 60 + "\nT\n"
    with pytest.raises(ub.InputError, match="one letter"):
        ub.write(ub.io.as_events(["open", "close"]), path)
