"""What holds for the saved sample of every kind."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import unbraid as ub
from unbraid._store import MODEL_KINDS

DIRECTORY = Path(__file__).parent / "samples"
SAMPLES = sorted(DIRECTORY.glob("*.json"))


def iter_keys(value):
    """Each container in a JSON value, with each of its first keys."""
    for key in value if isinstance(value, dict) else range(min(len(value), 2)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from iter_keys(value[key])


def test_each_kind_has_a_sample():
    assert {json.loads(path.read_text())["kind"] for path in SAMPLES} == set(MODEL_KINDS)


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_a_sample_is_the_same_after_saving_and_loading(path, tmp_path):
    model = ub.load(path)
    model.save(tmp_path / "first.json")
    reloaded = ub.load(tmp_path / "first.json")
    reloaded.save(tmp_path / "second.json")
    assert (tmp_path / "first.json").read_bytes() == (tmp_path / "second.json").read_bytes()
    assert repr(reloaded) == repr(model)


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_a_damaged_sample_loads_or_gets_a_message_but_never_crashes(path, tmp_path):
    rng, content, loaded = np.random.default_rng(0), json.loads(path.read_text()), 0
    result = list(iter_keys(content))
    for location in rng.integers(len(result), size=60):
        container, key = result[location]
        before, container[key] = container[key], [None, -1, 0, 99, 1e300, "x", [], [[]], {}][rng.integers(9)]
        (tmp_path / "damaged.json").write_text(json.dumps(content))
        container[key] = before
        with suppress(ub.InputError):
            loaded += bool(repr(ub.load(tmp_path / "damaged.json")))
    assert loaded < 30


@pytest.mark.parametrize("path", [path for path in SAMPLES if path.stem.endswith("-2")], ids=lambda path: path.stem)
def test_a_sample_of_the_current_format_keeps_every_field(path, tmp_path):
    ub.load(path).save(tmp_path / "model.json")
    assert json.loads((tmp_path / "model.json").read_text()) == json.loads(path.read_text())


def test_the_samples_of_format_2_give_their_results_on_a_new_log():
    def load_sample(kind):
        return ub.load(DIRECTORY / f"{kind}-log-2.json")

    log = Path(__file__).parents[2] / "examples" / "checkout.log"
    incident = load_sample("baseline").find_incidents(log).row(0, named=True)
    assert "new message" in incident["kinds"]
    assert "Payment provider timed out" in incident["text"]
    assert load_sample("process").sessions(log).n_sessions == 607
    mixture = load_sample("mixture")
    services = pl.Series([*mixture.writers, None]).gather(mixture.label(log))
    assert (services == ub.read(log).column("service").cast(pl.String)).all()
    assert mixture.dependencies.height > 0
