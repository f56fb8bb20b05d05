"""A file that is truncated while it is read raises InputError."""

import gzip
import os
import subprocess
import sys

import polars as pl
import pytest

from unbraid import InputError, read, read_batches, scan
from unbraid.io import write_table

CONTENTS = {
    "a.csv": "event,note\n" + "open,x\nclose,y\n" * 80_000,
    "a.jsonl": '{"event": "open"}\n' * 80_000,
    "a.log": "2026-03-14 10:00:00 INFO opened file 7\n" * 40_000,
    "a.txt": "open\nclose\n" * 120_000,
    "a.fa": ">one\n" + "ACGT\n" * 240_000,
}

# Truncates the file after its header has been read. A memory map of it would then raise SIGBUS.
TRUNCATING_COMMAND = """
import os, sys
from unbraid.cli import main
from unbraid.io.formats import csv, csv_kernel

scan_rows, csv._MIN_KERNEL_BYTES, csv_kernel._TASK_BYTES = csv_kernel._scan_rows, 0, 1 << 17

def truncate_and_scan(*arguments):
    os.truncate(sys.argv[-1], 100)
    return scan_rows(*arguments)

csv_kernel._scan_rows = truncate_and_scan
sys.exit(main())
"""


@pytest.mark.parametrize("name", CONTENTS)
def test_truncation_between_batches_raises(saved, name):
    path = saved(CONTENTS[name], name)
    batches = read_batches(path, like=read(path), batch_bytes=1 << 16)
    next(batches)
    os.truncate(path, 100)
    with pytest.raises(InputError, match=f"{name} was truncated while it was read"):
        list(batches)


def test_truncation_of_a_compressed_file_raises(saved):
    path = saved(gzip.compress(CONTENTS["a.csv"].encode() * 3, 0), "a.csv.gz")
    batches = read_batches(path, like=read(path), batch_bytes=1 << 16)
    next(batches)
    os.truncate(path, 100)
    with pytest.raises(InputError, match=r"a\.csv\.gz"):
        list(batches)


def test_the_command_exits_with_status_2(saved):
    path = saved(CONTENTS["a.csv"])
    result = subprocess.run([sys.executable, "-c", TRUNCATING_COMMAND, "inspect", path], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "was truncated while it was read" in result.stderr


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_truncation_between_the_passes_of_a_scan_raises(tmp_path, name):
    write_table(pl.DataFrame({"event": ["open", "close"] * 500}), path := tmp_path / name)
    stream = scan(path, batch_bytes=2000)
    os.truncate(path, 100)
    with pytest.raises(InputError, match=f"{name} was truncated while it was read"):
        list(stream.map_batches(lambda events, _: len(events)))
