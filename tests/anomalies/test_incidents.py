"""Faults in a simulated service become incidents: in a file, live, against a good run and within one log."""

import json
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

import unbraid as ub
from unbraid.anomalies import diff_logs, find_incidents_within
from unbraid.io.follow import Block

START = datetime(2026, 3, 14, 10)
FAULTS = {
    "slow": (20, "slow step", "takes 1."),
    "errors": (50, "unusual value", "503"),
    "flood": (80, "burst", "'10.0.0.99'"),
    "large": (105, "unusual value", "items of"),
    "stopped": (130, "silence", "'cron' writes nothing"),
    "crash": (160, "new message", "out of memory"),
}


def simulate_lines(seed, faults=(), seconds=180):
    """Return the lines of an API and a periodic job. Each of `faults` lasts 10 s, but a stopped job stays stopped."""
    rng, entries = np.random.default_rng(seed), []

    def is_active(fault, time):
        return fault in faults and 0 <= time - FAULTS[fault][0] < (1e9 if fault == "stopped" else 10)

    starts = [(time, rng.integers(1, 20)) for time in rng.uniform(-1, seconds, 4 * seconds)]
    starts += [(time, 99) for time in FAULTS["flood"][0] + rng.uniform(0, 10, 60 * ("flood" in faults))]
    for time, client in starts:
        request, delay = (
            f"request_id={rng.bytes(8).hex()}",
            rng.uniform(0.04, 0.08) * (20 if is_active("slow", time) else 1),
        )
        items, status = (
            rng.integers(1, 90) * (50 if is_active("large", time) else 1),
            503 if is_active("errors", time) else 200,
        )
        entries.append((time, "api", f"INFO request started client=10.0.0.{client} {request}"))
        entries.append((time + 0.005, "api", f"INFO basket loaded items={items} {request}"))
        entries.append((time + delay, "api", f"INFO request finished status={status} {request}"))
    entries += [(time, "cron", "INFO backup done") for time in range(0, seconds, 2) if not is_active("stopped", time)]
    if "crash" in faults:
        entries += [(160 + index / 100, "api", "ERROR out of memory, password=Sword" + "fish") for index in range(500)]
    return [
        f"{service}-1 | {(START + timedelta(seconds=float(time))).isoformat(' ', 'milliseconds')} {text}\n"
        for time, service, text in sorted(entries)
        if 0 <= time < seconds
    ]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("incidents")
    for seed, name in enumerate(("training", "normal", "faulty")):
        (directory / f"{name}.log").write_text("".join(simulate_lines(seed, FAULTS if name == "faulty" else ())))
    ub.baseline(directory / "training.log").save(directory / "baseline.json")
    return directory


@pytest.fixture(scope="module")
def baseline(logs):
    return ub.load(logs / "baseline.json")


def assert_one_incident_per_fault(incidents, faults=FAULTS):
    assert len(incidents) == len(faults)
    for incident, name in zip(incidents.sort("start").iter_rows(named=True), faults, strict=True):
        onset, kind, text = FAULTS[name]
        assert -2 <= (incident["start"] - START).total_seconds() - onset < 4
        assert kind in incident["kinds"]
        assert text in " ".join([incident["reason"], *incident["related"]])


def follow_blocks(monkeypatch, baseline, blocks):
    monkeypatch.setattr("unbraid.io.follow.poll_file", lambda *_, **__: (block for block in blocks))
    return pl.concat(baseline.follow_incidents("-"))


def test_each_fault_is_one_incident_and_normal_data_has_none(logs, baseline):
    incidents = baseline.find_incidents(logs / "faulty.log")
    assert_one_incident_per_fault(incidents)
    assert incidents["score"].is_sorted(descending=True)
    crash, lines = incidents.sort("start").row(-1, named=True), (logs / "faulty.log").read_text().splitlines()
    assert crash["lines"] == [number for number, line in enumerate(lines, 1) if "memory" in line]
    assert crash["text"] == lines[crash["line"] - 1].replace("Swordfish", "<*>")
    assert baseline.find_incidents(logs / "normal.log").schema == incidents.schema
    assert not baseline.check(logs / "normal.log")["anomalous"].any()
    assert baseline.find_incidents(logs / "normal.log").is_empty()


def test_rows_carry_the_findings_of_runs(logs, baseline):
    rows = baseline.check(logs / "faulty.log")
    assert len(rows) == len(ub.read(logs / "faulty.log"))
    assert set(rows["kind"]) == {None, "slow step", "unusual value", "burst", "new message"}
    assert rows["anomalous"].equals(rows["score"] > baseline.threshold)


