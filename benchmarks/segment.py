"""How well `segment` labels planted regimes and exons, and how fast."""

import tempfile
from itertools import product
from pathlib import Path
from statistics import mean

import numpy as np

import unbraid as ub
from benchmarks.harness import (
    UNBRAID,
    Peer,
    get_data_directory,
    measure_command,
    measure_median_time,
    measure_speedup,
    record_figure,
    require_maximum,
    require_maximum_rate,
    require_minimum,
    run_trials,
)
from benchmarks.nuisance import NUISANCE_KINDS, generate_nuisance_stream
from benchmarks.shared_streams import compute_accuracy


def generate_regimes(seed, event_count, *, regime_count=2, symbol_count=4, order=2, mean_length=500, concentration=1.0):
    """Return the codes and true regimes of chains with Dirichlet rows and geometric intervals."""
    rng = np.random.default_rng(seed)
    rows = rng.dirichlet(np.full(symbol_count, concentration), (regime_count, symbol_count**order))
    thresholds = rows.cumsum(axis=2)[..., :-1].tolist()
    jumps = (rng.random(event_count) < 1 / mean_length) * rng.integers(1, max(regime_count, 2), event_count)
    regimes = (rng.integers(regime_count) + jumps.cumsum()) % regime_count
    codes, context = [], 0
    for regime, draw in zip(regimes.tolist(), rng.random(event_count).tolist(), strict=True):
        codes.append(sum(bound < draw for bound in thresholds[regime][context]))
        context = (context * symbol_count + codes[-1]) % symbol_count**order
    return np.array(codes), regimes


def measure_planted_accuracy(seed, event_count, regimes=2, **shape):
    codes, truth = generate_regimes(seed, event_count, **shape)
    return compute_accuracy(truth, ub.segment(codes, regimes=regimes).label(codes))


NULLS = list(product((0, 1, 2, 3), (2, 4, 12), (0.3, 1.0)))
"""Orders, alphabets and concentrations of streams that are one chain."""


