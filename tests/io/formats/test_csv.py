import gzip
import io

import pytest

from unbraid import InputError, read, scan
from unbraid.io.formats import csv

CLEAN = "time,level,message\n2026-03-14 10:00:02,INFO,café\n2026-03-14 10:00:01,WARN,open file\n"
VARIANTS = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "title": "Export of March\n\n" + CLEAN,
    "padded title": "Export;;\n;;\n" + CLEAN.replace(",", ";"),
    "excel hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "spaces and quotes": CLEAN.replace(",", ", ").replace("open file", '"open file"'),
    "capitals": CLEAN.replace("time,level,message", "Time,LEVEL,Message"),
    "trailing separator": CLEAN.replace("é\n", "é,\n").replace("file\n", "file,\n"),
    "repeated header": CLEAN.replace("é\n", "é\ntime,level,message\n"),
}


@pytest.fixture(params=["whole", "by column"])
def select_parser(request, monkeypatch):
    if request.param == "by column":
        monkeypatch.setattr(csv, "_MIN_KERNEL_BYTES", 0)


@pytest.mark.usefixtures("select_parser")
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(saved, variant):
    for options in ({}, {"event": "message", "time": "time"}):
        events = read(saved(VARIANTS[variant]), **options)
        assert events.sequences() == [["open file", "café"]]
        assert events.table().shape == (2, 3)
    assert scan(saved(VARIANTS[variant]), batch_bytes=40).head_events.sequences() == [["open file", "café"]]


@pytest.mark.parametrize(
    ("encoding", "word"),
    [
        ("cp1252", "señal größe"),
        ("cp1252", "créé validé"),
        ("cp1250", "Przyjęcie zgłoszenia"),
        ("cp1251", "открыть файл"),
        ("koi8_r", "открыть файл"),
        ("cp1253", "Άνοιγμα αρχείου"),
        ("cp1254", "Başvuru alındı"),  # noqa: RUF001
        ("cp932", "ファイルを開く"),
        ("cp932", "注文の確認①が完了しました"),
        ("cp949", "파일 열기"),
        ("utf-16-be", "größe"),
    ],
)
def test_legacy_encodings_keep_their_letters(saved, encoding, word):
    assert read(saved(("n,event\n" + f"1,{word}\n" * 20).encode(encoding))).symbols == [word]


def test_a_table_is_recognised_on_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(CLEAN.encode()))))
    assert read("-").reading.event == ("message",)


@pytest.mark.parametrize("text", ["event\na\nb\n\nc\nNA\nnull\n", "n,event\n1,a\n2,b\n3,\n4,c\n5,NA\n6,null\n"])
def test_an_empty_cell_is_a_break_and_na_is_a_symbol(saved, text):
    assert read(saved(text)).sequences() == [["a", "b", None, "c", "NA", "null"]]


def test_numbers_keep_their_text(saved):
    assert read(saved("event\n7\n07\n7.0\n")).sequences() == [["7", "07", "7.0"]]


def test_cases_are_sequences_and_ties_keep_file_order(saved):
    events = read(saved("case,time,event\ny,2,z\nx,1,c\ny,2,a\nx,2,d\ny,1,first\n"), case="case", time="time")
    assert (events.sequences(), events.cases) == ([["first", "z", "a"], ["c", "d"]], ["y", "x"])
    assert events.to_frame()["event"].to_list() == ["z", "c", "a", "d", "first"]


def test_several_columns_make_one_symbol(saved):
    assert read(saved("a,b,n\nx,1,1\n,,2\nx,,3\n"), event=["a", "b"]).sequences() == [["x+1", None, "x+"]]


def test_a_table_without_a_header_loses_no_row(saved):
    assert read(saved("2026-03-14 10:00,a\n2026-03-14 10:01,b\n")).sequences() == [["a", "b"]]
    assert read(saved("a\nb\na\n")).sequences() == [["a", "b", "a"]]


def test_lines_count_titles_empty_rows_and_cells_of_several_lines(saved):
    assert read(saved('Title\nevent,note\na,"x\ny"\n\nb,z\n')).lines.tolist() == [3, 6]


def test_a_quote_inside_a_bare_cell_is_text(saved):
    assert read(saved('event,n\na"b,1\nc,2\nd"e,3\nf,4\n')).sequences() == [['a"b', "c", 'd"e', "f"]]


def test_date_and_time_in_two_columns_are_joined(saved):
    assert read(saved("date,time,event\n2026-01-02,08:00,b\n2026-01-01,09:00,a\n")).sequences() == [["a", "b"]]


def test_durations_in_a_column_called_time_do_not_sort_the_rows(saved):
    events = read(saved("event,time\na,0.5\nb,0.1\nc,0.7\nd,0.2\ne,0.9\n"))
    assert (events.sequences(), events.timestamps) == ([list("abcde")], None)
    assert "durations" in events.notes[0]


def test_free_text_becomes_templates_which_a_model_reuses(saved):
    events = read(saved("message\n" + "".join(f"sent mail {n} out\nopened the file {n}\n" for n in range(99))))
    assert events.symbols == ["opened the file <*>", "sent mail <*> out"]
    assert read(saved("message\nsent mail 5 out\n"), like=events).codes.tolist() == [1]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        (" \n\n", {}, "is empty"),
        ("time,event\n", {}, "no rows"),
        (bytes(range(256)) * 8, {}, "binary"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], {}, "damaged"),
        (CLEAN, {"event": "mesage"}, "no column 'mesage'.*'time', 'level', 'message'"),
        (CLEAN, {"time": "level"}, "line 2: 'INFO' in column 'level' is not a time"),
        (CLEAN, {"format": "xml"}, "no format 'xml'"),
        ("time,action,page\n1,a,b\n2,c,d\n", {}, "any of 'action', 'page'"),
        ("n,event\n1,a\n2,b,c\n3,a\n", {}, "line 3: 3 cells"),
        ('n,event\n1,a\n2,"b\n3,a\n', {}, "line 3: a quoted cell is not closed"),
        ("time,event\n03/04/2026,a\n04/04/2026,b\n", {}, "line 2.*day-first or month-first"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(saved, content, options, message):
    with pytest.raises(InputError, match=message) as error:
        read(saved(content), **options)
    assert "\n" not in str(error.value)


def test_a_missing_file_and_a_directory_are_named(tmp_path):
    with pytest.raises(InputError, match=r"nothing\.csv: no such file"):
        read(tmp_path / "nothing.csv")
    with pytest.raises(InputError, match="is a directory"):
        read(tmp_path)


@pytest.mark.usefixtures("select_parser")
def test_a_row_that_is_too_long_is_never_truncated_silently(saved):
    with pytest.raises(InputError, match="line 6,002: 4 cells"):
        read(saved("note,event,n\n" + "x,a,1\n" * 6000 + "x,y,b,2\n"))


def test_an_accent_is_one_symbol_however_it_is_composed(saved):
    assert read(saved("event\ncaf\u00e9\ncafe\u0301\n")).symbols == ["café"]


def test_a_spreadsheets_day_numbers_are_dates_if_the_column_says_so(saved):
    assert str(read(saved("date,event\n46095.5,a\n")).times[0]) == "2026-03-14T12:00:00.000000"
    assert "read as seconds" in read(saved("time,event\n46095.5,a\n")).notes[0]


def test_measurements_and_empty_columns_are_not_events(saved):
    with pytest.raises(InputError, match="no column looks like events"):
        read(saved("user,amount\n" + "".join(f"u1,{n}.5\n" for n in range(9))))
    with pytest.raises(InputError, match="empty in every row"):
        read(saved("n,event\n1,\n2,\n"))
