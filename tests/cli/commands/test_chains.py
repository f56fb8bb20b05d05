import json
from pathlib import Path

import polars as pl
import pytest

import unbraid as ub
from benchmarks.fit import MODEL_1


@pytest.fixture
def series(tmp_path):
    (tmp_path / "series.txt").write_text("\n".join(map(str, MODEL_1.sample(20_000).sequences()[0])))
    return "series.txt"


def test_the_summary_names_the_classes_and_the_cut(command, series):
    status, out, _ = command("fit", series, "--dendrogram", "--max-order", 4, "--stability")
    assert status == 0
    for expected in "order 3: 5 classes, 10 parameters", "after: *12, 002", "the cut: 5 classes", "stability":
        assert expected in out


def test_json_rows_and_saved_model_agree_with_the_library(command, series):
    fields = json.loads(command("fit", series, "--criterion", "bic", "--json", "-o", "out.csv", "--save", "m.json").out)
    chain = ub.fit(series, criterion="bic")
    assert [item["patterns"] for item in fields["classes"]] == chain.patterns == ub.load("m.json").patterns
    assert [[step["low"] for step in item["next"]] for item in fields["classes"]] == pytest.approx(chain.intervals()[0])
    assert pl.read_csv("out.csv")["surprise"].to_list() == pytest.approx(chain.surprise(series))
    assert json.loads(command("fit", series, "--update", "m.json", "--json").out)["n_events"] == 40_000


def test_classes_and_the_alphabet_are_typed_compactly(command, series):
    fields = json.loads(command("fit", series, "--classes", "*;*1, 02", "--alphabet", "0123", "--json").out)
    assert (fields["symbols"], fields["classes"][1]["patterns"]) == (list("0123"), ["*1", "02"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--order", 30, "--structure", "full"], "3^30"), (["--update", "m.json", "--order", 2], "Leave out --order")],
)
def test_a_bad_request_exits_with_2(command, series, arguments, message):
    status, _, err = command("fit", series, *arguments)
    assert status == 2
    assert message in err


def test_a_given_order_is_not_stated_as_a_finding(command, series):
    out = " ".join(command("fit", series, "--order", 1).out.split())
    assert "The order was given" in out
    assert "depends on" not in out


def test_a_statistician_fits_tests_analyzes_and_simulates(command, tmp_path):
    cases = [list("abc")] * 30 + [list("abbd")] * 10
    rows = [f"{case},{event},{case < 30},1\n" for case, events in enumerate(cases) for event in events]
    (tmp_path / "cases.csv").write_text("case,event,group,weight\n" + "".join(rows))
    data = "cases.csv", "--case", "case", "--event", "event"
    options = "--order", 1, "--prior", 0, "--weights", "weight", "--transitions", "table.csv", "--save", "m.json"
    assert "Terminal symbols" in command("fit", *data, *options).out
    assert pl.read_csv("table.csv").row(6)[:4] == ("b", "c", 30, 0.6)
    tests = json.loads(command("test", *data, "--groups", "group", "--against", "m.json", "--json").out)["tests"]
    assert tests["groups"]["p_value"] < 0.001 < 0.5 < tests["goodness_of_fit"]["p_value"]
    analysis = json.loads(command("analyze", "m.json", "--json").out)
    assert analysis["absorption"][0] == {"symbol": "c", "probabilities": pytest.approx([0.75, 0.75, 1, 0])}
    assert "2.25  a" in command("analyze", "m.json").out
    assert "the sequence has ended" in command("predict", "m.json", "a", "--steps", 3).out
    command("simulate", "m.json", "--sequences", 7, "-o", "sample.csv")
    assert pl.read_csv("sample.csv")["case"].n_unique() == 7


def test_a_matrix_file_is_analyzed(command, tmp_path):
    for text in '"",a,b\na,1,3\nb,2,2\n', "a,b\n0.25,0.75\n0.5,0.5\n":
        (tmp_path / "matrix.csv").write_text(text)
        assert json.loads(command("analyze", "matrix.csv", "--json").out)["stationary"] == pytest.approx([0.4, 0.6])
    (tmp_path / "matrix.csv").write_text("a,b\n0.25,0.7\n0.5,0.5\n")
    assert "must sum to 1" in command("analyze", "matrix.csv").err


def test_the_report_gives_one_probability_for_each_transition():
    chain = ub.fit([list("aab")] * 30 + [list("aa")] * 30, order=1)
    report, probability = chain.report(), f"{chain.matrix[0, 0]:.1%}"
    assert probability in report.charts["heat map"].svg
    assert probability in report.graphs["steps"].svg
    assert report.tables["transitions"]["from"].to_list() == ["a", "a"]


@pytest.fixture
def visits(tmp_path):
    """visits.csv: interleaved cases, of which every third repeats its pages."""
    paths = ["home home cart cart <b> <b> home home" if case % 3 == 0 else "home cart <b> " * 3 for case in range(12)]
    rows = [
        (position, f"u{case}", page) for case, path in enumerate(paths) for position, page in enumerate(path.split())
    ]
    pl.DataFrame(sorted(rows), ["position", "user", "event"], orient="row").write_csv(tmp_path / "visits.csv")
    return "visits.csv"


def test_each_row_gets_the_cluster_of_its_case(command, visits):
    outcome = command("cluster-sequences", visits, "--case", "user", "-o", "rows.csv", "--report", "page.html")
    assert "Found 2 clusters in 12 sequences." in outcome.out
    rows = pl.read_csv("rows.csv")
    assert rows["cluster"].to_list() == [int(int(user[1:]) % 3 == 0) for user in rows["user"]]
    page = Path("page.html").read_text()
    assert "Found 2 clusters" in page
    assert "&lt;b&gt;" in page


def test_saved_model_labels_new_data(command, visits):
    command("cluster-sequences", visits, "--case", "user", "--save", "model.json")
    pl.read_csv(visits).filter(pl.col("user").is_in(["u0", "u3"])).write_csv("new.csv")
    summary = json.loads(command("cluster-sequences", "new.csv", "--model", "model.json", "--json").out)
    assert [cluster["sequences"] for cluster in summary["clusters"]] == [0, 2]
    assert "Cluster 1" in command("show", "model.json").out
    assert command("score", "model.json", "new.csv").status == 0


def test_one_sequence_asks_for_a_case_column(command, table):
    status, _, error = command("cluster-sequences", table)
    assert status == 2
    assert "--case" in error


def test_report_masks_addresses_that_name_cases(command, visits):
    pl.read_csv(visits).with_columns(pl.col("user") + "@example.org").write_csv(visits)
    assert command("cluster-sequences", visits, "--case", "user", "--report", "page.html").status == 0
    assert "u3@example.org" not in Path("page.html").read_text()
