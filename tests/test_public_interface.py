"""The names, signatures and members that users may rely on, on every kind of model."""

import inspect
from functools import cache
from math import prod

import numpy as np
import pandas as pd
import polars as pl
import pytest

import unbraid as ub

SIGNATURES = {
    "read": ("source", dict.fromkeys(["event", "time", "case", "format", "time_format", "like"])),
    "split": ("data", {"method": "evidence", "switch": "auto", "seed": 0}),
    "unmix": ("data", {"chains": 2, "method": "em", "identical": False, "fixed": (), "seed": 0}),
    "sessions": ("data", {**dict.fromkeys(["times", "known", "evidence", "starts", "ends"]), "seed": 0}),
    "segment": ("data", {"regimes": 2, "labels": None, "seed": 0}),
    "fit": (
        "data",
        {"order": None, "max_order": None, "structure": "partition", "criterion": "evidence", "alphabet": None},
    ),
    "baseline": ("data", {"false_alarms": 0.001}),
}
FILES = ub.Chain.from_matrix([[0, 1, 0], [0, 0.3, 0.7], [1, 0, 0]], ["open", "read", "close"])
NETWORK = ub.Chain.from_matrix([[0.1, 0.9], [1, 0]], [7, 8])
RETRIES = ub.Chain.from_matrix([[0.1, 0.9], [1, 0]], ["read", 8])
STREAM = ub.Mixture([FILES, NETWORK], weights=[0.6, 0.4]).sample(600, seed=0).sequences()[0]
VISITS = [["open", "read", 7, "close"], ["open", "read", "read", 8, "close"]] * 20
KINDS = {
    "given chain": lambda: ub.Chain.from_matrix(np.full((5, 5), 0.2), ["open", "read", "close", 7, 8]),
    "chain": lambda: ub.fit(STREAM),
    "chain of sequences": lambda: ub.fit(VISITS, order=2, structure="tree", criterion="bic"),
    "given mixture": lambda: ub.Mixture([FILES, NETWORK], switch=[[0.8, 0.2], [0.3, 0.7]]),
    "split": lambda: ub.split(STREAM),
    "unmixed": lambda: ub.unmix(STREAM),
    "sessions": lambda: ub.sessions(STREAM),
    "process": lambda: get_model("sessions").model,
    "regimes": lambda: ub.segment(STREAM, labels=[0] * 300 + [1] * 300, period=1),
    "baseline of a stream": lambda: ub.baseline(STREAM),
    "baseline of sequences": lambda: ub.baseline(VISITS),
}
every_model = pytest.mark.parametrize("kind", KINDS)


@cache
def get_model(kind):
    return KINDS[kind]()


@pytest.fixture
def shuffled(tmp_path):
    """A file of STREAM whose rows are out of time order, and the index in STREAM of each row."""
    indices = np.random.default_rng(0).permutation(len(STREAM))
    times = np.datetime64("2026-01-01T00:00:00.000") + 1000 * indices + indices**2 % 997
    pl.DataFrame({"at": times, "message": [str(STREAM[index]) for index in indices]}).write_csv(tmp_path / "app.csv")
    return ub.read(tmp_path / "app.csv", event="message", time="at"), indices


@pytest.mark.parametrize("name", SIGNATURES)
def test_functions_take_their_data_first_and_keep_their_defaults(name):
    first, defaults = SIGNATURES[name]
    parameters = inspect.signature(getattr(ub, name)).parameters
    assert next(iter(parameters)) == first
    assert {option: parameters[option].default for option in defaults} == defaults
    assert {parameters[option].kind for option in defaults} == {inspect.Parameter.KEYWORD_ONLY}


def test_every_public_name_can_be_imported():
    assert all(callable(getattr(ub, name)) for name in ub.__all__)
    assert issubclass(ub.InputError, ValueError)


