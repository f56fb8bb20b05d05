"""What a report shows, retains and rejects."""

import pickle
import re
import subprocess
import sys

import numpy as np
import pytest

import unbraid as ub
from tests.cycles import create_cycle
from tests.report.models import KINDS, MARKUP, build_model_and_data, build_report, sample_interleaved
from unbraid._events import Events
from unbraid._model import Provenance
from unbraid._report import create_report
from unbraid._report.page import Report, Section
from unbraid._report.pages.mixture import create_comparison_report
from unbraid._store import summarize_model
from unbraid.mixtures.summary import ComparisonSummary


def get_tooltips(chart):
    return [row["tooltip"] for layer in chart.spec["layer"] for row in layer["data"]["values"] if "tooltip" in row]


@pytest.fixture
def log(tmp_path):
    """Newest first, so that the order of the lines is not that of the stream."""
    rows = [
        f"2026-01-01 00:{i // 60:02}:{i % 60:02},{MARKUP.index(s)}x,secret"
        for i, s in enumerate(sample_interleaved().sequences()[0])
    ]
    (tmp_path / "app.html").write_text("time,event,note\n" + "\n".join(rows[::-1]) + "\n")
    return ub.read(tmp_path / "app.html", format="csv", event="event", time="time")


def test_a_learned_model_shows_its_own_events_with_their_lines_and_no_other_column(log, tmp_path):
    mixture, lines = ub.split(log), (tmp_path / "app.html").read_text().splitlines()
    default_report, explicit_report = mixture.report(tmp_path / "out.html"), mixture.report(data=log)
    assert get_tooltips(default_report.charts["stream"]) == get_tooltips(explicit_report.charts["stream"])
    for tooltip in get_tooltips(default_report.charts["stream"]):
        symbol, location, source = tooltip.splitlines()
        line, time = location.removeprefix("line ").split(", ")
        assert lines[int(line) - 1] == f"{time},{symbol},secret"
        assert symbol in mixture.groups[int(source.removesuffix(")").rpartition("(source ")[2])]
    page = (tmp_path / "out.html").read_text(encoding="utf-8")
    assert "Found 2 sources" in page
    assert "secret" not in page
    assert str(tmp_path) not in page


def test_the_preview_events_are_never_saved_or_pickled(log, tmp_path):
    mixture = ub.split(log)
    mixture.save(tmp_path / "model.json")
    assert "2026" not in (tmp_path / "model.json").read_text()
    for copy in ub.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(mixture)):
        assert copy.origin == mixture.origin
        assert "simulated" in copy.report().notes[0]


def test_the_preview_events_are_a_bounded_copy(monkeypatch):
    monkeypatch.setattr("unbraid._events.MAX_PREVIEW_BYTES", 500)
    events = sample_interleaved()
    mixture, first = ub.split(events), events.codes[:400].copy()
    events.codes[:] = 0
    kept = mixture.origin.preview.to_events()
    assert 400 < len(kept) <= 500
    assert np.array_equal(kept.codes[:400], first)
    assert f"first {len(kept)} of its 900 events" in mixture.report().notes[0]


@pytest.mark.parametrize("size", [1, 127, 128, 129, 40_000])
def test_the_preview_codes_survive_their_narrow_type(size):
    events = Events.from_codes(np.array([size - 1, -1, 0]), range(size))
    assert Provenance.from_events(events, {}).preview.to_events().codes.tolist() == [size - 1, -1, 0]


def test_a_report_never_replaces_its_input_or_passes_for_another_format(log, tmp_path):
    mixture = ub.split(log)
    with pytest.raises(ub.InputError, match="is the input"):
        mixture.report(tmp_path / "app.html")
    with pytest.raises(ub.InputError, match=r"Use the extension \.html"):
        mixture.report(tmp_path / "graph.svg")
    with pytest.raises(ub.InputError, match="data="):
        mixture.report(log)


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_model_shows_itself_in_a_notebook(kind, tmp_path):
    build_model_and_data(kind)[0].save(tmp_path / "model.json")
    assert "<svg" in ub.load(tmp_path / "model.json")._repr_html_()


@pytest.mark.parametrize(
    ("make", "data", "finding"),
    [
        (lambda: ub.split(["a"]), None, "noise"),
        (lambda: ub.split(sample_interleaved()), ["new", None, "\ud800\x00"], "Found 2 sources"),
        (
            lambda: ub.Mixture([create_cycle("ab"), create_cycle("bc")], switch=[[1, 0], [0.5, 0.5]]),
            None,
            "A mixture of 2 sources",
        ),
        (lambda: ub.fit([7]), None, "no memory"),
        (lambda: create_cycle([1, "1", "\ud800"]), [1, 1, "new"], "depends on the last one"),
        (lambda: ub.Chain.from_classes([["*0", "11"], ["01"]], [[0.5, 0.5], [1, 0]], [0, 1]), None, "2 classes"),
        (lambda: ub.Regimes([create_cycle("ab")], [[1]]), ["a", None, "z"], "1 regime"),
        (lambda: ub.sessions(["a", None, "b"]), None, "in 2 events"),
        (lambda: build_model_and_data("sessions")[0].model, None, "learned from 60 sessions"),
        (lambda: build_model_and_data("sessions")[0], MARKUP[:3] * 2, "in 6 events"),
        (lambda: ub.baseline(sample_interleaved()), sample_interleaved(50), "Nothing unusual in 50 events"),
    ],
)
def test_degenerate_models_and_data_still_give_a_page(make, data, finding):
    report = make().report(data=data)
    assert finding in report.finding
    assert report.html.encode().endswith(b"</html>")


