from dataclasses import replace

import numba
import numpy as np
import pytest

import unbraid as ub
from benchmarks import streams
from benchmarks.nuisance import NUISANCE_KINDS, generate_nuisance_stream
from benchmarks.split import find_groups, score_labels
from unbraid._events import Events


def merge_sources(*sources):
    """Events from (symbols, seconds) pairs, in time order."""
    names, seconds = (np.concatenate(column) for column in zip(*sources, strict=True))
    order = np.argsort(seconds, kind="stable")
    symbols, codes = np.unique(names[order], return_inverse=True)
    return replace(
        Events.from_codes(codes, symbols.tolist()), timestamps=(seconds[order] * 1e3).astype(np.int64) * 1000
    )


def generate_jobs(steps, starts, rng, mean_gap=0.02):
    """A job of the given steps at each start."""
    seconds = starts[:, None] + np.cumsum(rng.exponential(mean_gap, (len(starts), len(steps))), axis=1)
    return np.tile(list(steps), len(starts)), seconds.ravel()


@pytest.mark.parametrize(("switch", "n"), [("independent", 2_000), ("markov", 2_000), ("bursty", 5_000)])
@pytest.mark.parametrize("times", ["none", "tied"])
def test_sources_and_the_kind_of_switch_are_found(switch, n, times):
    stream, groups = streams.generate_mixture((4, 5, 6), n, 0, switch=switch)
    mixture = ub.split(streams.add_uninformative_times(stream, times, 0))
    assert {frozenset(group) for group in mixture.groups} == groups
    assert mixture.markov == (switch != "independent")
    assert mixture.finding.verdict == "sources"
    assert not mixture.finding.used_times
    assert min(mixture.confidence.values()) > 0.9
    assert list(mixture.weights) == sorted(mixture.weights, reverse=True)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["uniform", "zipf", "dense", "sparse"])
def test_no_sources_are_found_where_there_are_none(kind, seed):
    times = ("none", "random", "even", "tied")[seed]
    mixture = ub.split(streams.add_uninformative_times(streams.generate_null_stream(kind, 3_000, seed), times, seed))
    if kind in ("uniform", "zipf"):
        assert mixture.finding.verdict == "noise"
        assert sorted(mixture.memoryless) == sorted(mixture.symbols)
    else:
        assert mixture.finding.verdict == "one process"
        assert len(mixture.groups) == 1


@pytest.mark.parametrize("seed", range(4))
def test_one_chain_whose_transitions_have_their_own_gaps_is_one_process(seed):
    rng = np.random.default_rng(seed)
    stream = streams.sample_chain(streams.draw_dense_rows(8, rng), 2_000, rng)
    mean_gap = 10 ** rng.uniform(-2, 1, (8, 8))
    seconds = np.cumsum(rng.exponential(mean_gap[np.roll(stream, 1), stream]))
    assert ub.split(merge_sources((stream, seconds))).finding.verdict == "one process"


@pytest.mark.parametrize("seed", range(4))
def test_one_chain_with_longer_memory_is_one_process(seed):
    rng = np.random.default_rng(seed)
    rows, stream = rng.dirichlet(np.full(6, 0.3), (6, 6)), [0, 1]
    for _ in range(4_000):
        stream.append(int(rng.choice(6, p=rows[stream[-2], stream[-1]])))
    assert ub.split(stream).finding.verdict == "one process"


def test_memoryless_symbols_are_singletons_and_rare_ones_have_low_confidence():
    stream, groups = streams.generate_mixture((4, 5), 4_000, 1)
    rng = np.random.default_rng(0)
    stream = np.insert(stream, rng.integers(4_000, size=1_501), [*rng.integers(20, 23, size=1_500), 99])
    mixture = ub.split(stream)
    assert {frozenset(group) - {99} for group in mixture.groups[:2]} == groups
    assert set(mixture.memoryless) - {99} == {20, 21, 22}
    assert mixture.confidence[99] <= 0.5


