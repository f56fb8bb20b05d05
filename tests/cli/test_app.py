import os
import subprocess
import sys

import pytest

import unbraid as ub
from unbraid.cli.app import COMMANDS


def test_only_save_may_replace_a_model_that_the_command_reads(command, table, tmp_path):
    command("fit", table, "--save", "model.json")
    saved = (tmp_path / "model.json").read_bytes()
    status, _, message = command("fit", table, "--like", "model.json", "--transitions", "model.json")
    assert (status, (tmp_path / "model.json").read_bytes()) == (2, saved)
    assert "same file as --like" in message
    assert command("fit", table, "--like", "model.json", "--save", "model.json").status == 0


def test_version(command):
    assert command("--version") == (0, f"unbraid {ub.__version__}\n", "")


@pytest.mark.parametrize("subcommand", COMMANDS)
def test_help_lists_each_subcommand_and_loads_no_heavy_library(subcommand):
    script = f"""
import sys
from unbraid.cli import run
assert run(["--help"]) == run(["{subcommand}", "--help"]) == 0
assert not {{"numba", "numpy", "polars", "scipy"}} & set(sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert f"Usage: unbraid {subcommand}" in process.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("splt", 'Did you mean "split"'),
        ("split", "FILE"),
        ("split app.csv other.csv", "other.csv: no such file"),
        ("split app.csv --evnt event", "--event"),
        ("split app.csv --switch often", "markov"),
        ("split app.csv --seed x", "--seed"),
        ("split app.csv --seed -1", "seed"),
        ("split app.csv --format docx", "docx"),
        ("split app.csv --event mesage", "mesage"),
        ("split app.csv --time when", "when"),
        ("split app.csv --like app.csv", "app.csv"),
        ("split missing.log", "missing.log"),
        ("split empty.log", "empty"),
        ("split picture.png", "picture.png"),
        ("split .", "Name the files"),
        ("split app.csv -o app.csv", "same file as the input"),
        ("split app.csv --save ./link.csv", "same file as the input"),
        ("split app.csv -o out.csv --save out.csv", "same file as -o"),
        ("split app.csv -o nowhere/out.csv", "directory does not exist"),
        ("split app.csv -o out.xls", ".xlsx"),
        ("split app.csv -o .", "is a directory"),
        ("split app.csv --parts app.csv", "app.csv"),
        ("split app.csv --parts -", "Name a directory"),
        ("split app.csv --save=", "empty"),
        ("split app.csv -o - --json", "standard output"),
        ("split \x1b[2Jmissing", r"\x1b[2Jmissing"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(command, table, tmp_path, arguments, cause):
    (tmp_path / "empty.log").touch()
    (tmp_path / "picture.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)) * 8)
    (tmp_path / "link.csv").symlink_to(table)
    before = table.read_bytes()
    status, out, err = command(*arguments.split())
    assert (status, out) == (2, "")
    [line] = err.splitlines()
    assert line.startswith("unbraid: ")
    assert cause in line
    assert table.read_bytes() == before


@pytest.mark.parametrize(
    ("error", "status", "printed"),
    [
        (KeyboardInterrupt(), 130, ""),
        (BrokenPipeError(), 141, ""),
        (PermissionError(13, "Permission denied", "app.csv"), 2, "unbraid: app.csv: Permission denied\n"),
    ],
)
def test_a_run_that_is_interrupted_ends_cleanly(command, monkeypatch, error, status, printed):
    def raise_error(*_):
        raise error

    monkeypatch.setattr("unbraid.cli.options.InputOptions.read_events", raise_error)
    assert command("split", "app.csv") == (status, "", printed)


def test_the_process_prints_nothing_when_its_pipe_is_closed(table):
    reader, writer = os.pipe()
    os.close(reader)
    process = subprocess.run([sys.executable, "-m", "unbraid", "split", table], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert process.returncode == 141
    assert b"Error" not in process.stderr


def test_a_closed_standard_input_is_an_empty_one():
    process = subprocess.run(["sh", "-c", '"$0" -m unbraid split - <&- >&-', sys.executable], capture_output=True)
    assert process.returncode == 2
    assert b"standard input is empty" in process.stderr
