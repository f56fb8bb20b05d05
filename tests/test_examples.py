"""The scripts in examples/ run, and write what they say."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize(
    ("name", "said", "written"),
    [
        ("logs", "Found 4 sources", {"shop.html", "source-0.svg", "orders.html"}),
        ("sessions", "of links are expected to be right", {"visits.html", "process-map.dot", "visits.csv"}),
        ("dna", "Learned 2 regimes", {"memory.html", "genes.html", "found.bed"}),
    ],
)
def test_the_example_runs(name, said, written, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert said in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir() if path.stat().st_size} == written
