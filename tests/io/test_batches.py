import gzip
import lzma

import numpy as np
import polars as pl
import pytest

from unbraid import InputError, read
from unbraid.io import read_batches

WORDS = np.random.default_rng(0).choice(["open", "read", "close", "été"], 120).tolist()
TIMES = [f"2026-03-14 10:{second // 60:02}:{second % 60:02}" for second in range(120)]
FILES = {
    "plain.csv": "A title\n\ntime,event\n" + "".join(f"{t},{w}\n" for t, w in zip(TIMES, WORDS, strict=True)),
    "quoted.csv": "event,note\n" + "".join(f'{word},"a,\nb"\n' for word in WORDS),
    "cases.csv": "case,event\n" + "".join(f"c{row // 7},{word}\n" for row, word in enumerate(WORDS)),
    "a.jsonl": "".join(f'{{"ts": {1773500966 + row}, "event": "{word}"}}\n' for row, word in enumerate(WORDS)),
    "column.txt": "".join(word + "\n" * (1 + (row % 5 == 0)) for row, word in enumerate(WORDS)),
    "rows.txt": "".join(word + " \n"[row % 50 == 9] for row, word in enumerate(WORDS)),
    "commas.txt": ", ".join(WORDS),
    "a.fa": ">one\n" + "ACGTN" * 130 + "\r\n>two x\n" + "ggca\n" * 90 + ">three\nTT\n",
    "a.fastq": "".join(f"@r{row}\nACGT\n+\n@III\n" for row in range(60)),
    "a.log": "".join(
        f"{t} INFO {w} file 7\n" + "\tat a.b(C:1)\n" * (w == "read") for t, w in zip(TIMES, WORDS, strict=True)
    ),
}


def concatenate_sequences(batches):
    sequences = []
    for batch in batches:
        first, *rest = batch.sequences()
        if batch.continues:
            sequences[-1] += first
        sequences += rest if batch.continues else [first, *rest]
    return sequences


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("size", "compress"), [(311, bytes), (420, gzip.compress), (256, lzma.compress)])
def test_batches_add_up_to_the_whole_file(saved, name, size, compress):
    path = saved(compress(FILES[name].encode()), name)
    expected = read(path, case="case" if name == "cases.csv" else None)
    batches = list(read_batches(path, like=expected, batch_bytes=size))
    assert len(batches) > 1
    assert concatenate_sequences(batches) == expected.sequences()
    assert all(batches[-1].symbols[: len(batch.symbols)] == batch.symbols for batch in batches)
    if expected.lines is not None:
        assert np.concatenate([batch.lines for batch in batches]).tolist() == expected.lines.tolist()
    if expected.timestamps is not None:
        assert np.concatenate([batch.timestamps for batch in batches]).tolist() == expected.timestamps.tolist()


def test_parquet_and_utf_16_come_in_batches_too(saved, tmp_path):
    pl.DataFrame({"event": WORDS}).write_parquet(tmp_path / "a.parquet")
    for path in tmp_path / "a.parquet", saved(FILES["plain.csv"].encode("utf-16")):
        batches = list(read_batches(path, batch_bytes=640))
        assert (len(batches) > 3, concatenate_sequences(batches)) == (True, [WORDS])


def test_a_file_starts_a_new_sequence(saved):
    paths = [saved("event\na\nb\n", "a.csv"), saved("event\nc\n", "b.csv")]
    assert concatenate_sequences(read_batches(paths)) == [["a", "b"], ["c"]]


def test_unsorted_batches_are_rejected(saved):
    interleaved_path = saved("case,event\n" + "".join(f"{row % 3},{word}\n" for row, word in enumerate(WORDS)))
    with pytest.raises(InputError, match="Sort it by case"):
        list(read_batches(interleaved_path, case="case", batch_bytes=300))
    assert sum(map(len, read_batches(interleaved_path, case="case", batch_bytes=300, interleaved=True))) == 120
    reversed_path = saved("time,event\n" + "".join(f"{time},a\n" for time in reversed(TIMES)))
    with pytest.raises(InputError, match="not in order of time"):
        list(read_batches(reversed_path, batch_bytes=600))


def test_an_error_in_a_later_batch_names_its_line_in_the_file(saved):
    with pytest.raises(InputError, match="line 124"):
        list(read_batches(saved(FILES["plain.csv"] + "soon,open\n"), time="time", batch_bytes=500))
