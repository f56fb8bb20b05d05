"""Every verb, through the library and the command, and every format, at a small size, a usual one and ten times that.

A line gives the three sizes in turn. Growth is judged by CPU time, so that more threads on a larger input hide nothing.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import unbraid as ub
from benchmarks.harness import UNBRAID, Cost, Figure, measure_call, measure_command, require_maximum
from benchmarks.workloads import create_input
from unbraid.io.inspection import inspect_source

SMALL = 2_000
MAX_GROWTH = 12
MAX_FIRST_RUN_SECONDS = 15
MAX_SILENT_SECONDS = 3
"""A command that takes longer than this must have said what it is doing."""


class Job(NamedTuple):
    command: str
    data: str
    """A workload and a format, such as merged.csv."""
    usual_size: int
    learner: str | None = None
    """The verb that makes the model, for a verb that needs one."""
    case: str | None = None
    output: str | None = None
    """The format in which the rows are written back."""

    def __str__(self) -> str:
        by, to = f" by {self.learner}" * bool(self.learner), f" to {self.output}" * bool(self.output)
        return f"{self.command} {self.data}{by}{to}"

    @property
    def sizes(self) -> tuple[int, int, int]:
        return SMALL, self.usual_size, 10 * self.usual_size


JOBS = [
    Job("split", "paced.csv", 100_000, output="csv"),
    Job("split", "merged.log", 50_000),
    Job("split", "merged.out", 50_000),
    Job("split", "merged.xlsx", 10_000, output="xlsx"),
    Job("unmix", "sharing.parquet", 20_000, output="parquet"),
    Job("sessions", "visits.csv", 6_000, output="xes"),
    Job("segment", "modes.jsonl", 30_000, output="jsonl"),
    Job("segment", "bases.fa", 100_000),
    Job("fit", "memory.txt", 100_000),
    Job("fit", "bases.fa", 500_000),
    Job("fit", "merged.parquet", 300_000),
    Job("fit", "wide.parquet", 300_000),
    Job("fit", "wide.csv", 800_000),
    Job("fit", "cases.xes", 20_000),
    Job("baseline", "merged.parquet", 100_000),
    Job("baseline", "cases.csv.gz", 50_000, case="case"),
    Job("check", "merged.jsonl", 100_000, "baseline"),
    Job("check", "cases.log", 50_000, "baseline", case="case"),
    Job("score", "memory.csv", 100_000, "fit"),
    Job("score", "sharing.txt", 100_000, "unmix"),
    Job("predict", "merged.txt", 100_000, "split"),
    Job("simulate", "merged.csv", 300_000, "split", output="csv"),
    Job("explain", "cases.log", 50_000),
    Job("diff", "cases.log", 50_000),
    Job("sessions", "cases.log", 50_000),
    Job("cluster-sequences", "cases.csv", 50_000, case="case"),
    Job("test", "memory.txt", 100_000),
    Job("analyze", "chain.json", 10_000),
    Job("inspect", "merged.csv", 100_000),
    Job("show", "mixture.json", 10_000),
    Job("compare", "mixture.json", 10_000),
]


class Files(NamedTuple):
    data: Path | None
    model: Path | None
    output: Path | None


def prepare_files(job: Job, n: int, directory: Path) -> Files:
    """Make what the job reads. Its model is learned from a file of the same kind."""
    model = directory / f"{job.learner}-{job.data}.json" if job.learner else None
    if model and not model.exists():
        getattr(ub, job.learner)(ub.read(create_input(job.data, 10_000, directory), case=job.case)).save(model)
    data = None if job.command == "simulate" else create_input(job.data, n, directory)
    return Files(data, model, directory / f"output.{job.output}" if job.output else None)


def call_library(job: Job, n: int, files: Files) -> object:
    """What a program would call to do the command's work, from the same files."""
    data, model, output = files.data, files.model and ub.load(files.model), files.output
    match job.command:
        case "check":
            return model.check(data)
        case "score":
            return model.surprise(data)
        case "predict":
            return model.predict(data)
        case "simulate":
            return ub.write(model.sample(n), output)
        case "inspect":
            return inspect_source(data)
        case "explain":
            return ub.explain_log(data)
        case "diff":
            return ub.diff_logs(data, data)
        case "test":
            events = ub.read(data)
            return ub.run_order_test(events), ub.run_homogeneity_test(events)
        case "analyze":
            chain = ub.load(data)
            return chain.stationary, chain.find_communicating_classes(), chain.compute_first_passage_times(0)
        case "show":
            return repr(ub.load(data))
        case "compare":
            return ub.equivalent(ub.load(data), ub.load(data))
    events = ub.read(data, case=job.case)
    result = getattr(ub, job.command.replace("-", "_"))(events)
    if output and job.command == "sessions":
        return ub.write(events, output, session=result.labels)
    return output and ub.write(events, output, label=result.label(events))