def test_times_separate_bursts_that_order_alone_cannot():
    rng = np.random.default_rng(0)
    events = merge_sources(
        *(generate_jobs(steps, np.cumsum(rng.exponential(60, 150)), rng) for steps in ("abcd", "efg", "hijkl"))
    )
    mixture = ub.split(events)
    assert sorted(map(sorted, mixture.groups)) == [list("abcd"), list("efg"), list("hijkl")]
    assert mixture.finding.used_times


@pytest.mark.parametrize("lag", [0.005, 0.4])
def test_a_triggered_workflow_is_a_source_with_a_dependency(lag, tmp_path):
    rng = np.random.default_rng(0)
    polls = generate_jobs("ab", np.cumsum(1 + rng.exponential(3, 600)), rng)
    starts = polls[1][1::2][rng.random(600) < 0.1] + lag
    triggered = generate_jobs("cde", starts, rng, mean_gap=np.array([lag / 20, 5, 5]))
    independent = generate_jobs("xyz", np.cumsum(1 + rng.exponential(7, 300)), rng)
    mixture = ub.split(merge_sources(polls, triggered, independent))
    assert list(map(sorted, mixture.groups)) == [list("ab"), list("xyz"), list("cde")]
    assert mixture.dependencies.drop("score").rows() == [(0, 2, pytest.approx(lag, rel=0.3))]
    mixture.save(tmp_path / "model.json")
    assert ub.load(tmp_path / "model.json").dependencies.equals(mixture.dependencies)
    assert len(mixture.report().graphs["dependencies"].edges) == 1


def test_programs_under_one_daily_load_are_independent():
    rng = np.random.default_rng(0)

    def generate_program(steps):
        starts = np.sort(rng.uniform(0, 20_000, 900))
        return generate_jobs(steps, starts[rng.random(900) < np.sin(starts / 1_500) ** 4], rng, mean_gap=1)

    mixture = ub.split(merge_sources(*map(generate_program, ("abcd", "efg", "xyz"))))
    assert sorted(map(sorted, mixture.groups)) == [list("abcd"), list("efg"), list("xyz")]
    assert mixture.dependencies.is_empty()


@pytest.mark.parametrize("kind", NUISANCE_KINDS)
def test_nuisance_streams_are_noise(kind):
    stream = generate_nuisance_stream(kind, seed=0)
    assert ub.split(streams.add_uninformative_times(stream, "random", 0)).finding.verdict == "noise"


@pytest.mark.parametrize("seed", [99, 103, 176])
def test_rare_symbols_that_follow_a_daily_cycle_are_noise(seed):
    assert ub.split(generate_nuisance_stream("daily_cycle", seed)).finding.verdict == "noise"


@pytest.mark.parametrize("duplicate_rate", [0.05, 1])
def test_sources_are_found_among_duplicated_lines(duplicate_rate):
    stream, groups = streams.generate_mixture((4, 5, 6), 3_000, 0)
    assert find_groups(np.repeat(stream, 1 + (np.random.default_rng(0).random(3_000) < duplicate_rate))) == groups


def test_two_sources_that_only_repeat_their_symbols_are_not_bursts():
    sources = [ub.Chain.from_matrix([[0.9, 0.1], [0.1, 0.9]], list(pair)) for pair in ("ab", "xy")]
    assert find_groups(ub.Mixture(sources).sample(3_000)) == {frozenset("ab"), frozenset("xy")}


def test_a_symbol_that_is_merged_into_a_source_has_high_confidence(real_data):
    mixture = ub.split(real_data / "logs" / "openstack_2k.csv")
    assert "E25" in mixture.groups[0]
    assert mixture.confidence["E25"] > 0.9


def test_programs_with_synchronized_timers_stay_apart():
    rng = np.random.default_rng(0)

    def generate_program(steps, timer_symbol, phase):
        work = generate_jobs(steps, np.cumsum(2 + rng.exponential(4, 500)), rng, mean_gap=0.5)
        return [work, generate_jobs(timer_symbol, np.arange(phase, 3_000, 10.0), rng, mean_gap=0.002)]

    for group in find_groups(merge_sources(*generate_program("abc", "t", 0.0), *generate_program("xyz", "u", 0.2))):
        assert not (group & set("abc") and group & set("xyz"))


