import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")

WRITING = """
import contextlib, signal, time
import unbraid.cli.app
from unbraid.io.writer import atomic_write

def write_forever(_):
    with atomic_write("out.csv"):
        while True:
            with contextlib.suppress({suppressed}):
                print("writing", flush=True)
                time.sleep(60)

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.{hangup_action})
unbraid.cli.app.run = write_forever
unbraid.cli.process.GRACE_SECONDS = {grace_seconds}
unbraid.cli.main()
"""
UNWINDING = WRITING.format(suppressed="", hangup_action="SIG_DFL", grace_seconds=60)
SUPPRESSING = WRITING.format(suppressed="KeyboardInterrupt", hangup_action="SIG_DFL", grace_seconds=0.1)
IGNORING_HANGUP = WRITING.format(suppressed="", hangup_action="SIG_IGN", grace_seconds=60)
IMPORTING = """
import signal, sys, time
import unbraid.cli

class SlowFinder:
    def find_spec(self, name, *_):
        print("importing", flush=True)
        time.sleep(60)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, SlowFinder())
unbraid.cli.main()
"""


@pytest.mark.parametrize(
    ("script", "signal_names", "expected_status"),
    [
        pytest.param(SUPPRESSING, ["SIGINT"], 130, id="suppressed"),
        pytest.param(IMPORTING, ["SIGINT"], -2, id="importing"),
        pytest.param(UNWINDING, ["SIGHUP"], -1, id="hangup"),
        pytest.param(IGNORING_HANGUP, ["SIGHUP", "SIGTERM"], -15, id="nohup"),
    ],
)
def test_signal_ends_the_process_with_no_traceback_and_no_file(tmp_path, script, signal_names, expected_status):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, **pipes) as process:
        try:
            assert process.stdout.readline()
            for name in signal_names:
                process.send_signal(getattr(signal, name))
            assert (process.communicate(timeout=30)[1], process.returncode) == (b"", expected_status)
        finally:
            process.kill()
    assert not list(tmp_path.iterdir())