def test_scanned_files_are_merged_by_time(logs, baseline, tmp_path, monkeypatch):
    monkeypatch.setattr("unbraid.anomalies.sorted_scan.SORTED_BATCH_SIZE", 2000)
    lines = (logs / "faulty.log").read_text().splitlines(keepends=True)
    for service in "api", "cron":
        (tmp_path / f"{service}.log").write_text("".join(line for line in lines if line.startswith(service)))
    incidents = baseline.find_incidents(ub.scan([tmp_path / "api.log", tmp_path / "cron.log"], like=baseline))
    assert_one_incident_per_fault(incidents)
    assert set(incidents["file"]) == {str(tmp_path / "api.log"), None}


def test_scan_that_is_not_in_time_order_finds_no_silence(logs, baseline, tmp_path, monkeypatch):
    monkeypatch.setattr("unbraid.anomalies.sorted_scan.SORTED_BATCH_SIZE", 2000)
    lines = (logs / "normal.log").read_text().splitlines(keepends=True)
    (tmp_path / "swapped.log").write_text("".join(lines[-800:] + lines[:-800]))
    result = baseline.findings(ub.scan(tmp_path / "swapped.log", like=baseline))
    assert result.incidents.is_empty()


def test_accepted_incidents_are_normal_after_saving(logs, baseline, tmp_path):
    baseline.accept(logs / "faulty.log").save(tmp_path / "accepted.json")
    assert ub.load(tmp_path / "accepted.json").find_incidents(logs / "faulty.log").is_empty()


def test_saved_baseline_holds_no_client_address(logs):
    assert "10.0.0" not in (logs / "baseline.json").read_text()


@pytest.mark.parametrize("field", ["scales", "ranges", "mean_rates", "services", "counts"])
def test_truncated_detector_field_is_rejected(logs, tmp_path, field):
    saved = json.loads((logs / "baseline.json").read_text())
    next(each for each in saved["model"]["detectors"] if each.get(field))[field].pop()
    (tmp_path / "damaged.json").write_text(json.dumps(saved))
    with pytest.raises(ub.InputError, match="damaged"):
        ub.load(tmp_path / "damaged.json")


def test_live_incident_has_one_opening_and_one_closing_alert(logs, baseline, monkeypatch):
    lines = (logs / "faulty.log").read_bytes().splitlines(keepends=True)
    blocks = [Block(b"".join(lines[start : start + 400])) for start in range(0, len(lines), 400)]
    alerts = follow_blocks(monkeypatch, baseline, blocks)
    assert_one_incident_per_fault(alerts.filter(status="closed"))
    assert alerts.group_by("incident").agg("status")["status"].to_list() == [["open", "closed"]] * len(FAULTS)
    assert alerts.filter(status="closed")["alerted"].min() < START + timedelta(seconds=80)


def test_silent_log_is_noticed_by_the_wall_clock(baseline, monkeypatch):
    blocks = [Block("".join(simulate_lines(1, seconds=20)).encode()), *[Block(b"", 1.0)] * 12]
    opened, closed = follow_blocks(monkeypatch, baseline, blocks).rows(named=True)
    assert (opened["status"], opened["kinds"]) == ("open", ["silence"])
    assert opened["alerted"] < START + timedelta(seconds=26)
    assert "the log has no line" in closed["reason"]


@pytest.mark.parametrize("case", [None, "order"])
def test_sessions_cut_by_rotation_are_no_findings(tmp_path, orders, as_text, case):
    for name, seed in ("training", 0), ("next", 1):
        lines = as_text(orders(600, seed), "log").splitlines(keepends=True)
        (tmp_path / f"{name}.log").write_bytes(b"".join(lines[103:-104]))
    baseline = ub.baseline(ub.read(tmp_path / "training.log", case=case))
    assert baseline.find_incidents(tmp_path / "next.log").is_empty()
    (tmp_path / "next.log").write_bytes(b"".join(line for line in lines[103:-104] if b"ship order=300" not in line))
    assert baseline.find_incidents(tmp_path / "next.log")["kinds"][0][0] == "early end"


