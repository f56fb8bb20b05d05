"""The table of subcommands, and the mapping from exceptions to exit statuses."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from cyclopts import App, CycloptsError, Group, Parameter, UnusedCliTokensError

from unbraid import __version__
from unbraid.cli import process
from unbraid.cli.terminal import PipeConsole, print_warning
from unbraid.errors import InputError

COMMANDS = {
    "explain": ("incidents", "Summarize a log's services, workflows, sessions and incidents."),
    "split": ("mixtures", "Split a merged log into the independent sources that wrote it."),
    "unmix": ("mixtures", "Separate sources that share symbols."),
    "sessions": ("mixtures", "Recover sessions, by the ids in messages or without any."),
    "segment": ("mixtures", "Segment a sequence into regimes."),
    "fit": ("chains", "Fit the smallest Markov model of one process."),
    "cluster-sequences": ("chains", "Group whole sequences by their Markov chain."),
    "baseline": ("incidents", "Learn what is normal, for check."),
    "check": ("incidents", "List the incidents in a file or live stream, against a baseline."),
    "diff": ("incidents", "List the incidents in a failed run, against good runs."),
    "score": ("models", "Measure how well a saved model explains a file."),
    "predict": ("models", "Predict the next symbol with a saved model."),
    "simulate": ("models", "Generate events from a saved model."),
    "show": ("models", "Describe a saved model."),
    "compare": ("models", "Decide whether two saved models differ beyond sampling error."),
    "analyze": ("chains", "Give a chain's stationary distribution, passage times and absorption."),
    "test": ("chains", "Test a chain's order, homogeneity or fit."),
    "inspect": ("reading", "Show how a file is read, and suggest a command."),
    "cluster": ("reading", "Start a Dask cluster on this machine, for --scheduler."),
}
"""The module in `commands` that has the function `run_NAME`, and the help text. A module is imported on first use."""

EXIT_INPUT_ERROR = 2
EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 130, 141
"""What a shell reports for SIGINT and SIGPIPE."""


def create_app() -> App:
    app = App(
        name="unbraid",
        help="Separate an interleaved stream of events into the processes that wrote it.",
        version=f"unbraid {__version__}",
        console=PipeConsole(),
        help_format="plaintext",
        default_parameter=Parameter(negative=()),
        group_parameters=Group("Options", sort_key=0),
        result_action="return_int_as_exit_code_else_zero",
        suppress_keyboard_interrupt=False,
    )
    for name, (module, description) in COMMANDS.items():
        app.command(f"unbraid.cli.commands.{module}:run_{name.replace('-', '_')}", name=name, help=description)
    return app


def run(arguments: Sequence[str]) -> int:
    """Run the command line `arguments`, and return its exit status."""
    try:
        status: int = create_app()(list(arguments), print_error=False, exit_on_error=False)
        sys.stdout.flush()
    except BrokenPipeError:
        return EXIT_BROKEN_PIPE
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except CycloptsError as error:
        command = " ".join(["unbraid", *(word for word in arguments[:1] if word in COMMANDS)])
        return _report_error(f"{_format_usage_error(error)} See '{command} --help'.")
    except InputError as error:
        return _report_error(str(error))
    except MemoryError:
        return _report_error("there is not enough memory for this input. Pass a part of it, or use a larger machine.")
    except OSError as error:
        return _report_error(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))
    return status


def _format_usage_error(error: CycloptsError) -> str:
    if isinstance(error, UnusedCliTokensError):
        return f"Too many arguments: {' '.join(error.unused_tokens or ())}."
    return " ".join(str(error).split())


def _report_error(message: str) -> int:
    print_warning(message)
    return EXIT_INPUT_ERROR


def main() -> NoReturn:
    """Call `run` with the arguments of the process, and exit with its status."""
    process.reduce_startup_time()
    process.configure_standard_streams()
    try:
        process.install_handlers()
        status = run(sys.argv[1:])
        process.restore_handlers()
    except BaseException:  # A library that is interrupted during its import may raise any exception.
        if not process.received_signals:
            raise
        status = EXIT_INTERRUPTED
    if status == EXIT_INTERRUPTED or set(process.received_signals) - {signal.SIGINT}:
        process.exit_immediately()
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except OSError:  # The interpreter would retry the failed write at exit, and change the status to 120.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    gc.freeze()  # Otherwise the collector traverses every Numba object at exit.
    sys.exit(status)
