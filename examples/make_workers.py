"""Write workers.csv: three synthetic workers that all log `retry` and `ok`, for docs/unmix.md."""

from pathlib import Path

import numpy as np

WORKERS = {
    "upload": {
        "connect": {"send": 0.7, "retry": 0.3},
        "send": {"send": 0.4, "ok": 0.6},
        "retry": {"connect": 1.0},
        "ok": {"hangup": 1.0},
        "hangup": {"connect": 1.0},
    },
    "database": {
        "begin": {"query": 1.0},
        "query": {"query": 0.3, "commit": 0.5, "retry": 0.2},
        "retry": {"query": 1.0},
        "commit": {"ok": 1.0},
        "ok": {"begin": 1.0},
    },
    "mailer": {
        "fetch": {"render": 0.9, "retry": 0.1},
        "render": {"deliver": 1.0},
        "deliver": {"ok": 0.7, "retry": 0.3},
        "retry": {"sleep": 1.0},
        "sleep": {"fetch": 1.0},
        "ok": {"fetch": 1.0},
    },
}
WEIGHTS = [0.45, 0.35, 0.2]


def generate_events(n=3_000, seed=0):
    """Each event, and the worker that wrote it."""
    rng, state = np.random.default_rng(seed), dict.fromkeys(WORKERS, "ok")
    for worker in rng.choice(list(WORKERS), n, p=WEIGHTS).tolist():
        following = WORKERS[worker][state[worker]]
        state[worker] = str(rng.choice(list(following), p=list(following.values())))
        yield state[worker], worker


if __name__ == "__main__":
    rows = "".join(f"{event},{worker}\n" for event, worker in generate_events())
    Path(__file__).with_name("workers.csv").write_text("event,truth\n" + rows)
