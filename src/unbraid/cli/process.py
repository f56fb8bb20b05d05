"""Process-wide state, which the library must not change for its caller: signal handlers, streams and the collector."""

import gc
import io
import os
import signal
import socket
import sys
import threading
import time
from typing import NoReturn

SIGNAL_STATUS_OFFSET = 128
"""A shell reports termination by a signal as this number plus the signal's."""

GRACE_SECONDS = 1.2
"""How long the main thread may take to unwind before the watchdog thread ends the process."""

TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]

received_signals: list[int] = []


def reduce_startup_time() -> None:
    """Collect garbage rarely, since imports allocate many objects and free none. No kernel uses BLAS threads."""
    gc.set_threshold(200_000)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def configure_standard_streams() -> None:
    """Make every failed or short write to standard output or standard error raise OSError."""
    # A closed standard output is replaced by a read-only descriptor, so that writing to it still fails.
    for name, mode, flags in ("stdin", "r", os.O_RDONLY), ("stdout", "w", os.O_RDONLY), ("stderr", "w", os.O_WRONLY):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, open(os.open(os.devnull, flags), mode))  # noqa: SIM115
        elif isinstance(stream.buffer, io.FileIO):
            # Under PYTHONUNBUFFERED the text layer discards the rest of a short write. Line buffering retries it.
            setattr(sys, name, open(stream.fileno(), mode, 1, stream.encoding, stream.errors, closefd=False))  # noqa: SIM115
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]


def install_handlers() -> None:
    """Make each termination signal raise KeyboardInterrupt, unless the parent process ignores it, as `nohup` does.

    A watchdog thread ends the process if native code delays the exception or a library suppresses it.
    """
    listener, wakeup_socket = socket.socketpair()
    wakeup_socket.setblocking(False)
    signal.set_wakeup_fd(wakeup_socket.detach(), warn_on_full_buffer=False)
    threading.Thread(target=_run_watchdog, args=(listener,), daemon=True).start()
    # A callback from compiled code would print the exception as a traceback, and then continue.
    sys.unraisablehook = lambda error: exit_immediately() if received_signals else sys.__unraisablehook__(error)
    for signal_number in TERMINATION_SIGNALS:
        if signal.getsignal(signal_number) == signal.SIG_DFL:
            signal.signal(signal_number, _raise_interrupt)


def restore_handlers() -> None:
    """Give each signal that `install_handlers` handles its default action again."""
    for signal_number in TERMINATION_SIGNALS:
        if signal.getsignal(signal_number) is _raise_interrupt:
            signal.signal(signal_number, signal.SIG_DFL)


def exit_immediately() -> NoReturn:
    """Remove the incomplete outputs and end the process, without joining its threads."""
    signal_number = received_signals[0] if received_signals else signal.SIGINT
    try:
        for path in list(getattr(sys.modules.get("unbraid.io.writer"), "temporary_files", ())):
            path.unlink(missing_ok=True)
        if signal_number != signal.SIGINT and threading.current_thread() is threading.main_thread():
            # A service manager counts termination by SIGTERM as a clean stop, and exit status 143 as a failure.
            restore_handlers()
            signal.raise_signal(signal_number)
    finally:
        os._exit(SIGNAL_STATUS_OFFSET + signal_number)


def _raise_interrupt(signal_number: int, _frame: object) -> NoReturn:
    received_signals.append(signal_number)
    raise KeyboardInterrupt


def _run_watchdog(listener: socket.socket) -> None:
    while signal.getsignal(signal_number := listener.recv(1)[0]) is not _raise_interrupt:
        pass
    received_signals.append(signal_number)
    time.sleep(GRACE_SECONDS)
    exit_immediately()
