"""A failed or short write exits with status 2, and a closed pipe with 141, whether or not Python buffers its output."""

import io
import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import polars as pl
import pytest

import unbraid as ub
from unbraid.io.writer import write_tables

resource = pytest.importorskip("resource")

requires_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="requires /dev/full")

SIZE_LIMIT = 64


@contextmanager
def limit_file_size():
    original = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE_LIMIT, original[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original)


def run_process(*arguments, unbuffered, **streams):
    """Run the command with the size of its files limited to SIZE_LIMIT bytes."""
    script = f"import resource as r, unbraid.cli as c; r.setrlimit(r.RLIMIT_FSIZE, ({SIZE_LIMIT},) * 2); c.main()"
    environment = {**os.environ, "PYTHONUNBUFFERED": "1" if unbuffered else ""}
    command = [sys.executable, "-B", "-c", script, *arguments]
    return subprocess.run(command, env=environment, **{"stderr": subprocess.PIPE, **streams})


@pytest.mark.parametrize("unbuffered", [False, True])
def test_short_write_to_stdout_exits_with_status_2(tmp_path, unbuffered):
    with (tmp_path / "help.txt").open("wb") as file:
        process = run_process("--help", unbuffered=unbuffered, stdout=file)
    assert (process.returncode, process.stderr) == (2, b"unbraid: File too large\n")


@pytest.mark.parametrize("unbuffered", [False, True])
def test_closed_pipe_exits_with_status_141(unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    process = run_process("--version", unbuffered=unbuffered, stdout=writer)
    os.close(writer)
    assert (process.returncode, process.stderr) == (141, b"")


@requires_full_device
def test_status_is_2_when_the_error_message_cannot_be_written_either():
    with open("/dev/full", "wb") as device:
        assert run_process("--version", unbuffered=False, stdout=device, stderr=device).returncode == 2


def test_closed_stdout_exits_with_status_2():
    process = subprocess.run(["sh", "-c", '"$0" -m unbraid --version >&-', sys.executable], capture_output=True)
    assert (process.returncode, process.stderr) == (2, b"unbraid: Bad file descriptor\n")


@requires_full_device
@pytest.mark.parametrize("options", ["", "--json", "-o -", "--save -", "--report -"])
def test_full_stdout_exits_with_status_2(command, table, monkeypatch, options):
    with open("/dev/full", "wb", buffering=0) as device, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", io.TextIOWrapper(device, write_through=True))
        status, _, error = command("fit", table, *options.split())
    assert status == 2
    assert "No space left on device" in error


@pytest.mark.parametrize(
    "options", ["-o rows.csv", "-o rows.csv.gz", "-o rows.xlsx", "-o rows.parquet", "--save a.json", "--report a.html"]
)
def test_short_write_to_a_file_exits_with_status_2_and_keeps_the_old_file(command, table, tmp_path, options):
    assert command("fit", table, *options.split())[0] == 0
    expected = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with limit_file_size():
        status, _, error = command("fit", table, *options.split())
    assert status == 2
    assert "File too large" in error
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected


def test_library_raises_on_a_short_write_to_unbuffered_stdout(tmp_path, monkeypatch):
    events = ub.Events.from_codes(np.arange(200) % 2, "ab")
    with (tmp_path / "rows.csv").open("wb", buffering=0) as file, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", io.TextIOWrapper(file, write_through=True))
        with pytest.raises(ub.InputError, match="standard output: cannot be written"), limit_file_size():
            ub.write(events, "-")


def test_streamed_parquet_raises_the_error_of_the_file(tmp_path):
    batches = [pl.DataFrame({"value": np.random.default_rng(0).random(10_000)})] * 2
    write_tables(iter(batches), tmp_path / "rows.parquet")
    assert pl.read_parquet(tmp_path / "rows.parquet").equals(pl.concat(batches))
    with pytest.raises(ub.InputError, match="File too large"), limit_file_size():
        write_tables(iter(batches), tmp_path / "rows.parquet")
