"""Write site.log: uploads that overlap and carry no id, between the lines of two background jobs."""

from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

# For each step: its message, and its next steps with their probability and typical seconds. None ends the run.
UPLOAD = {
    "start": ("Upload of {n} bytes has begun", [("scan", 1.0, 3)]),
    "scan": ("Scanning the file for viruses", [("store", 0.9, 1.5), ("reject", 0.1, 1)]),
    "reject": ("Rejected an unsafe file", [(None, 1.0, 0)]),
    "store": ("Stored the original in bucket {n}", [("preview", 0.7, 2), ("done", 0.3, 0.3)]),
    "preview": ("Made a preview in {n} ms", [("done", 1.0, 0.3)]),
    "done": ("Told the owner that it is ready", [(None, 1.0, 0)]),
}
BACKUP = {
    "start": ("Taking snapshot {n}", [("copy", 1.0, 4)]),
    "copy": ("Copied {n} blocks to the vault", [("check", 1.0, 6)]),
    "check": ("Checksums agree", [("start", 1.0, 20)]),
}
MAIL = {
    "start": ("Polling the mail queue", [("send", 0.7, 1), ("start", 0.3, 12)]),
    "send": ("Sent {n} letters", [("start", 1.0, 12)]),
}
SECONDS = 2400


def run(steps, second, rng):
    step = "start"
    while step and second < SECONDS:
        message, transitions = steps[step]
        yield second, message.format(n=rng.integers(10, 9999))
        step, _, median_gap = transitions[rng.choice(len(transitions), p=[transition[1] for transition in transitions])]
        second += median_gap * rng.lognormal(0, 0.3)


def generate_lines(uploads=300, seed=0):
    """Each line of the log, with the upload that wrote it or None."""
    rng = np.random.default_rng(seed)
    entries = [(*entry, None) for job in (BACKUP, MAIL) for entry in run(job, rng.uniform(0, 10), rng)]
    for upload, second in enumerate(np.sort(rng.uniform(0, SECONDS - 30, uploads))):
        entries += [(*entry, upload) for entry in run(UPLOAD, second, rng)]
    for second, message, upload in sorted(entries):
        time = datetime(2026, 3, 9, 9) + timedelta(seconds=second)
        yield f"{time.isoformat(' ', 'milliseconds')} INFO {message}\n", upload


if __name__ == "__main__":
    Path(__file__).with_name("site.log").write_text("".join(line for line, _ in generate_lines()))
