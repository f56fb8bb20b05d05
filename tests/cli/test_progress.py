import time

import numba
import pytest
from numba.core import event

from unbraid._progress import log_progress, logger
from unbraid.cli import progress


@pytest.fixture
def wait_for_text(capsys, monkeypatch):
    """Waits until some text shows on standard error, and gives all that has."""
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "REFRESH_SECONDS", 0.001)
    printed = []

    def wait_for_text(text):
        deadline = time.monotonic() + 10
        while text not in "".join(printed) and time.monotonic() < deadline:
            time.sleep(0.005)
            printed.append(capsys.readouterr().err)
        return "".join(printed)

    return wait_for_text


def test_a_quick_run_prints_nothing_and_leaves_no_listener(capsys):
    with progress.display_progress():
        log_progress("counting")
    assert capsys.readouterr() == ("", "")
    assert not logger.handlers


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_a_long_run_prints_its_progress(wait_for_text, monkeypatch, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("TERM", "xterm")
    with progress.display_progress():
        log_progress("reading [bold]x")
        assert "reading [bold]x" in wait_for_text("reading [bold]x")
        with event.trigger_event("numba:compile"):
            assert progress.COMPILING_MESSAGE in wait_for_text(progress.COMPILING_MESSAGE)
        log_progress("searching")
        assert "searching" in wait_for_text("searching")


def test_numba_still_reports_its_compilations_by_that_name():
    with event.install_recorder("numba:compile") as recorder:
        numba.njit(lambda: 1)()
    assert recorder.buffer


def test_a_warning_is_printed_even_in_a_short_run(capsys):
    with progress.display_progress():
        logger.warning("cannot write to %s", "cache")
    assert capsys.readouterr() == ("", "unbraid: cannot write to cache\n")
