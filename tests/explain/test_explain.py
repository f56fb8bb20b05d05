import base64
import gzip
import json
import re
from datetime import datetime

import numpy as np
import polars as pl
import pytest

import unbraid as ub
from benchmarks.explain import has_claim
from tests.explain.logs import EXAMPLE, PASSWORD, RARE_NAME, explain_example, write_job_log
from unbraid._explain.summary import format_steps
from unbraid._report import explorer
from unbraid._text import abbreviate_message


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return ub.explain_log(write_job_log(tmp_path_factory.mktemp("jobs") / "jobs.log"))


def decode_payload(html):
    return json.loads(gzip.decompress(base64.b64decode(re.search(r'id="log-data">([^<]*)', html)[1])))


def test_the_example_gives_its_services_sessions_and_outage():
    explanation, text = explain_example(), EXAMPLE.read_text()
    assert explanation.services["service"].to_list() == ["api", "payments", "stock", "mailer", "scheduler"]
    assert explanation.paths["session_count"].sum() == len(set(re.findall(r"(?:request_id|run)=\w+", text)))
    truth = re.findall(r"(?:request_id|run)=\w+", text)
    assert explanation.sessions.accuracy(truth).exact == 1
    assert explanation.errors["event_count"].to_list() == [text.count("ERROR")]
    assert explanation.incidents.height > 0
    assert explanation.incidents["start"].min() >= datetime(2026, 3, 3, 9, 5, 50)
    assert explanation.incidents["end"].max() <= datetime(2026, 3, 3, 9, 7, 10)
    assert not explanation.skipped


def test_a_baseline_is_a_model_a_saved_model_or_a_normal_log(tmp_path):
    normal_log = EXAMPLE.with_stem("checkout-normal")
    baseline = ub.baseline(normal_log)
    baseline.save(tmp_path / "baseline.json")
    expected = baseline.find_incidents(EXAMPLE)["line"].to_list()
    assert expected
    for reference in baseline, tmp_path / "baseline.json", normal_log:
        assert ub.explain_log(EXAMPLE, baseline=reference).incidents["line"].to_list() == expected
    ub.fit(list("abab")).save(tmp_path / "chain.json")
    with pytest.raises(ub.InputError, match="saved Chain"):
        ub.explain_log(EXAMPLE, baseline=tmp_path / "chain.json")


def test_rare_paths_name_their_difference(jobs):
    rare = jobs.paths.filter("is_rare")
    assert jobs.paths["session_count"].to_list() == [297, 2, 1]
    assert rare["missing"].list.len().to_list() == [1, 0]
    assert "Stored thumbnail" in rare["missing"][0][0]
    assert RARE_NAME in rare["added"][1][0]


def test_a_session_that_the_end_of_the_log_cuts_off_is_not_a_rare_path():
    cases = [["open", "read", "close"]] * 200
    assert not ub.explain_log([*cases, ["open", "read"]]).paths["is_rare"].any()
    assert ub.explain_log([*cases, ["open", "read"], *cases]).paths["is_rare"].sum() == 1


def test_a_server_error_gives_its_status_and_a_rare_failure_is_listed_but_hidden_on_the_page(tmp_path):
    lines = [f"request finished status={502 if index % 100 == 7 else 200}" for index in range(400)]
    lines[250] = f"the worker of {RARE_NAME} was killed"
    path = tmp_path / "app.log"
    path.write_text("".join(f"2026-01-05 10:00:{i / 100:06.3f} INFO {line}\n" for i, line in enumerate(lines)))
    explanation = ub.explain_log(path)
    assert explanation.errors.select("event_count", "line", "status").rows() == [(4, 8, 502)]
    report = explanation.report()
    assert (
        explanation.rare_failures["line"].to_list() == report.tables["rare failure messages"]["line"].to_list() == [251]
    )
    assert RARE_NAME not in report.html


def test_a_cyclic_workflow_starts_after_its_pause_although_the_log_starts_within_it():
    seconds = (np.tile([0.1, 0.1, 30], 200) * np.random.default_rng(0).exponential(size=600)).cumsum()
    frame = pl.DataFrame({"time": (seconds * 1e6).astype("datetime64[us]"), "event": ["read", "close", "open"] * 200})
    assert ub.explain_log(frame).workflows["path"].to_list() == [["open", "read", "close"]]


