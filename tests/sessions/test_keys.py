import json
import re
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import unbraid as ub
from benchmarks.session_logs import (
    format_rows,
    generate_access_log,
    generate_package_log,
    generate_pool_log,
    generate_service_log,
)
from benchmarks.sessions import RECORDINGS, read_compressed_lines, read_lines, read_recording
from unbraid._sessions.key_search import compute_log_bayes_factor, find_keys
from unbraid._sessions.keys import KeyedBatch, KeyField, SessionKey, SessionTracker
from unbraid._sessions.summary import SessionsSummary


@pytest.mark.parametrize(
    ("id_kind", "expected_keys"),
    [
        ("request", {"request_id"}),
        ("changing", {"request_id", "job_id", "task"}),
        ("thread", {"thread"}),
        ("pid", {"pid"}),
    ],
)
def test_keys_are_found_followed_and_cut_but_context_is_not_a_key(id_kind, expected_keys):
    lines, truth = generate_service_log(0, id_kind)
    found = ub.sessions(read_lines(lines))
    assert set(found.keys) == expected_keys
    assert found.accuracy(truth).exact == 1


@pytest.mark.parametrize(("dispatch", "has_users"), [("busy", True), ("queue", False), ("stack", False)])
def test_a_pool_is_cut_where_values_change_or_work_is_dispatched(dispatch, has_users):
    lines, truth = generate_pool_log(1, dispatch, has_users=has_users)
    found = ub.sessions(read_lines(lines))
    assert (found.accuracy(truth).exact, found.expected_accuracy) == (1, 1)


def test_a_busy_pool_without_values_is_reported_as_ambiguous():
    found = ub.sessions(read_lines(generate_pool_log(1, "busy")[0]))
    assert found.confidence.max() < 0.9
    assert "cannot tell" in SessionsSummary.from_model(found).headline


def test_a_value_that_several_sessions_share_loses_to_their_names():
    lines, truth = generate_package_log(0)
    assert ub.sessions(read_lines(lines)).accuracy(truth).exact == 1


def test_a_cookie_is_a_key_although_its_pages_have_no_order():
    rng = np.random.default_rng(0)
    visits = np.arange(600) // 12 + rng.integers(4, size=600)
    rows = [(row, f"INFO {rng.choice(['saw home', 'saw cart'])} sid={9000 + id_}", 0) for row, id_ in enumerate(visits)]
    assert ub.sessions(read_lines(format_rows(rows)[0])).keys == ["sid"]


@pytest.mark.parametrize("seed", range(3))
def test_values_that_recur_by_chance_across_an_outage_are_no_key(seed):
    items = np.random.default_rng(seed).integers(1000, 2000, 600)
    rows = [(row, f"INFO {'served' if row < 400 else 'refused'} item_id={item}", 0) for row, item in enumerate(items)]
    assert not find_keys(read_lines(format_rows(rows)[0])).keys


def test_a_stored_time_is_no_key():
    steps = [
        (step, f"INFO {('read', 'wrote')[step % 2]} mark={1773500000 + (step + 1) // 2}", 0) for step in range(200)
    ]
    assert not find_keys(read_lines(format_rows(steps)[0])).keys


def test_context_is_evidence_without_a_key():
    lines, truth = generate_service_log(0, "none", 200)
    events = read_lines(lines)
    found, without_fields = ub.sessions(events), ub.sessions(events, keys=[])
    assert (found.keys, list(found.model.evidence), dict(without_fields.model.evidence)) == ([], ["user"], {})
    assert found.accuracy(truth).exact > 0.85 > without_fields.accuracy(truth).exact
    assert found.model.sessions(events).accuracy(truth).exact > 0.85


def test_lines_of_no_session_stand_alone():
    lines, truth = generate_service_log(0, "request", heartbeat_count=60)
    assert ub.sessions(read_lines(lines)).accuracy(truth).exact > 0.98


def test_context_is_no_key_even_if_sessions_never_overlap():
    assert "user" not in ub.sessions(read_lines(generate_service_log(1, "changing", 60, open_count=0.1)[0])).keys


def test_a_constant_pid_does_not_hide_the_key_of_its_writer():
    (server, server_ids), (app, app_ids) = generate_service_log(0, "pid", 60), generate_service_log(1, "request", 50)
    lines = server + [line.replace("INFO ", "box front[7]: front: ") for line in app]
    assert ub.sessions(read_lines(lines)).accuracy(server_ids + [100 + each for each in app_ids]).exact == 1