@pytest.mark.parametrize("learn", [ub.split, ub.unmix, ub.sessions, ub.segment, ub.fit, ub.baseline])
def test_functions_take_every_form_of_data_and_print_nothing(learn, tmp_path, capsys):
    words = ["a", "b", "c"] * 20
    path = tmp_path / "words.csv"
    path.write_text("\n".join(["event", *words]))
    forms = [ub.read(path), path, str(path), words, [words], np.array(words), pd.Series(words), pl.Series(words)]
    assert len({learn(data).surprise(words).tobytes() for data in forms}) == 1
    assert capsys.readouterr() == ("", "")
    with pytest.raises(ub.InputError):
        learn([])


@pytest.mark.parametrize("seed", [-1, 0.5, None, True])
@pytest.mark.parametrize("learn", [ub.split, ub.unmix, ub.sessions, ub.segment, ub.baseline])
def test_a_bad_seed_is_rejected_alike(learn, seed):
    with pytest.raises(ub.InputError, match="seed must be a whole number, 0 or more"):
        learn(VISITS, seed=seed)


def test_events_give_back_what_was_read(shuffled, tmp_path):
    events, indices = shuffled
    assert (len(events), events.symbols) == (600, ["7", "8", "close", "open", "read"])
    assert events.sequences() == [[str(symbol) for symbol in STREAM]]
    assert np.array_equal(events.times.argsort().argsort(), indices)
    assert events.to_frame()["event"].to_list() == [str(STREAM[index]) for index in indices]
    for frame in events.to_frame(), pd.read_csv(tmp_path / "app.csv").set_axis(["time", "event"], axis=1):
        assert ub.read(frame, event="event", time="time").sequences() == events.sequences()
    assert ub.read(tmp_path / "app.csv", like=ub.fit(events)).sequences() == events.sequences()
    ub.write(events, tmp_path / "out.csv", index=indices)
    assert pl.read_csv(tmp_path / "out.csv").drop("at", "message").to_dict(as_series=False) == {"index": list(indices)}


@every_model
def test_surprise_is_in_input_order_and_agrees_with_predict(kind, shuffled):
    model, (events, indices) = get_model(kind), shuffled
    bits = model.surprise(STREAM)
    assert np.array_equal(model.surprise(events), bits[indices])
    for n in 0, 1, 9:
        expected = model.predict(STREAM[:n])
        assert set(expected) == set(STREAM)
        assert sum(expected.values()) == pytest.approx(1)
        assert 2 ** -bits[n] == pytest.approx(expected[STREAM[n]])


@every_model
def test_a_sample_is_events_that_follow_from_the_seed(kind):
    model = get_model(kind)
    sample = model.sample(50)
    assert isinstance(sample, ub.Events)
    assert len(sample) == 50
    assert sample.sequences() == model.sample(n=50, seed=0).sequences() != model.sample(50, seed=1).sequences()


@every_model
def test_a_model_is_immutable_and_comes_back_from_its_file(kind, tmp_path):
    model = get_model(kind)
    with pytest.raises(AttributeError):
        model.origin = None
    model.save(str(tmp_path / "model.json"))
    loaded = ub.load(str(tmp_path / "model.json"))
    assert (type(loaded), repr(loaded), loaded.symbols) == (type(model), repr(model), model.symbols)
    assert repr(model).startswith(f"{type(model).__name__}(")
    assert np.array_equal(loaded.surprise(STREAM), model.surprise(STREAM))


@every_model
def test_a_model_draws_itself_as_a_file_and_in_a_notebook(kind, tmp_path):
    get_model(kind).report(str(tmp_path / "model.html"))
    assert "</html>" in (tmp_path / "model.html").read_text(encoding="utf-8")
    assert "<" in get_model(kind)._repr_html_()


