"""No saved model and no report holds a secret or the text of a rare message."""

import json
import pickle

import numpy as np
import pytest

import unbraid as ub
from unbraid._events.alphabet import compute_digest, is_digest
from unbraid.cli import run

PASSWORD, ADDRESS, TOKEN = "Sword" + "fish", "zelda" + "@" + "hyrule.museum", "qWxZ" + "kPvRtYbNmLdFgHjS"
CLOUD_KEY, PAYMENT_KEY = "AK" + "IA" + "QWERTYUIOPASDFGH", "sk_" + "live_" + "ZxCvBnMaSdFgHjKlQwErTyUi"
PATIENT = "Patient Ottoline Varga diagnosed with shingles"
RARE_MESSAGES = [
    PATIENT,
    f"Mail bounced for {ADDRESS}",
    f"Connecting with password={PASSWORD}",
    "Rejected password hunter" + "2 twice",
    f"Rotating {CLOUD_KEY} now",
    f"Charging through {PAYMENT_KEY}",
    f"Sent link /reset?token={TOKEN}",
    "Badge issued user=marisol",
    "Badge issued user=quentin",
    "noise",
]
SECRETS = [PASSWORD, "hyrule", "hunter", CLOUD_KEY, PAYMENT_KEY[8:], TOKEN]
RARE_WORDS = ["Ottoline", "shingles", "Badge issued", "Mail bounced"]


def write_log(path, rare_messages):
    rng, cycles = np.random.default_rng(0), [["cart opened", "item added", "cart paid"], ["disk polled", "disk idle"]]
    iterators = [iter(cycle * 300) for cycle in cycles]
    messages = [next(iterators[index]) for index in rng.integers(2, size=300)]
    for index, message in enumerate(rare_messages):
        messages.insert(20 * index + 10, message)
    rows = [(f"2026-03-14 15:{index // 60:02}:{index % 60:02}", message) for index, message in enumerate(messages)]
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps({"time": time, "msg": message}) + "\n" for time, message in rows))
    else:
        path.write_text("".join(f"{time} INFO {message}\n" for time, message in rows))
    return path


def find_leaks(text, words=(*SECRETS, *RARE_WORDS)):
    return [word for word in words if word in text]


@pytest.fixture
def log_path(tmp_path):
    return write_log(tmp_path / "app.log", RARE_MESSAGES)


@pytest.mark.parametrize("command", ["fit", "split", "unmix", "sessions", "segment", "baseline"])
def test_model_and_report_of_each_command_hold_no_rare_text(command, log_path, tmp_path):
    model_path, report_path = tmp_path / "model.json", tmp_path / "report.html"
    assert run([command, str(log_path), "--save", str(model_path), "--report", str(report_path)]) == 0
    assert find_leaks(model_path.read_text()) == find_leaks(report_path.read_text()) == []
    model = ub.load(model_path)
    assert {"cart opened", compute_digest(PATIENT)} <= set(model.symbols)
    assert set(ub.read(log_path, like=model).symbols) == set(model.symbols)


@pytest.mark.parametrize("command", ["diff", "explain", "cluster-sequences"])
def test_report_of_several_logs_holds_no_rare_text(command, log_path, tmp_path):
    other_path, report_path = write_log(tmp_path / "clean.log", []), tmp_path / "report.html"
    arguments = {"diff": [other_path], "explain": [], "cluster-sequences": [other_path, "--case", "file"]}[command]
    assert run(list(map(str, [command, log_path, *arguments, "--report", report_path]))) == 0
    assert find_leaks(report_path.read_text()) == []


@pytest.mark.parametrize("command", ["baseline", "sessions"])
def test_frequent_secret_is_not_saved_as_a_field_value(command, tmp_path):
    path, model_path, report_path = tmp_path / "app.log", tmp_path / "model.json", tmp_path / "report.html"
    line = f"2026-03-14 15:00:00 INFO {{}} to={ADDRESS} password={PASSWORD} ref={CLOUD_KEY} link=/reset?token={TOKEN}\n"
    path.write_text((line.format("queued") + line.format("sent")) * 100)
    assert run(list(map(str, [command, path, "--save", model_path, "--report", report_path]))) == 0
    assert find_leaks(model_path.read_text() + report_path.read_text()) == []


