"""Small logs with a known structure."""

from datetime import datetime, timedelta
from functools import cache
from pathlib import Path

import numpy as np

import unbraid as ub

EXAMPLE = Path(__file__).parents[2] / "examples" / "checkout.log"
MARKUP = "</script><img src=x onerror=alert(document)> {{seven*seven}} <!--"
PASSWORD = "hun" + "ter"
RARE_NAME = "Ottoline"


def write_job_log(path, job_count=300):
    """Write jobs of three steps. Job 100 lacks its last step, job 200 adds one, and the end of the log cuts one off."""
    rng, records = np.random.default_rng(0), []
    for job in range(job_count):
        steps = [("api", "Accepted upload"), ("worker", f"Rendering {MARKUP}"), ("worker", "Stored thumbnail")]
        if job in (100, job_count - 1):
            del steps[2]
        if job == 200:
            steps.insert(1, ("api", f"Patient {RARE_NAME} logged in with password={PASSWORD}"))
        identifier, seconds = rng.bytes(6).hex(), job + rng.random() + rng.uniform(0.2, 1, len(steps)).cumsum()
        records += [(second, *step, identifier) for second, step in zip(seconds, steps, strict=True)]
    start = datetime(2026, 1, 5)
    lines = [
        f"{service}-1  | {start + timedelta(seconds=second):%Y-%m-%d %H:%M:%S.%f} INFO {text} job_id={identifier}\n"
        for second, service, text, identifier in sorted(records)
    ]
    path.write_text("".join(lines))
    return path


@cache
def explain_example():
    return ub.explain_log(EXAMPLE)