@pytest.mark.parametrize("index_range", [(0, 400_000), (380_000, 381_000)])
def test_a_rare_or_late_source_is_found_in_a_long_stream(index_range):
    stream, groups = streams.generate_mixture((5, 5), 400_000, 2)
    indices = np.sort(np.random.default_rng(0).integers(*index_range, size=90))
    assert find_groups(np.insert(stream, indices, np.tile([20, 21, 22], 30))) == groups | {frozenset({20, 21, 22})}


@pytest.mark.parametrize("switch", ["independent", "bursty"])
def test_a_higher_order_separates_sources_that_are_memoryless_at_order_1(switch):
    stream, groups = streams.generate_parity_mixture(10_000, 0, switch)
    mixture = ub.split(stream, max_order=3)
    assert {frozenset(group) for group in mixture.groups} == groups
    assert [source.order for source in mixture.sources] == [2, 2]
    assert mixture.surprise(stream).mean() < ub.split(stream).surprise(stream).mean() - 0.4


@pytest.mark.parametrize(("kind", "verdict"), [("uniform", "noise"), ("dense", "one process")])
def test_longer_memory_finds_no_sources_where_there_are_none(kind, verdict):
    assert ub.split(streams.generate_null_stream(kind, 2_000, 1), max_order=4).finding.verdict == verdict


def test_shared_symbols_are_reported():
    assert set(ub.split(ub.read("examples/workers.csv", event="event")).finding.sharing.symbols) == {"retry", "ok"}
    assert ub.split("examples/shop.log").finding.sharing is None


def test_many_symbols():
    stream, groups = streams.generate_mixture((20,) * 10, 40_000, 3)
    assert find_groups(stream) == groups


def test_an_alphabet_too_wide_for_the_exact_search():
    stream, groups = streams.generate_mixture((11,) * 100, 44_000, 0, switch="bursty")
    assert len(find_groups(stream) & groups) >= 98
    assert ub.split(np.random.default_rng(0).permutation(stream)).finding.verdict == "noise"


def test_the_result_does_not_depend_on_the_number_of_threads(monkeypatch):
    stream, _ = streams.generate_mixture((4, 5, 6), 400, 3, switch="markov")
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", threads)
        mixture = ub.split(stream, seed=7)
        results.append((mixture.groups, mixture.confidence, mixture.finding))
    assert results[0] == results[1]


def test_transitions_never_cross_sequences():
    assert ub.split([[symbol] for symbol in "abcd" * 100]).finding.verdict == "noise"


@pytest.mark.parametrize("data", [["a"], ["a"] * 50, ["a", "b"], list("abcdefgh"), ["a", None, "b"]])
def test_tiny_streams_are_noise(data):
    mixture = ub.split(data)
    assert mixture.finding.verdict == "noise"
    assert mixture.groups == [[symbol] for symbol in sorted(set(data) - {None})]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (list("abab"), {"switch": "sticky"}, "'auto', 'independent' or 'markov'"),
        (list("abab"), {"seed": -1}, "seed"),
        (list("abab"), {"max_order": 0}, "max_order"),
        (list("abab"), {"level": 0.01}, "belongs to the method"),
        (np.arange(20_001), {}, "at most 20,000"),
    ],
)
def test_invalid_arguments_raise_input_error(data, options, message):
    with pytest.raises(ub.InputError, match=message):
        ub.split(data, **options)


def test_interleaved_raw_logs_are_separated(real_data, tmp_path):
    logs = [path.read_text().splitlines() for path in sorted((real_data / "rawlogs").glob("*.log"))]
    truth = np.random.default_rng(0).permutation(np.repeat(np.arange(len(logs)), [len(log) for log in logs]))
    lines = [iter(log) for log in logs]
    (tmp_path / "all.log").write_text("".join(next(lines[source]) + "\n" for source in truth))
    assert score_labels(ub.read(tmp_path / "all.log"), truth)[0] > 0.99


def test_clock_merged_logs_do_not_mix(real_data):
    ari, homogeneity = score_labels(*streams.merge_logs_by_clock(real_data, streams.CLOCK_SETS[0]))
    assert ari > 0.95
    assert homogeneity > 0.97
