"""`--report`, on every subcommand that makes or uses a model."""

import json
from pathlib import Path

import pytest

MODEL_FILES = {"split": "mixture.json", "fit": "chain.json", "baseline": "normal.json"}


@pytest.mark.parametrize(
    ("line", "title"),
    [
        ("split app.csv", "Sources of app.csv"),
        ("unmix app.csv", "Sources of app.csv"),
        ("fit app.csv", "Chain of app.csv"),
        ("sessions app.csv", "Sessions of app.csv"),
        ("segment app.csv", "Regimes of app.csv"),
        ("baseline app.csv", "Baseline of app.csv"),
        ("compare mixture.json mixture.json", "Comparison"),
        ("check normal.json app.csv", "Check of app.csv"),
        ("diff app.csv app.csv", "Diff of app.csv"),
        ("score mixture.json app.csv", "Sources of app.csv"),
        ("show mixture.json", "Sources"),
        ("predict chain.json open", "Chain"),
        ("simulate chain.json 50", "Chain"),
    ],
)
def test_the_subcommand_writes_its_page(command, table, line, title):
    for subcommand, saved in MODEL_FILES.items():
        if saved in line:
            command(subcommand, table, "--save", saved)
    assert command(*line.split(), "--report", "page.html").status == 0
    assert f"<title>{title}</title>" in Path("page.html").read_text(encoding="utf-8")


def test_json_names_the_report_and_stdout_holds_only_the_page(command, table):
    assert json.loads(command("split", table, "--report", "a.html", "--json").out)["written"] == {"report": "a.html"}
    assert command("split", table, "--report", "-").out == Path("a.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "cause"), [("app.csv", "same file"), ("nowhere/a.html", "directory does not exist"), ("a.png", ".html")]
)
def test_a_bad_name_is_rejected_before_anything_is_written(command, table, name, cause):
    status, _, message = command("split", table, "--save", "model.json", "--report", name)
    assert status == 2
    assert cause in " ".join(message.split())
    assert not Path("model.json").exists()
