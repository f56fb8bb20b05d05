"""What a baseline learns, and the rate of false alarms that it keeps."""

from types import SimpleNamespace

import numpy as np
import pytest

import unbraid as ub
from benchmarks import streams
from unbraid.anomalies.calibration import HeldOutScores, calibrate_thresholds


@pytest.mark.parametrize("rate", [0.005, 0.05])
def test_held_out_sequences_keep_the_rate(rate):
    rng = np.random.default_rng(0)
    matrix = rng.dirichlet(np.full(8, 0.3), 8)
    sequences = [streams.sample_chain(matrix, rng.geometric(0.2), rng).tolist() for _ in range(8000)]
    normal = ub.baseline(sequences[:3000], false_alarms=rate)
    assert (normal.supported_false_alarms, normal.notes) == (rate, [])
    assert rate / 5 < normal.check(sequences[3000:])["anomalous"].mean() < 2 * rate


def test_stream_is_scored_within_its_sources():
    stream, groups = streams.generate_mixture((6, 6, 6), 25_000, 0, rows=streams.draw_sparse_rows)
    normal, held_out_stream = ub.baseline(stream[:5000]), stream[5000:].copy()
    assert normal.check(held_out_stream)["anomalous"].mean() < 0.002
    regrouped = np.concatenate([held_out_stream[np.isin(held_out_stream, list(group))] for group in groups])
    assert normal.check(regrouped)["anomalous"].sum() == normal.check(held_out_stream)["anomalous"].sum()
    group = next(iter(groups))
    source_indices = np.flatnonzero(np.isin(held_out_stream, list(group)))
    held_out_stream[source_indices[100]] = min(
        group
        - set(
            held_out_stream[source_indices[1:]][
                held_out_stream[source_indices[:-1]] == held_out_stream[source_indices[99]]
            ].tolist()
        )
    )
    row = normal.check(held_out_stream).row(source_indices[100], named=True)
    assert (row["anomalous"], row["line"]) == (True, source_indices[100] + 1)
    assert (
        f"'{held_out_stream[source_indices[100]]}' never follows '{held_out_stream[source_indices[99]]}'; expected"
        in row["reason"]
    )


def test_noise_raises_only_new_messages():
    normal = ub.baseline(np.random.default_rng(0).integers(5, size=2000))
    assert normal.check([0, 0, 0, 9, None, 4])["anomalous"].to_list() == [False] * 3 + [True, False, False]


def test_small_sample_reports_its_supported_rate(orders):
    normal = ub.baseline(orders(199))
    assert normal.supported_false_alarms == 0.01
    assert "supports a false-alarm rate of 0.01, not 0.001. That takes about 2,000 sequences" in normal.notes[0]
    assert "does not support 0.001" in repr(normal)


def test_singleton_symbols_raise_the_supported_rate(orders):
    sessions = [[*session, f"rare{n}"] if n % 100 == 0 else session for n, session in enumerate(orders(2999))]
    assert ub.baseline(sessions).supported_false_alarms == pytest.approx(32 / 3000)


def test_symbol_that_recurs_for_as_long_as_the_log_has_no_upper_count(tmp_path):
    def write_log(name, steps):
        lines = [
            f"2026-03-14 08:{minute:02}:{number // 10:02} INFO {step} block={number + 1000}\n"
            for number in range(300)
            for minute, step in steps(number)
        ]
        (tmp_path / name).write_text("".join(sorted(lines)))
        return tmp_path / name

    start = [(0, "created"), (0, "stored")]
    normal = write_log("normal.log", lambda number: start + [(50, "served")] * (number % 4))
    baseline = ub.baseline(ub.read(normal, case="block"), false_alarms=0.02)
    assert not baseline.check(write_log("busy.log", lambda _: start + [(50, "served")] * 9))["anomalous"].any()
    rows = baseline.check(write_log("faulty.log", lambda _: [*start, (0, "stored"), (50, "served")]))
    assert rows["reason"].str.contains("extra step: 'stored").all()


def test_a_threshold_is_a_rank_of_the_held_out_scores():
    def calibrate(*scores):
        detectors = [SimpleNamespace(name=str(i), min_threshold=3.0, is_aggregate=False) for i in range(len(scores))]
        held_out = HeldOutScores({str(index): (np.arange(999), each) for index, each in enumerate(scores)}, 0)
        return list(calibrate_thresholds([held_out], detectors, 999, 0.01).thresholds.values())

    scores = np.arange(10.0, 1009.0)
    assert calibrate(scores) == pytest.approx([1001.1])
    assert calibrate(scores, scores[::-1]) == pytest.approx([1005.1, 1005.1])
    assert calibrate(scores, scores * 0) == pytest.approx([1001.1, 3])


def test_one_outlier_does_not_disable_an_aggregate_detector_in_a_small_sample():
    scores = np.append(np.random.default_rng(0).exponential(size=799), 40)
    detector = SimpleNamespace(name="a", min_threshold=1.0, is_aggregate=True)
    calibration = calibrate_thresholds([HeldOutScores({"a": (np.arange(800), scores)}, 0)], [detector], 800, 0.001)
    assert np.sort(scores)[-2] < calibration.thresholds["a"] < 20
    assert calibration.supported == 2 / 801


@pytest.mark.parametrize("rate", [0, 1, -0.1, float("nan"), "0.1", None])
def test_rate_must_be_a_probability(rate):
    with pytest.raises(ub.InputError, match="false_alarms"):
        ub.baseline([["a"], ["a"]], false_alarms=rate)
