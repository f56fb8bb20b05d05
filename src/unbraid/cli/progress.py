"""Display the progress of a long run on standard error. A short run prints nothing."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from numba.core import event
from rich.live import Live
from rich.text import Text

from unbraid._progress import logger
from unbraid._text import escape_control_characters
from unbraid.cli.terminal import PipeConsole, print_warning

DISPLAY_DELAY_SECONDS = 1.5
REFRESH_SECONDS = 0.2
COMPILING_MESSAGE = "compiling for this machine (first run only)"


class _Activity(logging.Handler, event.Listener):  # type: ignore[misc]
    """The last progress message of the library, unless Numba is compiling. Warnings are printed at once."""

    message = "working"
    compilation_depth = 0  # Kernels call kernels, so compilations nest.

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            self.message = escape_control_characters(record.getMessage())
        else:
            print_warning(record.getMessage())

    def on_start(self, _: object) -> None:
        self.compilation_depth += 1

    def on_end(self, _: object) -> None:
        self.compilation_depth -= 1

    def __str__(self) -> str:
        return COMPILING_MESSAGE if self.compilation_depth else self.message


def _run_display(activity: _Activity, done: threading.Event) -> None:
    """Show one transient line on a terminal. Otherwise print a line for each new message."""
    start = time.monotonic()
    if done.wait(DISPLAY_DELAY_SECONDS):
        return
    console = PipeConsole(stderr=True)
    if console.is_interactive:
        with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as line:
            while not done.wait(REFRESH_SECONDS):
                line.update(Text(f"{time.monotonic() - start:.0f} s  {activity}", "dim"), refresh=True)
        return
    printed = set()
    while not done.wait(REFRESH_SECONDS):
        if (message := str(activity)) not in printed:
            printed.add(message)
            console.out(f"unbraid: {message}", highlight=False)


@contextmanager
def display_progress() -> Iterator[None]:
    activity, done, level = _Activity(), threading.Event(), logger.level

    def run_display() -> None:
        with suppress(OSError):  # A closed or full standard error must not affect the result on standard output.
            _run_display(activity, done)

    display = threading.Thread(target=run_display, daemon=True)
    logger.setLevel(logging.INFO)
    logger.addHandler(activity)
    display.start()
    try:
        with event.install_listener("numba:compile", activity):
            yield
    finally:
        done.set()
        display.join()
        logger.removeHandler(activity)
        logger.setLevel(level)
