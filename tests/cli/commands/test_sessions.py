import json
from pathlib import Path

import polars as pl
import pytest

import unbraid as ub
from benchmarks.session_logs import generate_service_log


@pytest.fixture
def clicks(tmp_path):
    rows = pl.read_csv(Path(__file__).parents[3] / "examples" / "clicks.csv").head(400)
    rows.write_csv(tmp_path / "clicks.csv")
    return rows


def test_the_summary_and_the_rows(command, clicks):
    status, out, _ = command("sessions", "clicks.csv", "--truth", "visit", "--evidence", "address", "-o", "out.csv")
    assert status == 0
    for words in "Open at once", "of links are expected to be right", "home > search", "Right links: 9", "'address'":
        assert words in out
    assert pl.read_csv("out.csv").drop("session", "confidence").equals(clicks)


def test_noise_is_said_to_have_no_sessions(command, clicks):
    clicks.select("time", pl.col("page").shuffle(0)).write_csv("noise.csv")
    status, out, _ = command("sessions", "noise.csv", "--save", "none.json", "--report", "none.html")
    assert status == 0
    assert "No sessions were found in 400 events" in out
    assert "No sessions were found" in Path("none.html").read_text(encoding="utf-8")
    assert "No sessions were found" in command("show", "none.json").out
    assert json.loads(command("sessions", "noise.csv", "--json").out)["any_found"] is False


def test_xes_has_a_trace_for_each_session_and_its_cases_are_not_used(command, clicks):
    summary = json.loads(command("sessions", "clicks.csv", "--known", "login", "-o", "out.xes", "--json").out)
    traces = ub.read("out.xes")
    assert traces.n_sequences == summary["sessions"]
    assert set(clicks["login"].drop_nulls()) < set(traces.cases)
    assert "own cases were not used" in command("sessions", "out.xes").out


def test_a_trained_process_is_saved_shown_and_applied(command, clicks):
    assert command("sessions", "clicks.csv", "--known", "visit", "--save", "shop.json").status == 0
    assert "search > results" in command("show", "shop.json").out
    summary = json.loads(command("sessions", "clicks.csv", "--model", "shop.json", "--truth", "visit", "--json").out)
    assert 0.7 < summary["accuracy"]["links"] < 1


@pytest.mark.parametrize(("option", "value"), [("--max-gap", "soon"), ("--truth", "nobody"), ("--starts", "door")])
def test_bad_options_are_named(command, clicks, option, value):
    status, _, err = command("sessions", "clicks.csv", option, value)
    assert status == 2
    assert value in err


def test_paths_of_long_symbols_are_numbered(command):
    steps = [f"The warehouse reports that the order was {verb}" for verb in ("placed", "paid", "refunded", "closed")]
    rows = [(visit, steps[step]) for visit in range(30) for step in ((0, 1, 3) if visit % 3 else (0, 2, 3))]
    pl.DataFrame(rows, ["visit", "event"], orient="row").write_csv("orders.csv")
    out = command("sessions", "orders.csv", "--known", "visit").out
    for words in "1 > 2 > 3", "1 > 4 > 3", f"4  {steps[2]}":
        assert words in out


def test_scoring_an_interleaved_log_by_a_process_says_that_its_sessions_were_found(command, clicks):
    command("sessions", "clicks.csv", "--known", "visit", "--save", "shop.json")
    assert "This input has no ids" in command("score", "shop.json", "clicks.csv").out
    assert "This input has no ids" not in command("score", "shop.json", "clicks.csv", "--case", "visit").out


def test_writing_the_surprises_of_an_interleaved_log_finds_its_sessions_once(command, clicks, monkeypatch):
    command("sessions", "clicks.csv", "--known", "visit", "--save", "shop.json")
    calls, surprise = [], ub.Process.surprise
    monkeypatch.setattr(ub.Process, "surprise", lambda *given: calls.append(1) or surprise(*given))
    command("score", "shop.json", "clicks.csv", "-o", "scored.csv")
    assert len(calls) == 1
    assert pl.read_csv("scored.csv")["surprise"].to_list() == pytest.approx(ub.load("shop.json").surprise("clicks.csv"))


def test_keys_are_named_and_traces_are_written(command):
    Path("app.log").write_text("\n".join(generate_service_log(0, "changing", 40)[0]), encoding="utf-8")
    assert "Found 40 sessions" in (out := command("sessions", "app.log", "-o", "app.otlp.json").out)
    assert "request_id, job_id" in out
    assert json.loads(Path("app.otlp.json").read_text(encoding="utf-8"))["resourceSpans"]
    for options, keys in (["--key", "user", "--max-gap", "1s"], ["user"]), (["--no-keys"], []):
        assert json.loads(command("sessions", "app.log", *options, "--json").out)["keys"] == keys
