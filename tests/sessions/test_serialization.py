import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import unbraid as ub
from benchmarks.session_logs import generate_workflow

SAMPLES = Path(__file__).parents[1] / "store" / "samples"


def test_sessions_and_their_process_survive_saving(tmp_path):
    log = generate_workflow(0, rows=300).with_columns(user=pl.col("case") % 9)
    found = ub.sessions(log, evidence="user", starts=0, max_gap=900)
    found.save(tmp_path / "a.json")
    loaded = ub.load(tmp_path / "a.json")
    assert loaded.to_frame().equals(found.to_frame())
    assert (loaded.model.rules, loaded.model.evidence) == (found.model.rules, found.model.evidence)
    assert np.array_equal(loaded.model.sessions(log).confidence, found.model.sessions(log).confidence)


def test_known_ids_are_not_saved(tmp_path):
    found = ub.sessions(list("aabb"), known=["ann@example.com", "carol", "carol", "ann@example.com"])
    found.save(path := tmp_path / "a.json")
    assert not {"ann@example.com", "carol"} & set(path.read_text().split('"'))
    assert ub.load(path).ids.tolist() == found.labels.tolist() == [0, 1, 1, 0]


def test_the_samples_open():
    assert ub.load(SAMPLES / "sessions-1.json").ids.tolist() == list("xyxxy")
    assert ub.load(SAMPLES / "process-1.json").transitions().row(0)[:4] == ("a", "b", 2, 1)


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        ("process", "starts", [1]),
        ("process", "time_edges", [5, 3]),
        ("process", "steps", [{"source": 0, "target": 9, "count": 1}]),
        ("process", "steps", [{"source": 0, "target": 1, "count": 1, "gaps": {"250": 1}}]),
        ("process", "rules", {"starts": ["z"]}),
        ("sessions", "labels", [0, 5, 0, 0, 1]),
        ("sessions", "codes", [0, 0]),
    ],
)
def test_damage_raises_input_error(tmp_path, kind, field, value):
    saved = json.loads((SAMPLES / f"{kind}-1.json").read_text())
    saved["model"][field] = value
    (tmp_path / "a.json").write_text(json.dumps(saved))
    with pytest.raises(ub.InputError, match="damaged"):
        ub.load(tmp_path / "a.json")