def test_a_chain_tells_its_classes_and_its_fit():
    chain = ub.fit(list("aab" * 100), alphabet=["a", "b"])
    assert (chain.symbols, chain.order, chain.n_classes, chain.n_parameters) == (["a", "b"], 2, 2, 2)
    assert chain.classes[chain.class_of(["a", "a"])] == [("a", "a")]
    assert chain.class_of(["a", "b"]) == chain.class_of(["b", "a"])
    assert chain.counts[chain.class_of(["a", "a"])].tolist() == [0, 100]
    assert chain.marginal == pytest.approx([2 / 3, 1 / 3])
    assert (chain.log_likelihood, chain.bic) == pytest.approx((0, -np.log(300)))
    assert FILES.matrix[1].tolist() == [0, 0.3, 0.7]
    visits = ub.fit(VISITS, order=1)
    assert visits.symbols[visits.start_probabilities.argmax()] == "open"
    assert visits.symbols[visits.end_probabilities.argmax()] == "close"


@pytest.mark.parametrize("kind", ["given mixture", "split", "unmixed"])
def test_a_mixture_tells_its_sources(kind, shuffled):
    mixture, (events, indices) = get_model(kind), shuffled
    assert [set(group) for group in mixture.groups] == [{"open", "read", "close"}, {7, 8}]
    assert all(isinstance(source, ub.Chain) for source in mixture.sources)
    assert mixture.weights == pytest.approx([0.6, 0.4], abs=0.05)
    assert mixture.switch.sum(axis=1) == pytest.approx([1, 1])
    assert (set(mixture.confidence), mixture.memoryless) == (set(STREAM), [])
    assert mixture.label(events).tolist() == [int(STREAM[index] in (7, 8)) for index in indices]
    assert sum(mixture.probability([symbol]) for symbol in mixture.symbols) == pytest.approx(1)
    assert ub.equivalent(mixture, mixture.canonical())


def test_models_that_differ_are_told_apart_by_a_word():
    a, b = (ub.Mixture([FILES, other], weights=[0.5, 0.5]) for other in (NETWORK, RETRIES))
    comparison = ub.equivalent(a, b)
    assert not comparison
    assert a.probability(comparison.word) != b.probability(comparison.word)
    assert a.probability(["open", 7]) == pytest.approx(prod(a.probability([each]) for each in ("open", 7)))


def test_sessions_take_columns_or_arrays_and_their_model_labels_new_data():
    rows = [(visit, str(symbol)) for visit, symbols in enumerate(VISITS) for symbol in symbols]
    frame = pl.DataFrame(rows, ["user", "event"], orient="row").with_columns(at=pl.int_range(pl.len()) ** 2)
    events, words = ub.read(frame, event="event"), frame["event"].to_list()
    found = ub.sessions(events, times="at", evidence="user", starts=["open"], ends=["close"])
    arrays = {"times": frame["at"].to_numpy(), "evidence": frame["user"].to_numpy()}
    assert found.labels.tolist() == frame["user"].to_list()
    assert np.array_equal(ub.sessions(words, **arrays, starts=["open"], ends=["close"]).labels, found.labels)
    assert np.array_equal(ub.sessions(events, known="user").labels, found.labels)
    assert found.confidence.shape == (len(rows),)
    assert isinstance(found.model, ub.Process)
    assert found.model.label(words[:9]).tolist() == [0] * 4 + [1] * 5


def test_regimes_label_events_and_list_their_intervals():
    stream = list("ab" * 100 + "cd" * 100 + "ab" * 100)
    for regimes in (
        ub.segment(stream, regimes=2, period=1),
        ub.segment(stream, labels=[0] * 200 + [1] * 200 + [0] * 200),
    ):
        labels, intervals = regimes.label(stream), regimes.intervals(stream)
        assert len(intervals) == 3
        assert labels.tolist() == np.repeat(intervals["regime"], intervals["end"] - intervals["start"]).tolist()


@pytest.mark.parametrize(
    ("kind", "data"), [("baseline of a stream", ["open", "?"]), ("baseline of sequences", [VISITS[0], ["?"]])]
)
def test_a_check_has_a_row_for_each_sequence_or_else_for_each_event(kind, data):
    rows = get_model(kind).check(data)
    assert isinstance(rows, pl.DataFrame)
    assert {"score", "anomalous", "reason", "line"} <= set(rows.columns)
    assert rows["anomalous"].to_list() == [False, True]
