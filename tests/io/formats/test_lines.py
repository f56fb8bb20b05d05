import pytest

from unbraid import InputError, fit, read
from unbraid.io import as_events


@pytest.mark.parametrize(
    ("text", "sequences"),
    [
        ("a b c\n\n a  b\r\n", [["a", "b", "c"], ["a", "b"]]),
        ("a, b,a\nb,a\n", [["a", "b", "a"], ["b", "a"]]),
        ("\nE1\nE2 \n\nE1\n\n", [["E1", "E2", None, "E1"]]),
        ("5 22 back 5\n7\n", [["5", "22", "back", "5"], ["7"]]),
    ],
)
def test_a_sequence_a_line_or_a_symbol_a_line(saved, text, sequences):
    assert read(saved(text, "symbols.txt")).sequences() == sequences


def test_sequences_of_one_event_stay_sequences_when_read_like_a_model(saved):
    training = read(saved("a b\n", "training.txt"))
    assert read(saved("a\nb\n", "new.txt"), like=training).sequences() == [["a"], ["b"]]


@pytest.mark.parametrize(
    "lines", [["1102002002121020111210112122011222020002"], ["AACGTTGCAACGTT", "ACCGTACCGTAAGG"], ["ab" * 9, "ééb" * 9]]
)
def test_a_symbol_per_character_is_detected(saved, lines):
    events = read(saved("\r\n".join(lines) + "\r\n", "symbols.txt"))
    assert (events.reading.format, events.sequences()) == ("characters", [list(line) for line in lines])
    assert read(saved("ab\n", "new.txt"), like=events).sequences() == [["a", "b"]]


@pytest.mark.parametrize(
    "lines",
    [
        ["com.example.OrderCreated", "com.example.OrderPaid"],
        ["10000001", "10000002"],
        ["-1.110001100011100011e+00", "2.222000222000222000e-01"],
        ["0a" * 20, "1b" * 20],
        ["AAAAAAAAAAAA"] * 9,
    ],
)
def test_long_symbols_are_not_split_into_characters(saved, lines):
    assert read(saved("\n".join(lines), "symbols.txt")).sequences() == [lines]


def test_the_character_format_can_be_named(saved):
    assert read(saved("to be\nor\n", "a.txt"), format="characters").sequences() == [list("to be"), list("or")]


def test_a_list_of_file_names_is_read_as_files(saved, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    saved("a b\n", "a.txt"), saved("c d\n", "b.txt")
    assert as_events(["a.txt", "b.txt"]).sequences() == [["a", "b"], ["c", "d"]]
    with pytest.raises(InputError, match=r"c\.log: no such file"):
        as_events(["a.txt", "c.log"])
    for symbols in ["a.txt", "b.txt", "a.txt"], ["a.txt", "close"]:
        assert as_events(symbols).sequences() == [symbols]


def test_a_list_of_sequence_strings_is_rejected_for_training():
    with pytest.raises(InputError, match=r"\[list\(s\) for s in strings\]"):
        fit(["AACGT", "ACCGT"])
    assert len(fit(["AACGT", "ACCGT"] * 9).surprise(["AACGT", "ACCGT"])) == 2
