"""The `unbraid` command: argument parsing and terminal output, with no logic that the library lacks."""

import signal
from collections.abc import Sequence
from typing import NoReturn

__all__ = ["main", "run"]


def main() -> NoReturn:
    """Run the command as a process. During imports there is nothing to clean up, so SIGINT has its default action."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from unbraid.cli import app

    app.main()


def run(arguments: Sequence[str]) -> int:
    """Run the command line `arguments`, and return its exit status."""
    from unbraid.cli import app

    return app.run(arguments)
