"""Verdicts, their reasons, accepted false alarms, and saved baselines."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import unbraid as ub
from unbraid.anomalies import Checker
from unbraid.anomalies.learning import create_training_batch

FAULTS = [
    ("open pick boom pay pack ship", "new message", 3, "'boom' never occurs"),
    ("boom", "new message", 1, "'boom' never occurs"),
    ("pay pack ship", "unexpected step", 1, "never starts with 'pay'; expected 'open' (100%)"),
    ("open pick pack ship", "unexpected step", 3, "'pack' never follows 'pick'; expected 'pay'"),
    ("open pick pay pack", "early end", 4, "missing step: 'ship' does not occur"),
    ("open", "early end", 1, "never ends after 'open'; expected 'pick'"),
    (
        "open pick pick pay pack pack pack ship",
        "missing step",
        3,
        "'pick' occurs 2 times, where normal sequences with 3",
    ),
    ("open pick pay pack pack pack pack ship", "extra step", 7, "'pack' occurs 4 times"),
]


@pytest.fixture
def normal(orders):
    return ub.baseline(orders(2000))


@pytest.mark.parametrize(("session", "kind", "line", "expected_text"), FAULTS)
def test_each_fault_has_its_reason_and_line(normal, session, kind, line, expected_text):
    (row,) = normal.check([session.split()]).to_dicts()
    assert (row["anomalous"], row["kind"], row["line"]) == (True, kind, line)
    assert expected_text in row["reason"]
    assert normal.threshold < row["score"] < np.inf


def test_normal_sessions_have_no_reason_and_a_break_is_no_fault(normal, orders):
    rows = normal.check([*orders(200, seed=1), ["open", "pick", None, "pay", "pack", "ship"]])
    assert not rows["anomalous"].any()
    assert rows["reason"].null_count() == 201


def test_transition_can_be_improbable_only_at_order_2():
    normal = ub.baseline([list("axbcxd"), list("cxdaxb")] * 200)
    assert "'d' never follows 'a' then 'x'; expected 'b'" in normal.check([list("cxdaxd")])["reason"][0]
    assert not normal.check([list("axbcxd")])["anomalous"][0]


def test_anomalous_sequences_rank_by_how_much_of_them_is_unusual(normal):
    sessions = ["open pick boom pay pack ship", "open boom bang pay ship", "boom bang boom crash bang"]
    rows = normal.check([session.split() for session in sessions])
    assert rows["anomalous"].all()
    assert (rows["score"].diff()[1:] > 1).all()


def test_several_extra_steps_add_up_where_one_is_too_weak(orders):
    detectors = ub.baseline(orders(50)).detectors
    (detector,) = (each for each in detectors if each.name == "count")
    events = ub.io.as_events([["open", "pick", "pay", "pack", "ship", *extra] for extra in (["pay"], ["pay", "ship"])])
    one, two = detector.score(create_training_batch(events, ub.io.as_events(orders(50)).symbols, ())[0], {})[0].values
    assert two == pytest.approx(2 * one)


def test_a_new_symbol_is_the_most_surprising():
    normal = ub.baseline(list("abc") * 200)
    rows = normal.check(list("azbc"))
    assert rows["kind"].to_list() == [None, "new message", None, None]
    assert rows["score"].to_list() == normal.scores(list("azbc")).tolist()
    assert normal.surprise(list("azbc")).argmax() == 1


def test_saved_templates_are_used_unchanged(tmp_path, orders, as_text):
    (tmp_path / "a.log").write_bytes(as_text(orders(300), "log"))
    normal = ub.baseline(ub.read(tmp_path / "a.log", case="order"))
    text = as_text(orders(20, seed=1), "log") + b"2026-03-14 09:00:00.000 ERROR a disk is on fire\n"
    (tmp_path / "b.log").write_bytes(text)
    (row,) = normal.check(tmp_path / "b.log").filter("anomalous").to_dicts()
    assert (row["case"], row["kind"], row["line"]) == (None, "new message", text.count(b"\n"))
    assert normal.label(tmp_path / "b.log")["anomalous"].arg_true().to_list() == [len(ub.read(tmp_path / "b.log")) - 1]
    rows = normal.check(ub.read([tmp_path / "a.log", tmp_path / "b.log"], like=normal))
    assert rows.filter(kind="new message").select("file", "line").row(0) == (str(tmp_path / "b.log"), row["line"])


def test_a_gap_longer_than_the_timeout_starts_a_new_session(normal):
    session = ["open", "pick", "pay", "pack", "ship"]
    table = pl.DataFrame({"event": session * 2, "time": [0, 1, 2, 3, 13, 24, 25, 26, 27, 28], "id": 7})
    events = ub.read(table, time="time", case="id")
    assert normal.check(events)["anomalous"].to_list() == [True]
    assert normal.check(events, timeout=10).select("case", "events", "anomalous").rows() == [(7, 5, False)] * 2
    for data, timeout in (events, 0), (events, "5"), ([session], 5):
        with pytest.raises(ub.InputError, match="timeout"):
            normal.check(data, timeout=timeout)


def test_least_recently_active_session_is_evicted(normal):
    checker = Checker(normal, max_open_sessions=2)
    batches = [ub.read(pl.DataFrame({"event": ["open"], "id": [case]}), case="id") for case in "abac"]
    assert [checker.feed(batch)["case"].to_list() for batch in batches] == [[], [], [], ["b"]]
    assert (len(checker.sessions), checker.sessions.evicted_count) == (2, 1)


def test_accepted_findings_are_normal_and_others_remain_anomalous(normal, tmp_path):
    sessions = [session.split() for session, *_ in FAULTS]
    before = normal.check(sessions)
    one = normal.accept(sessions, lines=[before["line"][3]])
    assert one.check(sessions)["anomalous"].to_list() == [index != 3 for index in range(len(FAULTS))]
    one.accept(sessions).save(tmp_path / "all.json")
    loaded = ub.load(tmp_path / "all.json")
    assert not loaded.check(sessions)["anomalous"].any()
    assert loaded.check([["open", "ship", "open", "bang"]])["anomalous"].all()
    with pytest.raises(ub.InputError, match="no finding is reported on line 1"):
        normal.accept(sessions, lines=[1])


def test_accepted_stream_findings_are_saved(tmp_path):
    normal, faulty = ub.baseline([1, 2, 3] * 200), [1, 2, 9, 3, 2, 3, 1, 1]
    normal.accept(faulty, lines=[3, 5]).save(tmp_path / "a.json")
    assert ub.load(tmp_path / "a.json").check(faulty).filter("anomalous")["line"].to_list() == [8]


def test_format_1_sample_loads():
    normal = ub.load(Path(__file__).parents[1] / "store/samples/baseline-1.json")
    rows = normal.check([list("abbcc"), list("abbc"), list("abzc"), list("ac")])
    assert rows["anomalous"].to_list() == [False, True, False, True]


@pytest.mark.parametrize(
    "invalid_fields",
    [{"steps": [[0, 99]]}, {"amounts": [[99, 0, 1]]}, {"chain": None}, {"conditions": [[0, 99, 1]]}, {"priors": []}],
)
def test_inconsistent_saved_baseline_raises(normal, tmp_path, invalid_fields):
    normal.save(tmp_path / "a.json")
    saved = json.loads((tmp_path / "a.json").read_text())
    (tmp_path / "a.json").write_text(json.dumps({**saved, "model": saved["model"] | invalid_fields}))
    with pytest.raises(ub.InputError, match="damaged"):
        ub.load(tmp_path / "a.json")


def test_events_without_the_case_column_of_the_baseline_raise():
    normal = ub.baseline(ub.read("examples/orders.log", case="order"))
    assert len(normal.check(ub.read("examples/orders-today.log", like=normal))) == 200
    with pytest.raises(ub.InputError, match="like=baseline"):
        normal.check(ub.read("examples/orders-today.log"))
