"""Learning regimes, with labels and without."""

from pathlib import Path

import numpy as np
import pytest

import unbraid as ub
from benchmarks.nuisance import generate_nuisance_stream
from benchmarks.segment import generate_regimes, read_bed_mask
from benchmarks.shared_streams import compute_accuracy
from unbraid._segmentation.annotation import compute_matthews_correlation
from unbraid._segmentation.model import Submodel
from unbraid._segmentation.training import CONFIG

EXAMPLES = Path(__file__).parents[2] / "examples"
COMPLEMENT = str.maketrans("ACGT", "TGCA")


@pytest.fixture(scope="module")
def genes():
    events = ub.read(EXAMPLES / "genes.fa")
    return events, read_bed_mask(EXAMPLES / "genes.bed", len(events))


@pytest.mark.parametrize("seed", range(3))
def test_planted_regimes_are_found(seed):
    codes, truth = generate_regimes(seed, 3000)
    model = ub.segment(codes)
    assert compute_accuracy(model.label(codes), truth) > 0.95
    assert model.converged
    assert model.shares[0] >= model.shares[1]


@pytest.mark.parametrize("regimes", ["auto", 4])
def test_only_regimes_with_evidence_are_found(regimes):
    codes, truth = generate_regimes(1, 3000, regime_count=3, mean_length=200, order=1)
    model = ub.segment(codes, regimes=regimes)
    assert model.n_regimes == 3
    assert compute_accuracy(model.label(codes), truth) > 0.9


@pytest.mark.parametrize(("order", "symbol_count"), [(0, 4), (0, 200), (1, 12), (2, 4), (4, 2)])
def test_one_chain_is_one_regime(order, symbol_count):
    codes, _ = generate_regimes(0, 2000, regime_count=1, order=order, symbol_count=symbol_count, concentration=0.5)
    assert ub.segment(codes, regimes=3).n_regimes == 1


def test_modes_with_symbols_of_their_own_are_regimes():
    stream = [*"abc" * 40, *"xy" * 60] * 4
    assert ub.segment(stream).intervals(stream)["end"].to_list() == list(range(120, 961, 120))


def test_a_long_stream_is_searched_on_a_sample_and_refined_on_all_events(monkeypatch):
    monkeypatch.setitem(vars(CONFIG), "sample_size", 1024)
    monkeypatch.setitem(vars(CONFIG), "sample_block_count", 8)
    codes, truth = generate_regimes(0, 8000)
    model = ub.segment(codes)
    assert sum(model.finding.events) == 8000
    assert compute_accuracy(model.label(codes), truth) > 0.95


def test_iteration_limit_is_reported(monkeypatch):
    monkeypatch.setitem(vars(CONFIG), "max_viterbi_iterations", 0)
    assert not ub.segment(generate_regimes(0, 2000)[0]).converged


@pytest.mark.parametrize("data", [["a"], ["a"] * 50, ["a", "b"], [["a"], ["b"], []], ["a", None, "b", None]])
@pytest.mark.parametrize("period", [1, 3])
def test_the_smallest_streams_are_one_regime(data, period):
    model = ub.segment(data, period=period)
    assert set(model.label(data)) - {-1} == {0}


def test_labels_keep_their_names_through_saving(tmp_path):
    codes, truth = generate_regimes(0, 3000)
    model = ub.segment(codes, labels=np.array(["up", "down"])[truth])
    model.save(tmp_path / "model.json")
    loaded = ub.load(tmp_path / "model.json")
    assert (loaded.label(codes) == np.array(["up", "down"])[truth]).mean() > 0.98
    assert loaded.surprise(codes).tolist() == model.surprise(codes).tolist()


def test_sparse_labels_still_give_long_intervals():
    codes, truth = generate_regimes(0, 20_000)
    model = ub.segment(codes, labels=np.where(np.arange(20_000) % 20, -1, truth))
    assert model.mean_lengths.min() > 250
    assert (model.label(codes) == truth).mean() > 0.97


def test_a_period_is_kept_only_by_the_regime_that_has_it():
    rng = np.random.default_rng(0)
    truth = np.arange(4000) // 403 % 2
    codes = np.where(truth & (rng.random(4000) < 0.5), np.arange(4000) % 5 % 3, rng.integers(3, size=4000))
    for labels in truth, None:
        model = ub.segment(codes, labels=labels, period=5)
        assert sorted(part.period for part in model.parts) == [1, 5]
        assert compute_accuracy(model.label(codes), truth) > 0.95


