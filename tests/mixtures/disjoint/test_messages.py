"""`split` on raw logs: writers, wording, identifiers and names."""

from datetime import datetime, timedelta

import numpy as np
import pytest

import unbraid as ub
from benchmarks.nuisance import generate_nuisance_stream
from benchmarks.split import read_natural_log, score_labels
from benchmarks.streams import merge_raw_logs_by_clock

MAIL = ["mail queued for delivery", "mail relay accepted", "mail removed from queue"]
BACKUP = ["backup snapshot started", "backup snapshot finished"]
QUERY = ["connection opened", "statement executed", "connection closed"]
BOOT = ["probing", "mounting", "loading", "scanning", "enabling", "linking"]
BOOT += ["seeding", "zeroing", "pinning", "mapping", "arming", "waking"]


def generate_lines(messages, starts, rng, writer=None, mean_gap=0.01):
    times = starts[:, None] + np.cumsum(rng.exponential(mean_gap, (len(starts), len(messages))), axis=1)
    prefix = "" if writer is None else f"host1 {writer}[71]: "
    return [(time, prefix + message) for row in times.tolist() for time, message in zip(row, messages, strict=True)]


def split_lines(lines, tmp_path):
    start = datetime(2026, 3, 1)
    text = "".join(f"{start + timedelta(seconds=time):%Y-%m-%dT%H:%M:%S.%f} {line}\n" for time, line in sorted(lines))
    (tmp_path / "all.log").write_text(text)
    return ub.split(tmp_path / "all.log")


def draw_starts(rng, count=150):
    return 5 + np.cumsum(rng.exponential(600 / count, count))


def test_writers_are_never_mixed_and_keep_their_workflows(tmp_path):
    rng = np.random.default_rng(0)
    lines = generate_lines(MAIL, starts := draw_starts(rng), rng, "app", mean_gap=0.3)
    lines += generate_lines(BACKUP, draw_starts(rng), rng, "app", mean_gap=0.3)
    lines += generate_lines(QUERY, np.array([time for time, _ in lines[: 3 * len(starts) : 3]]) + 0.02, rng, "db")
    lines += generate_lines(["clock synchronized"], draw_starts(rng, 40), rng, "ntpd")
    mixture = split_lines(lines, tmp_path)
    keys = [name.removeprefix("app: ").split()[0] for name in mixture.names]
    assert dict(zip(keys, map(len, mixture.groups), strict=True)) == {"mail": 3, "backup": 2, "db": 3, "ntpd": 1}
    assert mixture.memoryless == []
    [(source, target, lag, _)] = mixture.dependencies.rows()
    assert (mixture.writers[source], mixture.writers[target], lag) == ("app", "db", pytest.approx(0.03, abs=0.015))
    mixture.save(tmp_path / "model.json")
    assert ub.load(tmp_path / "model.json").names == mixture.names


def test_an_identifier_reveals_a_dependency_that_the_lag_does_not(tmp_path):
    rng = np.random.default_rng(0)
    jobs = [(time, f"job={rng.integers(16**8):08x}1") for time in draw_starts(rng).tolist()]
    lines = [(time, f"host1 app[7]: enqueued {job}") for time, job in jobs]
    lines += [(time + rng.uniform(50, 150), f"host1 worker[8]: completed {job}") for time, job in jobs]
    mixture = split_lines(lines, tmp_path)
    [(source, target, lag, _)] = mixture.dependencies.rows()
    assert (mixture.names[source], mixture.names[target], lag) == ("app", "worker", pytest.approx(100, abs=15))


def test_a_boot_sequence_is_one_group_whose_words_are_not_in_its_name(tmp_path):
    rng = np.random.default_rng(0)
    boot = [(index // 4 + index / 100, " ".join([word] * (2 + index))) for index, word in enumerate(BOOT)]
    mixture = split_lines(
        boot + generate_lines(MAIL, draw_starts(rng), rng) + generate_lines(BACKUP, draw_starts(rng), rng), tmp_path
    )
    assert list(map(len, mixture.groups)) == [3, 2, 12]
    assert "mail" in mixture.names[0]
    assert "backup snapshot" in mixture.names[1]
    assert mixture.names[2] == "rare messages"


def test_programs_that_write_in_separate_bursts_are_not_one_chain(tmp_path):
    rng = np.random.default_rng(0)
    programs = [["authentication failure", "unknown user checked"] * 8, ["ftp connection accepted"] * 20, BACKUP]
    lines = [
        line
        for messages in programs
        for line in generate_lines(messages, draw_starts(rng, 30) * 1_000, rng, mean_gap=1)
    ]
    mixture = split_lines([(int(time) + index / 1e6, line) for index, (time, line) in enumerate(lines)], tmp_path)
    assert sorted(map(len, mixture.groups)) == [1, 2, 2]


@pytest.mark.parametrize("kind", ["all_duplicates", "deploy"])
def test_wording_does_not_turn_noise_into_sources(kind, tmp_path):
    messages = [
        " ".join([("disk", "user")[index % 2], *[word] * (1 + index)]) for index, word in enumerate([*BOOT, "idle"])
    ]
    stream = generate_nuisance_stream(kind, 0)
    gaps = np.random.default_rng(0).exponential(size=len(stream)) * (np.diff(stream, prepend=-1) != 0) + 1e-5
    lines = zip(np.cumsum(gaps).tolist(), [messages[code] for code in stream], strict=True)
    assert split_lines(lines, tmp_path).finding.verdict == "noise"


def test_the_programs_of_a_syslog_without_names_are_separated(real_data):
    assert score_labels(*read_natural_log(real_data, "thunderbird"))[0] > 0.95


def test_the_concurrent_steps_of_one_program_stay_together(real_data, tmp_path):
    systems = "apache", "healthapp", "spark"
    assert score_labels(*merge_raw_logs_by_clock(real_data, systems, tmp_path / "all.log"))[0] > 0.85