def test_a_connection_encloses_its_transactions():
    rows = []
    for connection in range(100, 160):
        steps = [
            f"{step} xid={connection}00{n}" for n in range(5) for step in ("began work", "ran a query", "committed")
        ]
        for index, step in enumerate(["opened a connection", *steps, "closed the connection"]):
            rows.append((connection * 5 + index, f"{step} conn={connection}"))
    lines = [f"2026-03-02 09:{time // 60:02}:{time % 60:02} INFO {text}" for time, text in sorted(rows)]
    found = ub.sessions(read_lines(lines))
    assert (found.keys, found.n_sessions) == (["conn"], 60)


def test_a_logged_duration_ties_the_end_to_the_start():
    rng, rows = np.random.default_rng(0), []
    for session, start in enumerate(rng.integers(20, 200, 200).cumsum()):
        duration = rng.integers(5, 900)
        rows += [(start, "request started", session), (start + duration, f"it is done duration_ms={duration}", session)]
    rows.sort()
    events = read_lines([f"2026-03-02 09:00:{time / 1000:06.3f} INFO {text}" for time, text, _ in rows])
    assert ub.sessions(events).accuracy([row[2] for row in rows]).exact == 1


def test_a_pid_that_holds_fragments_is_no_key(real_data):
    lines = read_compressed_lines(real_data / "sessions" / "hdfs.log.gz")[:20_000]
    assert not find_keys(read_lines([re.sub(r"blk_-?\d+", "blk", line) for line in lines])).keys


def test_a_few_lines_show_their_key():
    lines, truth = generate_service_log(1, "request", session_count=4)
    assert ub.sessions(read_lines(lines)).accuracy(truth).exact == 1


@pytest.mark.parametrize("name", RECORDINGS)
def test_recorded_programs(name):
    events, truth = read_recording(name)
    assert ub.sessions(events).accuracy(truth).exact == 1


@pytest.mark.parametrize("value_count", [5, 100, 1000])
@pytest.mark.parametrize("copy_count", [1, 2])
def test_random_ids_in_noise_are_no_key(value_count, copy_count):
    rng, words = np.random.default_rng(0), ["opened a file", "sent mail to the owner", "disk is nearly full"]
    lines = [
        f"2026-03-02 09:{row // 60:02}:{row % 60:02} INFO {rng.choice(words)} id={10_000 + rng.integers(value_count)}"
        for row in range(1000)
    ]
    assert not ub.sessions(read_lines(np.repeat(lines, copy_count).tolist())).any_found


