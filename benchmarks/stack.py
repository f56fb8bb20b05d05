"""The recorded stacks: runs of real services, rendered as the log collectors write them."""

import gzip
import json
from dataclasses import dataclass
from datetime import UTC, datetime

RUNS = ("normal_a", "normal_b", "faulty")
FORMS = ("bare", "compose", "kubectl", "journal")
SERVICES = ("app", "cron", "db", "nginx", "redis", "worker", "api", "broker", "compactor", "consumer", "proxy")


@dataclass(frozen=True)
class Record:
    """One line of a run. `time` is in seconds since the Unix epoch."""

    time: float
    service: str
    text: str


@dataclass(frozen=True)
class Fault:
    """An injected fault. `start` and `end` are in seconds since the Unix epoch."""

    name: str
    start: float
    end: float


def read_records(data_directory, run):
    """Return the records of `run`, one of `RUNS`, in line order."""
    with gzip.open(data_directory / "stack" / f"{run}.jsonl.gz", "rt", encoding="utf-8") as file:
        return [Record(**json.loads(line)) for line in file]


def read_faults(data_directory):
    """Return the faults of the run `faulty`, in time order."""
    faults = json.loads((data_directory / "stack" / "faulty.faults.json").read_text(encoding="utf-8"))
    return [Fault(fault["fault"], fault["start"], fault["end"]) for fault in faults]


def format_record(record, form):
    """Return the line of `record` in `form`, one of `FORMS`."""
    time, service = datetime.fromtimestamp(record.time, UTC), record.service
    match form:
        case "bare":
            return record.text
        case "compose":
            return f"{service + '-1':<9} | {record.text}"
        case "kubectl":
            return f"[pod/{service}-7d9c6b5f4-x2k8p/{service}] {time:%Y-%m-%dT%H:%M:%S.%f}000Z {record.text}"
        case "journal":
            return f"{time:%b %d %H:%M:%S.%f} host1 {service}[{500 + 100 * SERVICES.index(service)}]: {record.text}"
    raise ValueError(f"form must be one of {FORMS}, not {form!r}")


def write_run(data_directory, run, form, output_directory):
    """Write `run` in `form` into `output_directory`, and return the path and the records.

    Line `n` of the file is `records[n - 1]`, so `records[events.lines[i] - 1].service` is the writer of event `i`.
    """
    records, path = read_records(data_directory, run), output_directory / f"{run}.{form}.log"
    path.write_text("".join(format_record(record, form) + "\n" for record in records), encoding="utf-8")
    return path, records
