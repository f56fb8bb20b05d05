import numpy as np
import polars as pl
import pytest

import unbraid as ub
from unbraid.cli import run
from unbraid.io import as_events
from unbraid.io.binning import request_bins

TRUTH = np.arange(2_000) // 500 % 2
VALUES = np.random.default_rng(0).normal(0, 1 + 2 * TRUTH).round(4)


def bin_series(data, bins):
    return as_events(data, like=request_bins(bins))


def test_quantile_bins_are_equally_full_and_have_short_edges():
    events = bin_series(VALUES, 4)
    assert events.frequency == pytest.approx([500] * 4, rel=0.02)
    assert all(len(str(edge)) <= 7 for edge in events.reading.bins)


def test_edges_are_lower_bounds_and_missing_values_are_breaks():
    events = bin_series([[-5, 0, 0.5], [None, np.nan, 2, np.inf]], [0, 2])
    assert events.sequences() == [["[-inf,0)", "[0,2)", "[0,2)"], [None, None, "[2,inf)", "[2,inf)"]]


def test_ties_leave_no_empty_bin():
    assert bin_series([0] * 90 + [1] * 7 + [5] * 3, 5).frequency.tolist() == [90, 10]


@pytest.mark.parametrize("form", ["list", "series", "frame", "txt", "csv", "parquet", "jsonl"])
def test_every_form_of_a_series_gives_the_same_events(form, tmp_path):
    frame, path = pl.DataFrame({"time": np.arange(2_000) + 1_700_000_000, "load": VALUES}), tmp_path / f"load.{form}"
    writers = {"csv": frame.write_csv, "parquet": frame.write_parquet, "jsonl": frame.write_ndjson}
    writers.get(form, lambda path: np.savetxt(path, VALUES))(path)
    events = bin_series({"list": VALUES.tolist(), "series": frame["load"], "frame": frame}.get(form, path), 5)
    assert events.sequences() == bin_series(VALUES, 5).sequences()


def test_saved_chain_bins_new_data_with_its_own_edges(tmp_path):
    ub.fit(VALUES, bins=3, order=1).save(tmp_path / "chain.json")
    chain = ub.load(tmp_path / "chain.json")
    assert chain.predict([100.5]) == chain.predict(chain.symbols[-1:]) != chain.predict([0.0])
    assert chain.surprise(ub.Events.from_codes(np.array([0, 1]), [50, 60]))[1] == chain.surprise([7.5, 8.5])[1]


def test_commands_bin_a_column_and_remember_the_edges(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pl.DataFrame({"load": VALUES, "host": "a"}).write_csv("load.csv")
    pl.DataFrame({"load": VALUES[500:1_000]}).write_csv("new.csv")
    assert run(["segment", "load.csv", "--bins", "6", "--order", "0", "--save", "model.json", "-o", "rows.csv"]) == 0
    regimes = pl.read_csv("rows.csv")["regime"]
    assert abs(np.corrcoef(regimes, TRUTH)[0, 1]) > 0.95
    assert run(["segment", "new.csv", "--model", "model.json", "-o", "rows.csv"]) == 0
    assert set(pl.read_csv("rows.csv")["regime"]) == {regimes[750]}
    assert run(["fit", "load.csv", "--bins=-1,1", "--save", "chain.json"]) == 0
    assert ub.load("chain.json").symbols == ["[-inf,-1)", "[-1,1)", "[1,inf)"]


@pytest.mark.parametrize(
    ("data", "bins", "message"),
    [
        (VALUES, 1, "bins must be"),
        (VALUES, [2, 1], "increasing edges"),
        ([1.5, "1,5"], 2, "'1,5', but bins require numbers"),
        ([3, 3, None], 2, "two distinct numbers"),
        (pl.DataFrame({"a": VALUES, "b": VALUES}), 2, "--event"),
    ],
)
def test_invalid_request_names_its_cause(data, bins, message):
    with pytest.raises(ub.InputError, match=message):
        bin_series(data, bins)
