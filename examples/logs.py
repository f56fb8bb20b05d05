"""Logs: split a merged log, then check today's orders against normal ones. Writes into the current directory."""

from pathlib import Path

import unbraid as ub

EXAMPLES = Path(__file__).parent

mixture = ub.split(EXAMPLES / "shop.log")
report = mixture.report("shop.html")
print(report.finding)
for number, source in enumerate(mixture.sources):
    print(f"  source {number}:", " -> ".join(source.typical_path(3)), "...")
report.graphs["source 0"].save("source-0.svg")

normal = ub.baseline(ub.read(EXAMPLES / "orders.log", case="order"))
report = normal.report("orders.html", data=EXAMPLES / "orders-today.log")
print(report.finding)
for line, reason in report.tables["findings"].select("line", "reason").rows():
    print(f"  line {line}: {reason}")
