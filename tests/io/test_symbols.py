import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest

from unbraid import InputError, fit, read, sessions
from unbraid.io import as_events


@pytest.mark.parametrize(
    "wrap", [list, tuple, np.array, pd.Series, pl.Series, lambda x: pd.Series(pd.Categorical(x, as_events(x).symbols))]
)
@pytest.mark.parametrize("values", [[10, -3, 2, 10], [0, 2**40, 0], ["b", "a10", "a2", "b"]])
def test_every_container_gives_the_same_events(wrap, values):
    events, plain = as_events(wrap(values)), as_events(values)
    assert events.sequences() == [values]
    assert events.symbols == plain.symbols
    assert {type(symbol) for symbol in events.symbols} == {type(values[0])}


def test_a_file_numbers_its_symbols_as_an_array_does(saved):
    assert read(saved("10 -3 2 -20\n", "a.txt")).codes.tolist() == as_events([10, -3, 2, -20]).codes.tolist()


@pytest.mark.parametrize(
    "data",
    [[1, None, 2], [1, np.nan, 2], np.array([1, np.nan, 2]), pd.Series([1, None, 2], dtype="Int64"),
     pl.Series([1, None, 2]), np.ma.array([1, 7, 2], mask=[0, 1, 0])],
)  # fmt: skip
def test_missing_values_are_breaks(data):
    assert as_events(data).sequences() == [[1, None, 2]]


def test_lists_and_matrices_hold_a_sequence_a_row():
    assert as_events([["a", "b", "c"], [], ["a"]]).sequences() == [["a", "b", "c"], [], ["a"]]
    assert as_events(np.array([[1, 2], [3, 4]])).sequences() == [[1, 2], [3, 4]]
    assert as_events(np.array([[1], [2]])).sequences() == [[1, 2]]


@pytest.mark.parametrize("wrap", [np.array, pl.Series])
@pytest.mark.parametrize("spell", [lambda number: number * 3 - 7, "s{}".format])
def test_long_inputs_match_a_plain_encoding_even_for_rare_symbols(wrap, spell):
    values = [spell(number) for number in [*np.random.default_rng(0).integers(3000, size=140_000).tolist(), 5000]]
    events = as_events(wrap(values))
    assert events.sequences() == [values]
    assert len(events.symbols) == len(set(values))


@pytest.mark.parametrize("data", [[0.5], [["a"], "b"], ["a", ["b"]], {"a": 1}, 3, np.zeros((2, 2, 2))])
def test_invalid_symbols_are_rejected(data):
    with pytest.raises(InputError):
        as_events(data)


def test_lists_and_arrays_need_neither_polars_nor_numba():
    code = "import sys, numpy; from unbraid.io import as_events as f; f(['a']); f(numpy.arange(3)); print(*sys.modules)"
    assert not {"polars", "numba"} & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame])
def test_frames_keep_their_types_and_their_times(kind):
    times = np.array(["2026-01-02", "2026-01-01", "2026-01-03"], "datetime64[us]")
    events = read(kind({"time": times, "event": [7, 8, 9], "case": [5, 5, 4]}), case="case")
    assert (events.sequences(), events.cases) == ([[8, 7], [9]], [5, 4])
    assert (events.times == times).all()


def test_a_pandas_index_with_a_zone_gives_the_times():
    index = pd.DatetimeIndex(["2026-01-01 12:00"], tz="Europe/Oslo", name="time")
    assert read(pd.DataFrame({"event": ["a"]}, index)).times[0] == np.datetime64("2026-01-01T11:00")


def test_a_large_array_of_strings_may_start_with_a_short_one():
    values = np.resize(["a", "long", "longer"], 70_000)
    assert as_events(values).sequences() == [values.tolist()]


@pytest.mark.parametrize("minimum", [0, 3])
def test_a_model_neither_changes_its_input_array_nor_depends_on_it_later(minimum):
    values = np.tile(np.arange(3, dtype=np.int32), 100) + minimum
    original, chain, found = values.copy(), fit(values), sessions(values)
    np.testing.assert_array_equal(values, original)
    sequences = found.sequences()
    values[:] = minimum
    assert found.sequences() == sequences
    assert chain.origin.preview.to_events().sequences() == [original.tolist()]
