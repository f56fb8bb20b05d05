"""Mutated files raise only InputError, and give one result at any chunk size. Set UNBRAID_FUZZ_SEEDS for a long run."""

import numpy as np
import pytest

import unbraid as ub
from tests.scan.irregular import GENERATORS, choose
from tests.scan.test_paths import SEED_COUNT, list_rows
from unbraid.io.formats import csv

FRAGMENTS = [
    b'"',
    b'""',
    b'\\"',
    b",",
    b";",
    b"\t",
    b"\n",
    b"\r",
    b"\r\n",
    b"\0",
    b" ",
    b"{",
    b"}",
    b"[",
    b"\xff",
    b"\xc3",
]
FRAGMENTS += [b"\xef\xbb\xbf", b"x^", b"```\n", b"\n\n", b', "', b'"\n', b"null", b"1e999", b"\\u0000", b"\\ud800"]


def mutate_content(rng, content):
    for _ in range(rng.integers(1, 5)):
        start = rng.integers(len(content))
        content = content[:start] + choose(rng, FRAGMENTS) + content[start + choose(rng, [0, 0, 1, 20]) :]
    return content


def get_rows_or_none(read_batches):
    """Return the rows, or None if the input is rejected with a message of one line."""
    try:
        batches = list(read_batches())
        for batch in batches:
            assert len(batch.table()) == len(batch)
        return list_rows(batches)
    except ub.InputError as error:
        message = str(error)
    assert "\n" not in message
    return None


@pytest.mark.parametrize("seed", range(SEED_COUNT))
@pytest.mark.parametrize("name", GENERATORS)
def test_a_mutated_file_has_one_outcome(name, seed, saved, monkeypatch):
    rng = np.random.default_rng(seed)
    content, arguments = GENERATORS[name](rng, 60)
    path, size = saved(mutate_content(rng, content), name), int(rng.integers(100, 900))
    expected = get_rows_or_none(lambda: [ub.read(path, **arguments)])
    assert (
        get_rows_or_none(lambda: ub.scan(path, batch_bytes=size, **arguments).map_batches(lambda batch, _: batch))
        == expected
    )
    if name.endswith(".csv"):
        monkeypatch.setattr(csv, "_MIN_KERNEL_BYTES", 0)
        assert get_rows_or_none(lambda: [ub.read(path, **arguments)]) == expected