def run_command(job: Job, n: int, files: Files, *before: str | Path, warm_up: bool = False) -> Cost:
    inputs = {"simulate": [str(n)], "compare": [files.data] * 2, "diff": [files.data] * 2}.get(
        job.command, [files.data]
    )
    arguments = [job.command, *filter(None, [files.model]), *inputs]
    arguments += ["--case", job.case] if job.case and not job.learner else []
    arguments += ["--target", "0"] if job.command == "analyze" else []
    arguments += ["-o", files.output] if files.output else []
    return measure_command(
        *before, UNBRAID, *arguments, repeats=1, warm_up=warm_up, findings=job.command in ("check", "diff", "test")
    )


def measure_library(job: Job, directory: Path) -> list[Cost]:
    """In a new process, which takes the sizes in rising order, so that each peak of memory is that size's own."""
    number = str(JOBS.index(job))
    measure_command(sys.executable, "-m", "benchmarks.sweep", number, directory, repeats=1, warm_up=False)
    return [Cost(*cost) for cost in json.loads((directory / "costs.json").read_text())]


def _write_library_costs(job: Job, directory: Path) -> None:
    calls = [partial(call_library, job, n, prepare_files(job, n, directory)) for n in job.sizes]
    calls[0]()
    (directory / "costs.json").write_text(json.dumps([measure_call(work) for work in calls]))


def format_costs(interface: str, costs: list[Cost]) -> Iterator[Figure]:
    _, usual_size, large = costs
    yield Figure(f"  {interface}: time", " ".join(f"{cost.seconds:.2f}" for cost in costs) + " s")
    yield Figure(f"  {interface}: peak memory", " ".join(f"{cost.gigabytes:.2f}" for cost in costs) + " GB")
    growth = large.cpu_seconds / usual_size.cpu_seconds, large.gigabytes / usual_size.gigabytes
    name = f"  {interface}: growth of CPU time (to {large.cpu_seconds:.2f} s), of memory"
    yield Figure(name, "{:.1f} x, {:.1f} x".format(*growth), f"<= {MAX_GROWTH} x", max(growth) <= MAX_GROWTH)


def run_sweep(jobs: list[Job], directory: Path) -> Iterator[Figure]:
    for job in jobs:
        files = {n: prepare_files(job, n, directory) for n in job.sizes}
        yield Figure(f"{job}: {', '.join(f'{n:,}' for n in job.sizes)}", "")
        yield from format_costs("library", measure_library(job, directory))
        yield from format_costs("command", [run_command(job, n, files[n]) for n in job.sizes])


def measure_first_runs(jobs: list[Job], directory: Path) -> Iterator[Figure]:
    """Each command at its usual size, with an empty compile cache."""
    for job in jobs:
        empty = f"NUMBA_CACHE_DIR={tempfile.mkdtemp(dir=directory)}"
        cost = run_command(job, job.usual_size, prepare_files(job, job.usual_size, directory), "env", empty)
        name = f"first run of {job} ({cost.cpu_seconds:.1f} s of CPU)"
        yield require_maximum(name, cost.seconds, MAX_FIRST_RUN_SECONDS, "s")
        if cost.seconds > MAX_SILENT_SECONDS and not cost.stderr:
            yield Figure(f"first run of {job}: what it says meanwhile", "nothing", "its work", False)


def select_job_per_command() -> list[Job]:
    return list({job.command: job for job in reversed(JOBS)}.values())[::-1]


def measure_speed() -> Iterator[Figure]:
    """The first runs. The rest of the sweep takes minutes, and has no peer."""
    with tempfile.TemporaryDirectory() as directory:
        yield from measure_first_runs(select_job_per_command(), Path(directory))


def measure_figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as directory:
        yield from run_sweep(JOBS, Path(directory))
    yield from measure_speed()


if __name__ == "__main__":
    _write_library_costs(JOBS[int(sys.argv[1])], Path(sys.argv[2]))
