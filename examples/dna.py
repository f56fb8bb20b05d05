"""DNA: measure the memory of a sequence, and learn to find its genes. Writes into the current directory."""

from pathlib import Path

import unbraid as ub

EXAMPLES = Path(__file__).parent

genome = ub.read(EXAMPLES / "genes.fa")
print(ub.fit(genome).report("memory.html").finding)

regimes = ub.segment(genome, labels=EXAMPLES / "genes.bed")
report = regimes.report("genes.html")
print(report.finding)
found = regimes.write_intervals(report.tables["intervals"], "found.bed")
print(f"Wrote {found} genes to found.bed.")
