import io
import json
import signal
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from tests.explain.logs import EXAMPLE

EXAMPLES = Path(__file__).parents[3] / "examples"
NORMAL, TODAY = EXAMPLES / "orders.log", EXAMPLES / "orders-today.log"
FAULTY = ["3040", "3090", "3130", "3170"]


@pytest.fixture
def learned(command):
    return command("baseline", NORMAL, "--case", "order", "--save", "normal.json")


def test_baseline_says_what_the_data_supports(learned):
    assert learned.status == 0
    assert "supports a false-alarm rate of 0.005, not 0.001" in " ".join(learned.out.split())


def test_exit_status_is_1_on_an_incident(command, learned):
    assert command("check", "normal.json", NORMAL).status == 0
    outcome = command("check", "normal.json", TODAY, "-o", "out.csv")
    assert outcome.status == 1
    assert "Flagged 4 of 200 sequences" in outcome.out
    assert (
        pl.read_csv("out.csv", infer_schema=False).filter(anomalous="true")["order"].unique().sort().to_list() == FAULTY
    )


def test_a_pipe_gives_the_findings_of_the_file(command, learned, monkeypatch):
    findings = json.loads(command("check", "normal.json", TODAY, "--json", "--timeout", "1m").out)["findings"]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(TODAY.read_bytes())))
    outcome = command("check", "normal.json", "-", "--follow", "--json", "--timeout", "60")
    assert outcome.status == 1
    alerts = [json.loads(line) for line in outcome.out.splitlines()]
    for status in "open", "closed":
        keys = "case", "kind", "line", "event"
        found = sorted([alert[key] for key in keys] for alert in alerts if alert["status"] == status)
        assert found == [[finding[key] for key in keys] for finding in findings]


def test_a_false_alarm_is_accepted(command, learned):
    line = json.loads(command("check", "normal.json", TODAY, "--json").out)["findings"][2]["line"]
    assert "Flagged 3 of" in command("check", "normal.json", TODAY, "--accept", line, "--save", "normal.json").out
    assert command("check", "normal.json", TODAY, "--accept", "all", "--save", "normal.json").status == 0
    assert command("check", "normal.json", TODAY).status == 0


@pytest.mark.parametrize(
    "options",
    [
        "--timeout soon",
        "--timeout 0",
        "--accept 3",
        "--accept x --save b.json",
        "-f -o a.csv",
        "--from-end",
        "-o normal.json",
    ],
)
def test_bad_options_are_rejected(command, learned, options):
    outcome = command("check", "normal.json", TODAY, *options.split())
    assert (outcome.status, outcome.out) == (2, "")


def test_a_live_pipe_answers_and_stops_cleanly(command, learned):
    command("check", "normal.json", TODAY)  # So that the kernels are compiled.
    arguments = [sys.executable, "-m", "unbraid", "check", "normal.json", "-", "--follow"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **pipes) as child:
        child.stdin.write(b"2026-03-03 08:00:00.000 INFO Disk \x07on fire order=1\n")
        child.stdin.flush()
        assert child.stdout.readline().startswith(
            b"OPEN #1 2026-03-03 08:00:00, line 1 (1): new message: 'Disk \\x07on fire"
        )
        child.send_signal(signal.SIGINT)
        assert (child.wait(30), child.stderr.read()) == (130, b"")


def test_diff_exits_with_1_and_reports_the_masked_line(command):
    good = "".join(f"step {name} finished\n" for name in ("fetch", "build", "test", "package"))
    Path("good.log").write_text(good)
    Path("bad.log").write_text(good + "upload failed: <b>denied</b> for anna@firma.de\n")
    assert command("diff", "good.log", "good.log").status == 0
    assert command("diff", "good.log").status == 2
    outcome = command("diff", "good.log", "good.log", "bad.log", "--json", "--report", "diff.html")
    assert outcome.status == 1
    assert [(each["lines"], each["text"]) for each in json.loads(outcome.out)["incidents"]] == [
        ([5], "upload failed: <b>denied</b> for <*>")
    ]
    page = Path("diff.html").read_text()
    assert "upload failed: &lt;b&gt;" in page
    assert "anna" not in page


def test_the_summary_fits_on_one_screen_in_the_words_of_the_log(command):
    status, out, _ = command("explain", EXAMPLE)
    assert status == 0
    assert len(out.splitlines()) <= 40
    assert "Payment provider timed out" in out
    assert "bits" not in out


def test_json_rows_and_report_are_written(command, tmp_path):
    result = json.loads(command("explain", EXAMPLE, "--json", "-o", "rows.csv", "--report", "page.html").out)
    assert result["written"]["report"] == "page.html"
    assert pl.read_csv(tmp_path / "rows.csv")["session"].n_unique() == result["sessions"]["count"]


def test_invalid_options_are_rejected_before_the_analysis(command, table):
    assert "--report" in command("explain", EXAMPLE, "--with-lines").err
    assert "same file as --baseline" in command("explain", EXAMPLE, "--baseline", table, "-o", table).err
