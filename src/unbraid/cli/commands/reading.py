"""`inspect`, which shows how input is read, and `cluster`, whose workers read it in parallel."""

import signal
import sys
import time

from unbraid.cli import options
from unbraid.cli.output import EventsOutput, monitor_work
from unbraid.cli.terminal import print_warning


def run_inspect(
    files: options.FilesArgument,
    /,
    *,
    reading: options.InputOptions = options.DEFAULT_INPUT_OPTIONS,
    output: options.RowsOption = None,
    json: options.JsonOption = False,
    all: options.AllOption = False,
) -> None:
    """Run `unbraid inspect`."""
    outputs = options.OutputOptions(output=output, json=json, all=all)
    outputs.validate_paths(files, like=reading.like)

    from unbraid.io.inspection import inspect_source

    with monitor_work():
        events, summary = inspect_source(files, **reading.to_read_arguments())
        result = EventsOutput(outputs, files, events)
        result.write_rows(lambda _: {})
    result.print_result(summary)


def run_cluster(*, workers: options.OptionalInteger = None, port: options.Integer = 0) -> None:
    """Run `unbraid cluster`: print the scheduler's address, and serve until SIGINT or SIGTERM.

    Parameters
    ----------
    workers
        The number of worker processes. Default: one per core
    port
        The scheduler's port on 127.0.0.1, or 0 for any.
    """
    from unbraid._scan.executors import start_local_cluster

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with start_local_cluster(workers, port) as cluster:
        print(cluster.scheduler_address, flush=True)
        usage = f"Run fit, split, sessions, score or check with --scheduler {cluster.scheduler_address}"
        print_warning(f"the cluster is ready. {usage}. Ctrl-C stops it.")
        while True:
            time.sleep(0.2)
