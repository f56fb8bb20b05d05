import json
import shlex

import pytest


def test_log_shows_its_templates_ids_and_times_and_a_command_that_runs(command, tmp_path):
    lines = [f"2026-03-14 10:00:{n:02} INFO {['open', 'shut'][n % 2]} request=r{n // 2}\n" for n in range(60)]
    (tmp_path / "my app.log").write_text("".join(lines))
    status, out, _ = command("inspect", "my app.log")
    assert status == 0
    for text in "raw log", "30  open request=", "request  likely id", "from 2026-03-14 10:00:00 to":
        assert text in out
    step = json.loads(command("inspect", "my app.log", "--json").out)["next"][1]["command"]
    assert step == "unbraid baseline 'my app.log' --case request --save normal.json"
    assert "in 30 sequences" in command("inspect", *shlex.split(step)[2:5]).out


def test_errors_come_first_with_an_example_whose_secrets_are_masked(command, tmp_path):
    lines = ["10:00:00 INFO served in 12 ms"] * 5 + ["10:00:01 ERROR login 7 failed with password=" + "hunter2"]
    (tmp_path / "a.log").write_text("\n".join(lines))
    out = command("inspect", "a.log").out
    assert out.index("e.g. 10:00:01 ERROR login 7 failed") < out.index("duration  seconds") < out.index("5  served")
    assert "hunter" not in out
    symbols = json.loads(command("inspect", "a.log", "--json").out)["symbols"]
    assert [(each["errors"], each["events"]) for each in symbols] == [(1, 1), (0, 5)]


def test_table_with_two_candidate_event_columns_is_shown(command, tmp_path):
    (tmp_path / "a.csv").write_text("colour,shape\n" + "\x1b[31mred,box\nblue,[b]ball\n" * 3)
    status, out, _ = command("inspect", "a.csv")
    assert (status, "\x1b" in out) == (0, False)
    assert "'colour', 'shape'" in out
    assert "unbraid split a.csv --event colour" in out


@pytest.mark.parametrize("name", ["out.parquet", "out.xlsx", "out.jsonl", "out.xes"])
def test_the_rows_can_be_written_in_another_format(command, table, name):
    assert command("inspect", table, "-o", name).status == 0
    assert "600 events, 5 symbols" in command("inspect", name).out
