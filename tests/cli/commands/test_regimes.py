import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from benchmarks.segment import read_bed_mask, split_region

EXAMPLES = Path(__file__).parents[3] / "examples"
MACHINE = EXAMPLES / "machine.csv"


def test_rows_and_intervals_are_written(command):
    outcome = command("segment", MACHINE, "-o", "rows.csv", "--intervals", "stretches.csv")
    assert "Found 2 regimes." in outcome.out
    rows = pl.read_csv("rows.csv")
    assert rows.columns == ["time", "event", "mode", "regime"]
    assert ((rows["mode"] == "worn") == rows["regime"]).mean() > 0.98
    assert pl.read_csv("stretches.csv")["regime"].to_list() == [0, 1, 0, 1, 0]


def test_a_saved_model_labels_a_file_that_has_no_labels(command):
    assert command("segment", MACHINE, "--labels", "mode", "--save", "model.json").status == 0
    pl.read_csv(MACHINE).drop("mode").slice(650, 150).write_csv("new.csv")
    outcome = command("segment", "new.csv", "--model", "model.json", "--intervals", "-")
    assert outcome.out.splitlines()[1].startswith("0,0,150,worn,")
    assert "saved model" in outcome.err
    summary = json.loads(command("segment", MACHINE, "--model", "model.json", "--labels", "mode", "--json").out)
    assert summary["matthews"] > 0.95
    assert "Regime worn" in command("show", "model.json").out


def test_bed_in_gives_bed_out_without_the_background(command):
    command("segment", EXAMPLES / "genes.fa", "--labels", EXAMPLES / "genes.bed", "-o", "found.bed")
    found, expected = (
        [line.split("\t") for line in path.read_text().splitlines()]
        for path in (Path("found.bed"), EXAMPLES / "genes.bed")
    )
    assert [line[:1] + line[3:] for line in found] == [line[:1] + line[3:] for line in expected]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--labels", "genes.bed", "-o", "genes.bed"], "same file as --labels"),
        (["--intervals", "genes.fa"], "--intervals names the same file as the input"),
        (["--intervals", "a.csv", "-o", "a.csv"], "same file as -o"),
        (["--intervals", "-", "--json"], "standard output"),
        (["--model", "genes.bed"], "not a saved model"),
        (["--model", "m.json", "--period", "3"], "Leave out"),
        (["--regimes", "some"], "regimes must be"),
        (["--labels", "genes"], "genes"),
    ],
)
def test_bad_arguments_exit_with_status_2(command, arguments, message):
    for name in "genes.fa", "genes.bed":
        shutil.copy(EXAMPLES / name, name)
    outcome = command("segment", "genes.fa", *arguments)
    assert outcome.status == 2
    assert message in outcome.err


def test_globin_exons_are_found_from_a_few_others(command, real_data, tmp_path):
    dna = real_data / "dna"
    first, second = split_region(dna / "human_beta_globin.fa", dna / "human_beta_globin.cds.bed", tmp_path)
    command("segment", first[0], "--labels", first[1], "--save", "model.json")
    command("segment", second[0], "--model", "model.json", "-o", "found.bed")
    assert np.corrcoef(read_bed_mask(Path("found.bed"), 36_654), read_bed_mask(second[1], 36_654))[0, 1] > 0.45