@pytest.mark.parametrize("work", [0, 10**9])
def test_a_dendrogram_marks_each_class_of_the_contexts_that_it_shows(work, monkeypatch):
    monkeypatch.setattr("unbraid._report.context_plots.MAX_LINKAGE_COST", work)
    monkeypatch.setattr("unbraid._report.context_plots.MAX_DRAWN_LEAVES", 8)
    tooltips = get_tooltips(build_model_and_data("chain")[0].report().charts["dendrogram"])
    leaves = [tooltip.rpartition(" ")[2] for tooltip in tooltips if tooltip.startswith("After")]
    assert len(leaves) == 8
    assert sorted(tooltip.removeprefix("Class ") for tooltip in tooltips if tooltip.startswith("Class")) == sorted(
        set(leaves)
    )
    assert sum("rejected" in tooltip for tooltip in tooltips) == 3 * (len(set(leaves)) - 1)  # A merge is three lines.


def test_a_comparison_names_the_word_that_differs_and_draws_both_models():
    a, b = create_cycle("abc"), create_cycle("acb")
    report = create_comparison_report((a, b), ComparisonSummary(comparison := ub.equivalent(a, b)))
    assert " → ".join(comparison.word) in report.finding
    assert list(report.graphs) == ["first source 0", "second source 0"]
    assert report.html.count("<svg") == 2


def test_a_page_says_when_its_figures_are_of_other_data():
    mixture = build_model_and_data("mixture")[0]
    assert "other data, of 50 events" in mixture.report(data=sample_interleaved(50)).notes[0]
    assert not any(mixture.report(data=sample_interleaved()).notes)


def test_a_forked_child_is_rejected_where_it_would_hang(monkeypatch):
    create_cycle("ab").report()
    monkeypatch.setattr("os.getpid", lambda: -1)
    with pytest.raises(ub.InputError, match="spawn"):
        create_cycle("ab").report()


def test_tables_hold_the_models_own_numbers():
    chain, sessions = build_model_and_data("chain")[0], build_model_and_data("sessions")[0]
    table = build_report("chain").tables["probabilities"].filter(**{"class": 0})
    assert table["probability"].to_numpy() == pytest.approx(chain.probabilities[0])
    assert table["low"].to_numpy() == pytest.approx(chain.intervals()[0, 0])
    assert build_report("sessions").tables["paths"]["sessions"].to_list() == [n for _, n in sessions.paths()]
    assert build_report("regimes").tables["intervals"]["start"].to_list() == list(range(0, 600, 100))
    [worst] = build_report("check").tables["reasons"].to_dicts()
    assert (worst["count"], worst["lines"]) == (1, "29")
    assert MARKUP[0] in worst["reason"]


def test_the_most_surprising_event_of_a_long_stream_keeps_its_mark():
    data = np.arange(50_000) % 3
    data[31_337] = 9
    assert any(
        tooltip.startswith("9\nevent 31,338")
        for tooltip in get_tooltips(ub.fit(data[:900]).report(data=data).charts["surprise"])
    )


def test_a_command_that_draws_nothing_imports_no_charting_code(log, tmp_path):
    script = """
import sys
from unbraid.cli import run
assert run(["split", sys.argv[1], "--format", "csv", "--event", "event"]) == 0
assert not {"unbraid._report", "vl_convert", "pygraphviz", "jinja2"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "app.html"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_page_of_a_prefix_of_a_scan_says_so(monkeypatch, tmp_path):
    chain, path = create_cycle("abc"), tmp_path / "events.csv"
    ub.write(chain.sample(5000), path)
    assert not create_report(chain, None, ub.scan(path)).notes
    monkeypatch.setattr("unbraid._events.MAX_PREVIEW_BYTES", 500)
    [note] = create_report(chain, None, ub.scan(path)).notes
    assert re.fullmatch(r"The figures show the first \d+ of 5,000 events\.", note)


def test_a_section_renders_a_summary_with_markup_as_text():
    summary = summarize_model(build_model_and_data("mixture")[0])
    html = Report("Title", summary.headline, [Section("Summary", "", summary)]).html
    assert "&lt;img src=x&gt;" in html
    assert "<img" not in html
