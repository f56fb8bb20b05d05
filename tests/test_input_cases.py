"""Small inputs that break tools of this kind, each with the right result."""

import csv
import zipfile

import numpy as np
import pytest

import unbraid as ub
from unbraid.cli import run

UNSAFE_TEXTS = ["=1+1", "<b>x</b>", "[red]x", 'a"b', "\x1b[2Jx"]


@pytest.fixture(autouse=True)
def change_to_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def count_transitions(chain):
    """How often each symbol follows each other."""
    counted = zip(chain.ngram_counts.ngrams[:, -2:].tolist(), chain.ngram_counts.counts.tolist(), strict=True)
    return {chain.symbols[a] + chain.symbols[b]: number for (a, b), number in counted if min(a, b) >= 0}


def test_a_symbol_that_nothing_follows_is_in_the_alphabet():
    chain = ub.fit([["a", "b", "c"], ["a", "b"]], order=1)
    assert chain.symbols == ["a", "b", "c"]
    assert not np.isnan(chain.matrix).any()
    assert sum(chain.predict(["c"]).values()) == pytest.approx(1)
    assert len(chain.sample(50)) == 50


def test_no_transition_crosses_from_one_sequence_to_the_next(saved):
    table = ub.read(saved("case,event\n1,a\n1,b\n2,c\n2,d\n"), case="case")
    for data in [["a", "b"], ["c", "d"]], table:
        assert count_transitions(ub.fit(data, order=1)) == {"ab": 1, "cd": 1}


def test_an_empty_cell_is_a_break_whose_row_stays(saved):
    events = ub.read(saved("n,event\n1,a\n2,b\n3,\n4,c\n5,NA\n6,null\n"))
    assert count_transitions(ub.fit(events, order=1)) == {"ab": 1, "cNA": 1, "NAnull": 1}
    ub.write(events, "out.csv", source=ub.split(events).label(events))
    assert [row[2] == "" for row in read_rows("out.csv")[1:]] == [False, False, True, False, False, False]


def test_periodic_chains_and_closed_classes_have_the_shares_of_the_data():
    assert ub.fit(["a", "b"] * 50, order=1).marginal == pytest.approx([0.5, 0.5])
    assert ub.fit([["a"] * 75, ["b"] * 25], order=1).marginal == pytest.approx([0.75, 0.25])


def test_an_unseen_symbol_is_the_greatest_surprise_and_is_named():
    surprise = ub.fit(["a", "b"] * 50).surprise(["a", "z", "b"])
    assert np.isfinite(surprise).all()
    assert surprise.argmax() == 1
    (reason,) = (
        ub.baseline([["a", "b", "a"]] * 50).check([["a", "z", "b"], ["a", "b", "a"]]).filter("anomalous")["reason"]
    )
    assert "z" in reason
    assert "new" in reason.lower()


def test_numbers_keep_their_text(saved):
    events = ub.read(saved("event\n" + "7\n07\n7.0\n" * 5))
    ub.fit(events).save("model.json")
    assert sorted(ub.load("model.json").symbols) == ["07", "7", "7.0"]
    ub.write(events, "out.csv")
    assert read_rows("out.csv")[1:4] == [["7"], ["07"], ["7.0"]]


def test_equal_times_keep_the_order_of_the_file(saved):
    events = ub.read(saved("time,case,event\n5,1,z\n5,2,x\n5,1,a\n4,1,m\n"), time="time", case="case")
    assert events.sequences() == [["m", "z", "a"], ["x"]]


def test_offsets_count(saved):
    events = ub.read(saved("time,event\n2026-03-14T09:00:00Z,late\n2026-03-14T10:30:00+02:00,early\n"))
    assert events.sequences() == [["early", "late"]]


def test_the_order_of_day_and_month_is_never_guessed(saved):
    with pytest.raises(ub.InputError, match="day-first or month-first"):
        ub.read(saved("time,event\n03/04/2026,a\n04/04/2026,b\n"))


