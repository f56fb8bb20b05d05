"""Normal sessions of a small shop, as lists and as text."""

import json
from datetime import datetime, timedelta

import numpy as np
import pytest


def _generate_order(rng):
    items = int(rng.choice([1, 1, 2, 3]))
    return ["open", *["pick"] * items, *["retry"] * int(rng.random() < 0.1), "pay", *["pack"] * items, "ship"]


@pytest.fixture
def orders():
    return lambda n, seed=0: [_generate_order(rng) for rng in [np.random.default_rng(seed)] for _ in range(n)]


@pytest.fixture
def as_text():
    """Overlapping sessions in a format. Lines are written up to `jitter` seconds out of order."""

    def format_sessions(sessions, format, jitter=0.0):
        rng, rows = np.random.default_rng(1), []
        for number, session in enumerate(sessions):
            seconds = 2 * number + rng.uniform(0.1, 3, len(session)).cumsum()
            rows += [
                (second + jitter * rng.random(), second, step, number)
                for second, step in zip(seconds, session, strict=True)
            ]
        lines = ["time,event,order,note\n"] * (format == "csv")
        for index, (_, second, step, number) in enumerate(sorted(rows)):
            time, is_irregular = (
                (datetime(2026, 3, 14) + timedelta(seconds=second)).isoformat(" ", "milliseconds"),
                index % 50 == 7,
            )
            if format == "csv":
                lines.append(f"{time},{step},o{number}," + ('"two\nlines, é"\n' if is_irregular else "\n"))
            elif format == "jsonl":
                lines.append(json.dumps({"time": time, "event": step, "order": f"o{number}"}) + "\n")
                lines += [json.dumps({"time": time, "event": "tick"}) + "\n"] * is_irregular
            else:
                lines.append(f"{time} INFO {step} order={number}\n")
                lines += [f"Traceback (most recent call last):\n  in é\n{time} INFO still alive\n"] * is_irregular
        return "".join(lines).encode()

    return format_sessions