def test_keys_of_json_logs_are_found_but_columns_of_tables_are_not(tmp_path):
    lines, truth = generate_service_log(0, "none", session_count=60)
    rows = [
        {"time": line[:23], "msg": line[29:-11], "trace": f"t{id_:08x}"} for line, id_ in zip(lines, truth, strict=True)
    ]
    (path := tmp_path / "app.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert ub.sessions(path).keys == ["trace"]
    table = ub.read(pl.DataFrame(rows).rename({"msg": "event"}))
    assert not find_keys(table).keys
    assert ub.sessions(table, keys="trace").accuracy(truth).exact == 1


def test_a_saved_process_applies_its_keys(tmp_path):
    ub.sessions(read_lines(generate_service_log(0, "thread")[0])).model.save(tmp_path / "process.json")
    lines, truth = generate_service_log(1, "thread", session_count=20)
    assert ub.load(tmp_path / "process.json").sessions(read_lines(lines)).accuracy(truth).exact == 1


@pytest.mark.parametrize("seed", range(5))
def test_the_tracker_equals_the_reference_for_any_batch_size(seed):
    rng, size = np.random.default_rng(seed), 200
    hashes, timestamps = rng.integers(12, size=(1, size)).astype(np.uint64), rng.integers(1, 400_000, size).cumsum()
    is_end, is_start = rng.random((2, 1, size)) < 0.4
    expected, last_rows = [], {}
    for row, value in enumerate(hashes[0].tolist()):
        last = last_rows.get(value)
        is_new = last is None or timestamps[row] - timestamps[last] > 3e6 or (is_end[0, last] and is_start[0, row])
        expected.append(-1 if not value else row if is_new else expected[last])
        last_rows[value] = row
    tracker = SessionTracker([SessionKey((KeyField("id"),), max_gap=3.0)])
    batches = np.array_split(np.arange(size), 1 + 9 * seed)
    actual = np.concatenate(
        [tracker.label_batch(KeyedBatch(hashes[:, b], is_end[:, b], is_start[:, b], timestamps[b])) for b in batches]
    )
    assert len(set(zip(actual, expected, strict=True))) == len(set(actual)) == len(set(expected))


def test_the_bayes_factor_equals_sequential_prediction():
    sessions, boundary = [[0, 1, 2], [0, 2], [0, 1, 1, 2]], 3
    pairs = [pair for each in sessions for pair in zip([boundary, *each], [*each, boundary], strict=True)]
    marginal, counts, expected = np.bincount([b for _, b in pairs]) / len(pairs), np.zeros((4, 4)), 0.0
    for a, b in pairs:
        expected += np.log((counts[a, b] + marginal[b]) / (counts[a].sum() + 1) / marginal[b])
        counts[a, b] += 1
    predecessors = np.array([-1, 0, 1, -1, 3, -1, 5, 6, 7], np.int32)
    assert compute_log_bayes_factor(np.concatenate(sessions), predecessors) == pytest.approx(expected)


def test_an_address_and_a_timeout_give_the_ordinary_sessions():
    events = read_lines(generate_access_log(0)[0])
    frame = pl.DataFrame({"ip": events.column("ip"), "time": events.times})
    visit = (pl.col("time").diff() > timedelta(minutes=30)).fill_null(False).cum_sum().over("ip")
    expected = frame.select(pl.format("{} {}", "ip", visit)).to_series()
    found = ub.sessions(events, keys=["ip"], max_gap=1800)
    assert (found.keys, found.accuracy(expected).exact, found.expected_accuracy) == (["ip"], 1, 1)


def test_user_agents_and_referrers_separate_visitors():
    lines, truth = generate_access_log(0)
    events = read_lines(lines)
    results = [ub.sessions(events, keys=keys, max_gap=1800) for keys in (["ip"], ["ip", "user_agent"], None)]
    by_address, by_agent, default = (found.accuracy(truth).exact for found in results)
    assert by_address < by_agent < default
    assert results[-1].keys == ["ip", "user_agent"]


def test_a_scan_gives_the_same_sessions(tmp_path):
    (path := tmp_path / "app.log").write_text("\n".join(generate_service_log(0, "changing")[0]) + "\n")
    scan, expected = ub.sessions(ub.scan(path, batch_bytes=20_000)), ub.sessions(path)
    assert (scan.keys, scan.n_sessions) == (expected.keys, expected.n_sessions)
    scan.write(tmp_path / "out.csv")
    assert pl.read_csv(tmp_path / "out.csv")["session"].to_list() == expected.labels.tolist()
    with pytest.raises(ub.InputError, match="no session key"):
        ub.sessions(ub.scan(path), keys=[])


def test_otlp_has_a_trace_for_each_session_and_a_span_for_each_event(tmp_path):
    events = read_lines(generate_service_log(0, "request", session_count=20)[0])
    ub.sessions(events).write_otlp(tmp_path / "out.otlp.json", events)
    (resource,) = json.loads((tmp_path / "out.otlp.json").read_text())["resourceSpans"]
    spans = resource["scopeSpans"][0]["spans"]
    roots = {span["spanId"]: span for span in spans if "parentSpanId" not in span}
    assert len({span["traceId"] for span in roots.values()}) == 20
    assert len({span["spanId"] for span in spans}) == len(events) + 20
    for span in spans:
        root = roots[span.get("parentSpanId", span["spanId"])]
        assert (span["traceId"], len(span["traceId"]), len(span["spanId"])) == (root["traceId"], 32, 16)
        times = root["startTimeUnixNano"], span["startTimeUnixNano"], span["endTimeUnixNano"], root["endTimeUnixNano"]
        assert list(times) == sorted(times, key=int)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": "nothing"}, "nothing"),
        ({"keys": [1]}, "list of field names"),
        ({"keys": "user", "known": "user"}, "both"),
    ],
)
def test_invalid_keys_are_named(options, message):
    with pytest.raises(ub.InputError, match=message):
        ub.sessions(read_lines(generate_service_log(0, "request", session_count=5)[0]), **options)