def test_fasta_ignores_case_and_breaks_at_n_and_at_each_record(saved):
    events = ub.read(saved(">one\r\nacNN\r\nGt\r\n>two\r\nAG\r\n", "in.fa"))
    assert count_transitions(ub.fit(events, order=1)) == {"AC": 1, "GT": 1, "AG": 1}
    assert events.table().row(4) == ("one", 5, "G")


def test_a_stack_trace_stays_with_its_entry(saved):
    entry = "2026-03-14 10:00:00 ERROR failed\n\tat a.b(C.java:1)\n\tat d.e(F.java:2)"
    ub.write(ub.read(saved(entry + "\n2026-03-14 10:00:01 INFO done\n", "in.log")), "out.csv")
    header, first, _ = read_rows("out.csv")
    assert first[header.index("text")] == entry


def test_a_baseline_reads_a_log_with_its_saved_templates(saved):
    normal = "".join(f"2026-03-14 10:00:00 INFO {word} file {n}\n" for n in range(60) for word in ("open", "shut"))
    ub.baseline(saved(normal, "normal.log")).save("model.json")
    model, new = ub.load("model.json"), saved("2026-03-15 10:00:00 INFO a fire\n" + normal, "new.log")
    assert ub.read(new, like=model).symbols == [*ub.read("normal.log").symbols, "a fire"]
    assert "new" in model.check(new)["reason"][0].lower()


def test_a_single_event_and_a_first_event_are_scored():
    checked = ub.baseline([["a", "b", "c"]] * 2000).check([["c"], ["z", "b", "c"], ["a", "b", "c"]])
    assert checked["anomalous"].to_list() == [True, True, False]


def test_em_that_stops_at_its_limit_warns(monkeypatch):
    monkeypatch.setattr("unbraid.mixtures.overlapping.em.MAX_ITERATIONS", 1)
    sources = [ub.Chain.from_matrix(np.roll(np.eye(4), shift, 1) * 0.8 + 0.05, list("abcd")) for shift in (1, 3)]
    model = ub.unmix(ub.Mixture(sources, weights=[0.6, 0.4]).sample(3000))
    assert not model.converged
    assert "not converged" in repr(model)


def test_a_table_with_one_plausible_column_needs_no_option(saved, capsys):
    rows = "".join(f"{n},INFO,{['ping', 'pong'][n % 2]},{['up', 'down'][n % 2]}\n" for n in range(40))
    assert run(["split", saved("time,level,message,x\n" + rows).name]) == 0
    assert "symbols from 'message'" in capsys.readouterr().out
    assert run(["split", saved("time,level,message,action\n" + rows).name]) == 2
    assert "'message', 'action'" in capsys.readouterr().err


def test_text_stays_text(saved, capsys):
    path = saved("".join(f"{symbol}\n" for symbol in UNSAFE_TEXTS * 20), "in.txt").name
    assert run(["split", path, "--format", "lines", "-o", "out.xlsx"]) == 0
    shown = capsys.readouterr().out
    assert ("\x1b" in shown, "[red]x" in shown) == (False, True)
    assert b"<f>" not in zipfile.ZipFile("out.xlsx").read("xl/worksheets/sheet1.xml")
    assert ub.read("out.xlsx").sequences()[0][:4] == UNSAFE_TEXTS[:4]
    ub.write(ub.read(path, format="lines"), "out.csv")
    assert [row[1] for row in read_rows("out.csv")[1:6]] == ["'=1+1", *UNSAFE_TEXTS[1:]]


def test_a_column_of_the_input_is_never_replaced(saved, capsys):
    assert run(["split", saved("event,source\n" + "a,mine\nb,mine\n" * 20).name, "-o", "out.csv"]) == 0
    assert "'source_2'" in capsys.readouterr().out
    assert read_rows("out.csv")[:2] == [["event", "source", "source_2"], ["a", "mine", "0"]]


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.jsonl.gz", "out.xlsx", "out.xes"])
def test_the_input_is_never_lost_and_no_partial_file_is_left(saved, tmp_path, monkeypatch, name):
    path = saved("event\na\nb\n", "in.csv").name
    assert run(["split", path, "-o", path]) == 2

    def raise_interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("os.fsync", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        ub.write(ub.read(path), name)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("in.csv", "event\na\nb\n")]