@pytest.mark.parametrize("annotation", ["mask", None])
def test_frames_and_strands_are_learned(genes, annotation):
    events, coding = genes
    labels = coding if annotation else None
    model = ub.segment(events, labels=labels, period=None if annotation else 3)
    assert model.parts[:2] == (Submodel(0), Submodel(1, 3, stranded=True))
    assert np.corrcoef(model.label(events) == model.names[1], coding)[0, 1] > 0.9


def test_genes_of_one_strand_train_the_other_and_borders_sharpen_them():
    rng = np.random.default_rng(0)

    def draw_bases(n):
        return "".join(rng.choice([*"ACGT"], n))

    codons = [draw_bases(3) for _ in range(25)]
    exons = ["".join(rng.choice(codons, 30)) for _ in range(40)]
    sequence = "".join(f"{draw_bases(94)}TTTCAG{exon}GTAAGT{draw_bases(44)}" for exon in exons)
    coding = np.tile(np.repeat([0, 1, 0], [100, 90, 50]), 40)
    model = ub.segment([*sequence], labels=coding)
    assert any(part.border for part in model.parts)
    forward, reverse = (model.intervals([*each]) for each in (sequence, sequence[::-1].translate(COMPLEMENT)))
    assert forward["strand"].drop_nulls().n_unique() == reverse["strand"].drop_nulls().n_unique() == 1
    assert forward["strand"][1] != reverse["strand"][1]
    assert (model.label([*sequence[::-1].translate(COMPLEMENT)]) == coding[::-1]).mean() > 0.995


def test_a_repeat_on_either_strand_has_no_period():
    rng = np.random.default_rng(0)
    bases = rng.choice([*"ACGT"], (20, 2, 150))
    for interval in bases:
        interval[1] = rng.choice([*rng.choice(["ACGT", "TGCA"])], 150, p=[0.5, 0.25, 0.15, 0.1])
    model = ub.segment(bases.ravel().tolist(), labels=np.arange(bases.size) // 150 % 2)
    assert {part.period for part in model.parts} == {1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regimes": 0}, "regimes must be"),
        ({"regimes": "many"}, "regimes must be"),
        ({"period": 2.5}, "period must be"),
        ({"regimes": 32, "period": 32}, "states"),
        ({"order": 11}, "order must be"),
        ({"seed": -1}, "seed must be"),
        ({"labels": [0, 1]}, "2 labels for 100 events"),
        ({"labels": ["x"] * 100}, "every labelled event is 'x'"),
        ({"labels": range(100)}, "100 regimes"),
        ({"labels": "missing.bed"}, "no such file"),
    ],
)
def test_a_bad_request_names_its_cause(options, message):
    with pytest.raises(ub.InputError, match=message):
        ub.segment([*"ab" * 50], **options)


def test_matthews_is_the_correlation_of_two_classes():
    truth, predicted = np.random.default_rng(0).random((2, 50)) < 0.3
    confusion = np.bincount(2 * truth + predicted).reshape(2, 2).astype(float)
    assert compute_matthews_correlation(confusion) == pytest.approx(np.corrcoef(truth, predicted)[0, 1])


def test_regimes_with_many_contexts_are_found():
    codes, truth = generate_regimes(0, 5000, symbol_count=30, order=1)
    assert compute_accuracy(ub.segment(codes).label(codes), truth) > 0.95


def test_brief_excursions_of_a_chain_that_nearly_always_repeats_are_no_regime():
    codes, _ = generate_regimes(38, 3000, regime_count=1, concentration=0.3)
    assert ub.segment(codes).n_regimes == 1


def test_exons_of_several_kinds_keep_their_period(real_data):
    dna = real_data / "dna"
    events = ub.read(dna / "human_hla.fa.gz")
    coding = read_bed_mask(dna / "human_hla.cds.bed", len(events))
    labels = np.where(coding | (np.arange(len(events)) % 200_000 < 2000), coding, -1)
    labels[: len(events) // 2] = -1
    assert Submodel(1, 3, stranded=True) in ub.segment(events, labels=labels).parts


@pytest.mark.parametrize(
    ("kind", "expected_count"), [("all_duplicates", 1), ("drift", 1), ("daily_cycle", 1), ("deploy", 2)]
)
def test_only_an_abrupt_change_is_a_new_regime(kind, expected_count):
    for seed in range(3):
        model = ub.segment(generate_nuisance_stream(kind, seed))
        assert (model.n_regimes, model.finding.gradual) == (expected_count, kind in ("drift", "daily_cycle"))


def test_order_0_divides_a_gradual_change_by_frequencies():
    model = ub.segment(generate_nuisance_stream("drift", 0), order=0)
    assert [chain.order for chain in model.chains] == [0, 0]
