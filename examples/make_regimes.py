"""Write machine.csv, genes.fa and genes.bed: synthetic data with known regimes, for docs/segment.md."""

from datetime import datetime, timedelta
from itertools import product
from pathlib import Path

import numpy as np

MODES = {
    "smooth": {
        "load": {"cut": 0.95, "wait": 0.05},
        "cut": {"measure": 0.9, "cut": 0.1},
        "measure": {"unload": 0.9, "cut": 0.1},
        "unload": {"load": 0.8, "wait": 0.2},
        "wait": {"load": 1.0},
    },
    "worn": {
        "load": {"cut": 0.6, "wait": 0.4},
        "cut": {"measure": 0.5, "cut": 0.5},
        "measure": {"unload": 0.4, "cut": 0.4, "measure": 0.2},
        "unload": {"load": 0.8, "wait": 0.2},
        "wait": {"load": 0.3, "cut": 0.7},
    },
}
SHIFTS = [("smooth", 600), ("worn", 250), ("smooth", 700), ("worn", 200), ("smooth", 250)]


def generate_machine_rows(rng):
    """The rows of a machine that takes the same steps in both of its modes, but not in the same order."""
    time, step = datetime(2026, 3, 2, 6), "wait"
    for mode, length in SHIFTS:
        for _ in range(length):
            step = rng.choice(list(MODES[mode][step]), p=list(MODES[mode][step].values()))
            time += timedelta(seconds=int(rng.integers(5, 30)))
            yield f"{time.isoformat()},{step},{mode}\n"


def generate_genes(rng, n_genes=40):
    """Bases with genes on both strands, and each gene's start, end and strand."""
    codons = ["".join(bases) for bases in product("ACGT", repeat=3)]
    usage = rng.dirichlet(np.ones(64)) * [codon not in ("TAA", "TAG", "TGA") for codon in codons]
    bases, intervals = "", []
    for _ in range(n_genes):
        bases += "".join(rng.choice(list("ACGT"), rng.integers(200, 700)))
        gene = "ATG" + "".join(rng.choice(codons, rng.integers(50, 150), p=usage / usage.sum())) + "TAA"
        strand = rng.choice(["+", "-"])
        intervals.append((len(bases), len(bases) + len(gene), strand))
        bases += gene if strand == "+" else gene[::-1].translate(str.maketrans("ACGT", "TGCA"))
    return bases + "".join(rng.choice(list("ACGT"), 300)), intervals


def main():
    output_directory, rng = Path(__file__).parent, np.random.default_rng(0)
    (output_directory / "machine.csv").write_text("time,event,mode\n" + "".join(generate_machine_rows(rng)))
    bases, intervals = generate_genes(rng)
    lines = [bases[low : low + 80] for low in range(0, len(bases), 80)]
    (output_directory / "genes.fa").write_text("\n".join([">toy synthetic bases", *lines, ""]))
    (output_directory / "genes.bed").write_text(
        "".join(f"toy\t{a}\t{b}\tgene\t0\t{strand}\n" for a, b, strand in intervals)
    )


if __name__ == "__main__":
    main()
