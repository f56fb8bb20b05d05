"""Write clicks.csv: visits to a shop, several at a time. `visit` is the truth, and `login` has it for some rows."""

import csv
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

# For each page: the next page, its probability and the typical seconds until it. None ends the visit.
PAGES = {
    "home": [("search", 0.6, 6), ("offers", 0.3, 4), (None, 0.1, 0)],
    "offers": [("product", 0.7, 10), (None, 0.3, 0)],
    "search": [("results", 1.0, 0.5)],
    "results": [("product", 0.75, 8), ("search", 0.15, 12), (None, 0.1, 0)],
    "product": [("cart", 0.5, 20), ("reviews", 0.25, 10), (None, 0.25, 0)],
    "reviews": [("cart", 0.6, 25), (None, 0.4, 0)],
    "cart": [("checkout", 0.8, 5), (None, 0.2, 0)],
    "checkout": [("pay", 1.0, 30)],
    "pay": [("receipt", 1.0, 2)],
    "receipt": [(None, 1.0, 0)],
}


def generate_clicks(visits=400, seed=0):
    rng = np.random.default_rng(seed)
    for visit, second in enumerate(rng.exponential(12, visits).cumsum(), 1):
        page, address = "home", f"192.0.2.{rng.integers(1, 40)}"
        while page:
            time = (datetime(2026, 3, 2, 9) + timedelta(seconds=second)).isoformat(timespec="milliseconds")
            yield time, page, address, f"v{visit}" if rng.random() < 0.3 else "", f"v{visit}"
            transitions = PAGES[page]
            page, _, median_gap = transitions[
                rng.choice(len(transitions), p=[transition[1] for transition in transitions])
            ]
            second += median_gap * rng.lognormal(0, 0.5)


if __name__ == "__main__":
    with Path(__file__).with_name("clicks.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(
            [("time", "page", "address", "login", "visit"), *sorted(generate_clicks())]
        )
