import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unbraid import Chain, Events, InputError, Mixture, load
from unbraid._events import BREAK, ReadOptions
from unbraid.mixtures import FitDiagnostics
from unbraid.mixtures.estimation import estimate_mixture

SAMPLES = Path(__file__).parent / "samples"
alphabets = st.lists(
    st.text(max_size=3) | st.integers() | st.sampled_from([7, "7", "07"]), min_size=1, max_size=6, unique=True
)


def fit_mixture(symbols, seed):
    rng = np.random.default_rng(seed)
    codes = rng.integers(BREAK, len(symbols), 60).astype(np.int32)
    offsets = np.arange(0, 61, rng.choice([6, 60]))
    return estimate_mixture(
        Events(codes, symbols, offsets, reading=ReadOptions(format="csv", event=("step",))),
        np.unique(rng.integers(0, 3, len(symbols)), return_inverse=True)[1],
        markov=seed % 2 == 0,
        confidence=rng.random(len(symbols)),
        finding=FitDiagnostics(verdict="sources", n_events=60, bits_saved=np.float64(rng.random())),
        options={"seed": np.int64(seed), "switch": "auto"},
        prior=[None, 2][seed % 3 == 0],
    )


def assert_same_after_loading(model, path):
    model.save(path)
    loaded, written = load(path), path.read_bytes()
    assert (type(loaded), repr(loaded), loaded.origin) == (type(model), repr(model), model.origin)
    assert repr(loaded.symbols) == repr(model.symbols)
    sample = model.sample(40, seed=1)
    assert loaded.sample(40, seed=1).sequences() == sample.sequences()
    assert loaded.surprise(sample).tolist() == model.surprise(sample).tolist()
    loaded.save(path)
    assert path.read_bytes() == written
    return loaded


@settings(max_examples=40)
@given(alphabets, st.integers(0, 1000))
def test_learned_models_round_trip_exactly(tmp_path_factory, symbols, seed):
    path, mixture = tmp_path_factory.getbasetemp() / "learned.json", fit_mixture(symbols, seed)
    loaded = assert_same_after_loading(mixture, path)
    assert (loaded.groups, loaded.confidence, loaded.finding) == (mixture.groups, mixture.confidence, mixture.finding)
    assert (loaded.seed, loaded.reading.event) == (seed, ("step",))
    assert_same_after_loading(mixture.sources[0], path)


@settings(max_examples=25)
@given(alphabets, st.integers(0, 1000))
def test_given_models_round_trip_exactly(tmp_path_factory, symbols, seed):
    path, rng = tmp_path_factory.getbasetemp() / "given.json", np.random.default_rng(seed)
    chain = Chain.from_matrix(rng.dirichlet(np.ones(len(symbols)), len(symbols)).round(4), symbols)
    assert_same_after_loading(chain, path)
    sources = [chain, fit_mixture(["other"], seed).sources[0]]
    assert_same_after_loading(Mixture(sources, weights=rng.dirichlet([1, 1])), path)
    loaded = assert_same_after_loading(Mixture(sources, switch=rng.dirichlet([1, 1], 2)), path)
    assert [source.origin for source in loaded.sources] == [source.origin for source in sources]


def test_files_of_format_1_keep_their_meaning():
    assert load(SAMPLES / "chain-1.json").predict([7]) == {7: 0.25, "7": 0.75}
    mixture = load(SAMPLES / "mixture-1.json")
    assert mixture.groups == [["open", "close"], ["tick"]]
    assert mixture.confidence == {"open": 0.99, "close": 0.98, "tick": 0.6}
    assert mixture.predict(["open"])["close"] == pytest.approx((6 + 6.5 / 9) / 9 * (3 + 0.5) / 4)
    assert (mixture.version, mixture.seed, mixture.reading.event) == ("0.1.0", 0, ("message",))


def test_a_file_that_an_editor_saved_again_still_loads(tmp_path):
    text = json.dumps(json.loads((SAMPLES / "mixture-1.json").read_text()), indent=4, sort_keys=True)
    (tmp_path / "model.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load(tmp_path / "model.json").memoryless == ["tick"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 3, "novel": 1', "format version 3.*Upgrade"),
        ('"format_version": 1', '"format_version": 0', "damaged"),
        ('"mixture"', '"oracle"', "kind 'oracle'.*Upgrade"),
        ('"unbraid model"', '"other"', "not a saved model"),
        ('"order": 1', '"order": 1, "novel": 1', "unknown field `novel`"),
        ('"order": 1', '"order": 0', "columns"),
        ('["open", "close"]', '["open", "open"]', "damaged"),
        ("[-3, 0, 1, 1]", "[-3, 0, 1, 2]", "impossible"),
        ("[-3, 0, 1, 1]", "[-2, 0, 1, 1]", "impossible"),
        ("[-3, 0, 1, 1]", "[0, -3, 1, 1]", "sorted"),
        ("[-3, 0, 1, 1]", "[-3, 0, 1]", "columns"),
        ("[1, 3, 1, 2]", "[1, -3, 1, 2]", "numbers"),
        ('"prior": 1.0', '"prior": -1.0', "prior"),
        ('"prior": 1.0', '"prior": null', "counts and a prior"),
        ("0.99", "1.99", "confidence"),
        ("0.99, ", "", "3 symbols but 2 confidences"),
        ('"symbols": [0, 1]', '"symbols": [0, 1, 2]', "switch"),
    ],
)
def test_a_wrong_file_is_rejected_with_its_cause(old, new, message, tmp_path):
    (tmp_path / "model.json").write_text((SAMPLES / "mixture-1.json").read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=rf"model\.json: .*{message}"):
        load(tmp_path / "model.json")


def test_a_file_with_a_changed_byte_is_rejected_or_is_a_valid_model(tmp_path):
    rng, path, loaded_count = np.random.default_rng(0), tmp_path / "model.json", 0
    for _ in range(400):
        content = bytearray((SAMPLES / "mixture-1.json").read_bytes())
        content[rng.integers(len(content))] = rng.choice(list(b'0129-.,[]"e \xff'))
        path.write_bytes(content)
        try:
            model = load(path)
        except InputError:
            continue
        loaded_count += 1
        assert sum(model.predict(model.sample(5)).values()) == pytest.approx(1)
    assert 10 < loaded_count < 200


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a saved model"),
        (b"time,event\n1,a\n", "not a saved model"),
        (b'{"a": 1}\n{"a": 2}\n', "not a saved model"),
        (b"\x1f\x8b\x08\x00", "not a saved model"),
        (b'{"a":' + b"[" * 100_000, "not a saved model"),
        ((SAMPLES / "mixture-1.json").read_bytes()[:300], "damaged.*truncated"),
    ],
    ids=["empty", "csv", "json lines", "binary", "deep", "cut short"],
)
def test_other_files_are_rejected(content, message, tmp_path):
    (tmp_path / "model.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "model.json")


def test_missing_files_and_directories_are_named(tmp_path):
    with pytest.raises(InputError, match=r"gone\.json: cannot be read"):
        load(tmp_path / "gone.json")
    with pytest.raises(InputError, match=r"model\.json"):
        Chain.from_matrix([[1]], ["a"]).save(tmp_path / "gone" / "model.json")


def test_a_failed_save_leaves_the_old_file(tmp_path):
    Chain.from_matrix([[1]], ["a"]).save(tmp_path / "model.json")
    with pytest.raises(InputError, match="not valid Unicode"):
        Chain.from_matrix([[1]], ["\udc80"]).save(tmp_path / "model.json")
    assert load(tmp_path / "model.json").symbols == ["a"]