def is_falsely_segmented(seed):
    order, symbol_count, concentration = NULLS[seed % len(NULLS)]
    shape = {"order": order, "symbol_count": symbol_count, "concentration": concentration}
    codes, _ = generate_regimes(seed, (500, 3_000)[seed // len(NULLS) % 2], regime_count=1, **shape)
    return ub.segment(codes).n_regimes > 1


def split_region(fasta, bed, output_directory):
    """Write each half of a region as a FASTA and a BED file, and yield their paths."""
    events = ub.read(fasta)
    bases, middle = "".join(events.sequences()[0]), len(events) // 2
    lines = [line.split("\t") for line in bed.read_text().splitlines()]
    for name, region_start, region_end in ("first", 0, middle), ("second", middle, len(bases)):
        stem = output_directory / f"{fasta.name.partition('.')[0]}_{name}"
        stem.with_suffix(".fa").write_text(f">{events.cases[0]}\n{bases[region_start:region_end]}\n")
        with stem.with_suffix(".bed").open("w") as file:
            for record, start, end, *rest in lines:
                if (first := max(int(start), region_start)) < (last := min(int(end), region_end)):
                    print(record, first - region_start, last - region_start, *rest, sep="\t", file=file)
        yield stem.with_suffix(".fa"), stem.with_suffix(".bed")


def read_bed_mask(bed, event_count):
    mask = np.zeros(event_count, bool)
    for line in bed.read_text().splitlines():
        mask[slice(*map(int, line.split("\t")[1:3]))] = True
    return mask


def train_model(fasta, bed, model):
    return measure_command(UNBRAID, "segment", fasta, "--labels", bed, "--save", model, repeats=1, warm_up=False)


def measure_matthews(model, fasta, bed):
    """Label `fasta` through the command line, and score the BED file that it writes."""
    found, event_count = model.with_suffix(".found.bed"), len(ub.read(fasta))
    measure_command(UNBRAID, "segment", fasta, "--model", model, "-o", found, repeats=1, warm_up=False)
    predicted = read_bed_mask(found, event_count)
    return np.corrcoef(predicted, read_bed_mask(bed, event_count))[0, 1] if predicted.any() else 0.0


def prepare_hmmlearn_viterbi(codes, switch, initial, marginals):
    from hmmlearn.hmm import CategoricalHMM

    model = CategoricalHMM(len(initial), n_features=marginals.shape[1])
    model.startprob_, model.transmat_, model.emissionprob_ = initial, switch, marginals
    return lambda: model.decode(codes[:, None], algorithm="viterbi")[0]


def compare_with_hmmlearn(name, model, events):
    marginals = np.array([chain.marginal for chain in model.chains])
    arrays = events.codes, np.array(model.switch), np.array(model.initial), marginals
    with Peer("hmmlearn", prepare_hmmlearn_viterbi, *arrays) as peer:
        ratio = measure_speedup(lambda: model.label(events), peer, repeats=3)
    return require_minimum(f"label {name}, {len(model.chains)} states: times hmmlearn's Viterbi", ratio, 2)


def measure_labelling(saved, genome):
    model, events = ub.load(saved), ub.read(genome)
    for period in 1, 3:
        yield compare_with_hmmlearn("E. coli", ub.segment(events, period=period), events)
    # On all events, hmmlearn would need gigabytes.
    tenth = ub.Events.from_codes(events.codes[: len(events) // 10], events.symbols)
    yield compare_with_hmmlearn("a tenth of E. coli", model, tenth)
    cost = measure_command(UNBRAID, "segment", genome, "--model", saved, "-o", saved.with_suffix(".bed"), repeats=1)
    yield record_figure(f"label E. coli, {len(model.chains)} states: the command", cost.seconds, "s")
    yield require_maximum(f"label E. coli, {len(model.chains)} states: the command's memory", cost.gigabytes, 1, "GB")


def measure_speed():
    codes, _ = generate_regimes(0, 20_000)
    yield record_figure("learn planted regimes, 20,000 events", measure_median_time(lambda: ub.segment(codes)), "s")
    if data := get_data_directory():
        with tempfile.TemporaryDirectory() as output_directory:
            dna, model = data / "dna", Path(output_directory, "hla.json")
            first, _ = split_region(dna / "human_hla.fa.gz", dna / "human_hla.cds.bed", Path(output_directory))
            yield record_figure("train on half of HLA: the command", train_model(*first, model).seconds, "s")
            yield from measure_labelling(model, dna / "ecoli_mg1655.fa.gz")


def measure_exons(dna, output_directory):
    hla = list(split_region(dna / "human_hla.fa.gz", dna / "human_hla.cds.bed", output_directory))
    globin = dna / "human_beta_globin.fa", dna / "human_beta_globin.cds.bed"
    model, other = output_directory / "hla.json", output_directory / "other.json"
    train_model(*hla[0], model)
    yield require_minimum("exons, HLA first half to second: Matthews", measure_matthews(model, *hla[1]), 0.45)
    yield record_figure("exons, HLA first half to beta-globin: Matthews", measure_matthews(model, *globin))
    first, second = split_region(*globin, output_directory)
    for name, learned, tested in (
        ("HLA second half to first", *hla[::-1]),
        ("beta-globin first half to second", first, second),
    ):
        train_model(*learned, other)
        yield record_figure(f"exons, {name}: Matthews", measure_matthews(other, *tested))


def measure_nuisance():
    """A shift and a deploy are changes of regime, and must be found. The other kinds have one regime."""
    for kind in NUISANCE_KINDS:

        def has_regimes(seed, kind=kind):
            return ub.segment(generate_nuisance_stream(kind, seed)).n_regimes > 1

        name = f"several regimes in a nuisance stream: {kind}"
        if kind in ("frequency_shift", "deploy"):
            yield require_minimum(name, mean(run_trials(has_regimes, 50)), 0.9)
        else:
            yield require_maximum_rate(name, has_regimes, 0.05, 200)


def measure_variance_regimes(seed):
    """The label accuracy on Gaussian noise whose standard deviation switches between 1 and 2."""
    rng = np.random.default_rng(seed)
    truth = (rng.random(5_000) < 1 / 500).cumsum() % 2
    values = rng.normal(0, 1 + truth)
    return compute_accuracy(truth, ub.segment(values, bins=8, order=0).label(values))


def measure_figures():
    yield from measure_nuisance()
    yield record_figure(
        "variance regimes, bins=8, order=0: label accuracy", mean(map(measure_variance_regimes, range(20)))
    )
    yield from measure_speed()
    if (data := get_data_directory()) is not None:
        with tempfile.TemporaryDirectory() as output_directory:
            yield from measure_exons(data / "dna", Path(output_directory))
    score = mean(run_trials(lambda seed: measure_planted_accuracy(seed, 5_000), 200))
    yield require_minimum("planted regimes, 5,000 events: label accuracy", score, 0.95)
    score = mean(measure_planted_accuracy(seed, 5_000, "auto", regime_count=3) for seed in range(20))
    yield record_figure('three planted regimes, 5,000 events, regimes="auto": label accuracy', score)
    yield require_maximum_rate("one chain is divided into regimes", is_falsely_segmented, 0.01)