@pytest.mark.parametrize(
    ("line", "normal", "faulty"),
    [
        ("2026-03-01 00:00:{:02} INFO job exited with code {}", 0, 137),
        ('{{"time": "2026-03-01T00:00:{:02}Z", "level": "info", "msg": "done", "status": {}}}', 200, 500),
        ('{{"time": "2026-03-01T00:00:{:02}Z", "level": "{}", "msg": "done"}}', "info", "error"),
        ("2026-03-01 00:00:{:02} INFO payment finished with decision={}", "approved", "failed"),
    ],
)
def test_one_new_outcome_is_a_finding(tmp_path, line, normal, faulty):
    (tmp_path / "good.log").write_text("".join(line.format(second, normal) + "\n" for second in range(30)))
    values = [faulty if second == 7 else normal for second in range(30)]
    (tmp_path / "bad.log").write_text("".join(line.format(*pair) + "\n" for pair in enumerate(values)))
    assert ub.baseline(tmp_path / "good.log").find_incidents(tmp_path / "bad.log")["lines"].to_list() == [[8]]
    assert diff_logs(tmp_path / "good.log", tmp_path / "bad.log")["lines"].to_list() == [[8]]


def test_step_with_borrowed_timestamps_has_no_duration():
    starts = np.arange(200) * 1_000_003
    times = np.column_stack([starts, starts, starts + 50_000]).ravel().astype("datetime64[us]")
    table = pl.DataFrame({"time": times, "event": list("abc") * 200, "case": np.repeat(np.arange(200), 3)})
    detectors = ub.baseline(ub.read(table, case="case")).detectors
    assert [each.steps for each in detectors if each.name == "duration"] == [[(1, 2)]]


def test_diff_of_service_logs_finds_the_faults(logs):
    assert diff_logs(logs / "training.log", logs / "normal.log").is_empty()
    assert_one_incident_per_fault(diff_logs([logs / "training.log", logs / "normal.log"], logs / "faulty.log"))


def test_diff_of_service_logs_joins_a_new_message_to_the_silence_that_it_causes(logs, tmp_path):
    lines = simulate_lines(1, ["stopped"])
    index = next(index for index, line in enumerate(lines) if "10:02:10" in line)
    lines.insert(index, "cron-1 | 2026-03-14 10:02:10.000 INFO scheduler paused by operator 17\n")
    (tmp_path / "bad.log").write_text("".join(lines))
    (incident,) = diff_logs(logs / "training.log", tmp_path / "bad.log").rows(named=True)
    assert (incident["kinds"], incident["lines"]) == (["silence", "new message"], [index + 1])


def test_start_up_and_shutdown_are_no_incidents_within_one_log(tmp_path):
    start_up = [f"api-1 | 2026-03-14 09:59:30.{index:03} INFO table created\n" for index in range(100)]
    steps = ["shutting down", "aborting transactions", "closing sockets", "flushing", "exiting"]
    shutdown = [f"api-1 | 2026-03-14 10:03:00.000 INFO {step}\n" for step in steps]
    (tmp_path / "run.log").write_text("".join(start_up + simulate_lines(1) + shutdown))
    assert find_incidents_within(tmp_path / "run.log").is_empty()
    (tmp_path / "run.log").write_text(
        "".join(start_up + simulate_lines(1) + shutdown).replace("INFO shut", "ERROR shut")
    )
    assert find_incidents_within(tmp_path / "run.log")["kinds"].to_list() == [["new message"]]


def test_incident_after_a_clock_step_starts_at_the_written_time(baseline, tmp_path):
    text = "".join(simulate_lines(1, ["crash"]))  # Summer time ends a minute after the log starts.
    text = text.replace(" 10:00:", " 02:59:").replace(" 10:01:", " 02:00:").replace(" 10:02:", " 02:01:")
    (tmp_path / "step.log").write_text(text)
    assert baseline.find_incidents(tmp_path / "step.log")["start"].to_list() == [datetime(2026, 3, 14, 2, 1, 40)]


def test_diff_of_job_logs_ranks_the_failure_first(tmp_path):
    def write_log(name, steps):
        times = np.cumsum([seconds for seconds, _ in steps]).tolist()
        lines = [
            f"{START + timedelta(seconds=time)} INFO {text}\n" for time, (_, text) in zip(times, steps, strict=True)
        ]
        (tmp_path / name).write_text("".join(lines))
        return tmp_path / name

    good = write_log(
        "good.log", [(1, "fetch from a.example.org"), (1, "retrying"), (2, "compiled"), (1, "all uploaded")]
    )
    steps = [(1, "fetch from b.example.net"), *[(1, "retrying")] * 20, (90, "compiled"), (1, "disk write failed")]
    incidents = diff_logs(good, write_log("bad.log", steps))
    assert incidents["kinds"].explode().to_list() == ["new message", "slow step", "burst", "missing message"]
    assert incidents["line"].to_list() == [23, 22, 2, None]


def test_transient_faults_are_found_within_one_log(logs):
    assert find_incidents_within(logs / "normal.log").is_empty()
    assert find_incidents_within(list("abc") * 100).is_empty()
    assert_one_incident_per_fault(find_incidents_within(logs / "faulty.log"))
