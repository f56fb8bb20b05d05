import json
from pathlib import Path

import pytest

import unbraid as ub
from benchmarks.fit import MODEL_1

SAMPLES = sorted((Path(__file__).parents[2] / "store" / "samples").glob("*.json"))


@pytest.fixture
def model(tmp_path):
    MODEL_1.save(tmp_path / "model.json")
    return "model.json"


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_every_kind_of_model_is_shown_simulated_and_predicts(command, sample):
    assert command("show", sample).status == 0
    assert json.loads(command("show", sample, "--json").out)["kind"] == json.loads(sample.read_text())["kind"]
    assert len(command("simulate", sample, "-n", 20).out.splitlines()) == 21
    assert sum(
        item["probability"] for item in json.loads(command("predict", sample, "--json").out)["next"]
    ) == pytest.approx(1)


def test_a_model_of_integers_scores_the_text_that_it_simulates(command, model):
    command("simulate", model, 500, "--seed", 3, "-o", "sample.csv")
    fields = json.loads(command("score", model, "sample.csv", "--json").out)
    assert fields["unseen"] == []
    assert fields["bits"] == pytest.approx(MODEL_1.surprise(MODEL_1.sample(500, 3)).sum())


def test_score_names_unseen_symbols_and_leaves_out_breaks(command, model):
    Path("new.txt").write_text("0\n1\n\n[red]x\n2\n")
    fields = json.loads(command("score", model, "new.txt", "--json", "-o", "out.csv").out)
    assert (fields["events"], fields["unseen"]) == (4, [{"symbol": "[red]x", "count": 1}])
    assert fields["most_surprising"][0]["line"] == 4
    assert Path("out.csv").read_text().splitlines()[3] == "3,,"
    assert "[red]x" in command("score", model, "new.txt").out


def test_an_impossible_event_is_counted_and_the_json_stays_valid(command):
    ub.Chain.from_matrix([[0, 1], [1, 0]], "ab").save("strict.json")
    Path("new.txt").write_text("a b b a")
    fields = json.loads(command("score", "strict.json", "new.txt", "--json").out)
    assert (fields["bits"], fields["impossible_events"]) == (None, 1)


@pytest.mark.parametrize("history", [["1", "0", "2"], ["102"], ["1,0,2"], ["history.txt"]])
def test_a_history_is_typed_or_read(command, model, history):
    Path("history.txt").write_text("2 2 2\n1 0 2\n")
    assert command("predict", model, *history).out.split() == ["50.0%", "2", "40.0%", "1", "10.0%", "0"]


def test_a_mistyped_history_is_rejected(command, model):
    assert "neither a symbol of the model nor a file" in command("predict", model, "histroy.txt").err


def test_letters_are_simulated_as_fasta(command, model):
    chain = ub.Chain.from_shares([0.25] * 4, "ACGT")
    chain.save("dna.json")
    command("simulate", "dna.json", 140, "-o", "sample.fa")
    assert ub.read("sample.fa").sequences() == chain.sample(140).sequences()
    assert command("simulate", model, "-o", "digits.fa").status == 2


def test_no_output_replaces_the_model(command, model):
    assert command("simulate", model, "-o", model).status == command("score", model, "x", "-o", model).status == 2
    assert ub.load(model).order == 3


def test_each_subcommand_draws_a_report(command, model):
    for verb, *rest in ["simulate", "-o", "sample.csv"], ["score", "sample.csv"], ["predict"], ["show"]:
        assert command(verb, model, *rest, "--report", f"{verb}.html").status == 0
        assert "<html" in Path(f"{verb}.html").read_text()


@pytest.mark.parametrize("verb", ["score", "check"])
def test_data_before_the_model_is_reported_as_the_error(command, model, table, verb):
    status, _, err = command(verb, table, model)
    assert status == 2
    assert "Pass the model first" in err


@pytest.mark.parametrize(("verb", "option"), [("fit", "--update"), ("sessions", "--model"), ("segment", "--model")])
def test_rows_never_replace_the_model_that_a_subcommand_reads(command, model, table, verb, option):
    status, _, err = command(verb, table, option, model, "-o", model)
    assert status == 2
    assert f"-o names the same file as {option}" in err


@pytest.fixture(autouse=True)
def models(tmp_path):
    symbols = ["[red]a", "b\x1b[2J"]
    ub.Chain.from_matrix([[0.5, 0.5], [0.5, 0.5]], symbols).save(tmp_path / "coin.json")
    ub.Chain.from_matrix([[0.75, 0.25], [0.25, 0.75]], symbols).save(tmp_path / "sticky.json")
    ub.Mixture([ub.Chain.from_matrix([[1]], [symbol]) for symbol in symbols]).save(tmp_path / "two.json")


def test_equivalent_models_exit_with_0(command):
    status, out, _ = command("compare", "coin.json", "two.json")
    assert (status, out.split(":")[0]) == (0, "Equivalent")


def test_different_models_exit_with_1_and_show_the_word_as_text(command):
    status, out, _ = command("compare", "coin.json", "sticky.json")
    assert status == 1
    for text in "'[red]a' -> '[red]a'", "0.25 in coin.json", "0.375 in sticky.json", "2 symbols: 25.0%":
        assert text in out
    assert "\x1b" not in out


def test_json(command):
    fields = json.loads(command("compare", "coin.json", "sticky.json", "--json").out)
    assert (fields["equivalent"], fields["word"], fields["probabilities"]) == (False, ["[red]a"] * 2, [0.25, 0.375])


def test_a_missing_model_is_bad_input(command):
    status, _, err = command("compare", "coin.json", "none.json")
    assert status == 2
    assert "none.json" in err


@pytest.mark.parametrize("is_mixture", [False, True])
def test_fitted_models_differ_only_beyond_sampling_error(command, is_mixture):
    for seed, (name, probability) in enumerate({"a": 0.8, "b": 0.8, "c": 0.6}.items()):
        chain = ub.Chain.from_matrix([[0.1, 0.9], [probability, 1 - probability]], "xy")
        mixture = ub.Mixture([chain, ub.Chain.from_matrix([[0, 1], [1, 0]], "pq")])
        (ub.split(mixture.sample(3000, seed)) if is_mixture else ub.fit(chain.sample(3000, seed))).save(f"{name}.json")
    status, out, _ = command("compare", "a.json", "b.json")
    assert (status, out.split(":")[0]) == (0, "No significant difference")
    assert command("compare", "a.json", "b.json", "--exact").status == 1
    status, out, _ = command("compare", "a.json", "c.json", "--json")
    assert (status, json.loads(out)["test"]["p_value"] < 1e-6) == (1, True)