def test_durations_are_those_of_the_named_cases():
    seconds = np.array([0, 1, 2, 4, 10, 19])
    frame = pl.DataFrame({"time": (seconds * 1000).astype("datetime64[ms]"), "event": list("aabbab")})
    events = ub.read(frame.with_columns(case=pl.Series(list("xyxyzz"))), case="case")
    assert ub.explain_log(events).paths.select("session_count", "median_seconds", "max_seconds").rows() == [(3, 3, 9)]


@pytest.mark.parametrize("kind", ["all_duplicates", "deploy", "bursts"])
def test_nothing_is_claimed_on_a_nuisance_stream(kind):
    assert not has_claim(kind, 0)


@pytest.mark.parametrize("data", [["a"], ["a", None, "\ud800"], np.random.default_rng(0).integers(5, size=300)])
def test_unsupported_analyses_are_skipped_with_a_reason(data):
    explanation = ub.explain_log(data)
    assert set(explanation.skipped) == {"workflows", "sessions", "incidents"}
    assert json.loads(json.dumps(explanation.summarize().to_dict()))["sessions"] is None
    assert "Skipped incidents: the log has no ordered times, so they need a baseline." in explanation.report().html


def test_a_page_holds_raw_text_only_on_request_and_never_a_credential(jobs):
    for with_lines in False, True:
        html = jobs.report(with_lines=with_lines).html
        content = html + json.dumps(decode_payload(html))
        assert PASSWORD not in content
        assert (RARE_NAME in content) == with_lines
        assert (jobs.events.column("job_id")[0] in content) == with_lines
        assert str(jobs.events.files.paths[0].parent) not in content


def test_a_large_page_counts_every_line_and_embeds_whole_sessions(monkeypatch):
    monkeypatch.setattr(explorer, "MAX_PAYLOAD_BYTES", 7_000)
    explanation = explain_example()
    content = decode_payload(explanation.report().html)
    rows = pl.DataFrame(content["rows"]).with_columns(pl.col("line").cum_sum())
    totals = rows.group_by("template").agg(pl.sum("count")).sort("template")
    assert totals["count"].to_list() == explanation.events.frequency.tolist()
    assert 0 < rows.filter(pl.col("line") > 0).height < 0.7 * len(explanation.events)
    sizes = explanation.to_frame()["session"].value_counts()
    assert set(rows.filter(pl.col("session") >= 0)["session"].value_counts().rows()) <= set(sizes.rows())
    assert set(rows["line"].gather(content["incidents"][0]["rows"])) <= set(explanation.incidents["lines"][0])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("api: INFO Order confirmed request_id=<*>", "api: Order confirmed"),
        ("<*> INFO dfs.DataNode$Scanner: Verified <*>", "Verified <*>"),
        ("dfs.Names: BLOCK* NameSystem.delete: <*>", "BLOCK* NameSystem.delete: <*>"),
        ("db: ERROR deadlock decision=failed", "db: ERROR deadlock decision=failed"),
        ("db: id=<*>", "db: id=<*>"),
        ("resized to <*> - <*>, <*>), <*>) now", "resized to <*> now"),
    ],
)
def test_abbreviation_keeps_the_words_of_a_message(template, expected):
    assert abbreviate_message(template) == expected


def test_a_shortened_path_keeps_its_ends_and_omits_a_repeated_service():
    steps = ["api: start", "api: retry", "db: commit", "api: finish"]
    assert format_steps(steps) == "api: start → retry → db: commit → api: finish"
    assert format_steps(steps, 30) == "api: start → … → finish"
    assert format_steps(steps, 20) == "api: start… → finish"
    assert format_steps(["sync of the index started", "sync of the index ended"]) == "sync of the index started → ended"


def test_a_duration_below_the_resolution_of_the_clock_is_not_written_as_zero():
    frame = pl.DataFrame({"time": np.array([0, 0, 2, 2, 5, 5]) * 1000, "event": list("ababab"), "case": list("xxyyzz")})
    summary = ub.explain_log(ub.read(frame.cast({"time": pl.Datetime("ms")}), case="case")).summarize()
    assert (summary.format_seconds(0), summary.format_seconds(3)) == ("<1.0 s", "3.0 s")