@pytest.mark.parametrize("name", ["app.log", "app.jsonl"])
def test_loaded_model_matches_rare_messages(name, tmp_path):
    path = write_log(tmp_path / name, RARE_MESSAGES)
    events = ub.read(path)
    model = ub.fit(events, order=1)
    model.save(tmp_path / "model.json")
    ub.write(events, tmp_path / "rows.csv")
    loaded = ub.load(tmp_path / "model.json")
    assert find_leaks((tmp_path / "model.json").read_text()) == []
    assert sum(map(is_digest, loaded.symbols)) == np.count_nonzero(events.frequency < 3) > 0
    for data in path, events, tmp_path / "rows.csv":
        np.testing.assert_array_equal(loaded.surprise(data), model.surprise(events))
    np.testing.assert_array_equal(model.surprise(ub.read(path, like=loaded)), model.surprise(events))
    assert ub.equivalent(model, loaded)


def test_digest_keeps_the_wildcards_of_its_template(log_path, tmp_path):
    ub.fit(log_path, order=0).save(tmp_path / "model.json")
    new_path = write_log(tmp_path / "new.log", ["Badge issued user=ignatius", "Patient Bo Li diagnosed with flu"])
    assert ub.score(ub.load(tmp_path / "model.json"), new_path).unseen == {"Patient Bo Li diagnosed with flu": 1}


def test_third_occurrence_keeps_the_text(tmp_path):
    ub.fit(write_log(tmp_path / "app.log", ["cache warmed"] * 3 + [PATIENT] * 2), order=0).save(tmp_path / "model.json")
    assert find_leaks((tmp_path / "model.json").read_text(), ["cache warmed", PATIENT]) == ["cache warmed"]


def test_derived_models_hold_no_rare_text(log_path, tmp_path):
    clean_path, path = write_log(tmp_path / "clean.log", []), tmp_path / "model.json"
    chain = ub.fit(log_path, order=1)
    for model in (
        ub.fit(clean_path, order=1).update(log_path),
        ub.baseline(clean_path).accept(log_path),
        ub.Mixture([chain], [1.0]),
        pickle.loads(pickle.dumps(chain)),
        ub.fit(ub.scan(log_path, batch_bytes=2000), order=1),
    ):
        model.save(path)
        assert find_leaks(path.read_text()) == []
        assert "cart opened" in ub.load(path).symbols


def test_report_of_other_data_holds_no_rare_text(log_path, tmp_path):
    chain = ub.fit(write_log(tmp_path / "clean.log", []), order=1)
    assert find_leaks(chain.report(data=log_path).html) == []


def test_check_report_shows_findings_with_secrets_masked(log_path, tmp_path):
    baseline = ub.baseline(write_log(tmp_path / "normal.log", ["Keyholder Anselm Roth left early"]))
    html = baseline.report(data=log_path).html
    assert "Ottoline" in html
    assert find_leaks(html, [*SECRETS, "Anselm"]) == []


def test_symbols_that_are_not_messages_keep_their_text(tmp_path):
    ub.fit(["Create Fine", "Pay", "Pay", "Pay"], order=0).save(tmp_path / "model.json")
    assert ub.load(tmp_path / "model.json").symbols == ["Create Fine", "Pay"]


@pytest.mark.parametrize("command", ["split --case", "segment --case", "cluster-sequences --case", "sessions --known"])
def test_an_address_that_names_a_case_is_masked_in_the_report(command, saved, tmp_path):
    rows = "".join(f"{index},{index // 30}{ADDRESS},{'abc'[index % 3]}\n" for index in range(120))
    name, option = command.split()
    arguments = [name, str(saved("time,user,event\n" + rows)), option, "user", "--report", str(tmp_path / "a.html")]
    assert run(arguments) == 0
    assert "hyrule" not in (tmp_path / "a.html").read_text(encoding="utf-8")


def test_an_address_that_names_a_case_is_masked_in_the_report_of_a_check(saved, tmp_path):
    rows = "user,event\n" + "".join(f"{index // 3}{ADDRESS},{'abc'[index % 3]}\n" for index in range(120))
    ub.baseline(ub.read(saved(rows), case="user")).save(tmp_path / "model.json")
    path, report = saved(f"{rows}{ADDRESS},z\n", "new.csv"), tmp_path / "a.html"
    assert run(["check", str(tmp_path / "model.json"), str(path), "--report", str(report)]) == 1
    assert "hyrule" not in report.read_text(encoding="utf-8")
