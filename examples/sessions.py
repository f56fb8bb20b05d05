"""Sessions: recover the visits to a site from clicks that carry no visit id. Writes into the current directory."""

from pathlib import Path

import unbraid as ub

clicks = ub.read(Path(__file__).with_name("clicks.csv"), event="page", time="time")

# Visitors may share an address, so it is evidence and not an id.
visits = ub.sessions(clicks, evidence="address")
report = visits.report("visits.html", data=clicks)
print(report.finding)
for path, count in visits.paths(3):
    print(f"  {count} visits:", " -> ".join(path))

# This file is generated, so the true visits are known.
print(f"In truth, {visits.accuracy(clicks.column('visit')).exact:.0%} of the clicks are in an exactly right visit.")
report.graphs["process map"].save("process-map.dot")
ub.write(clicks, "visits.csv", session=visits.labels)
