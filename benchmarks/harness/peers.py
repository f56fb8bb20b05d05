"""Other packages, each run from an environment of its own so that none of them constrains ours."""

import inspect
import pickle
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

_ROOT = Path(__file__).parents[2]

_WORKER = """
import os, pickle, sys, time
answers = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)  # What the peer prints must not mix with the answers.
source, name, arguments = pickle.load(sys.stdin.buffer)
scope = {}
exec(source, scope)
work = scope[name](*arguments)
while request := sys.stdin.buffer.read(1):
    start = time.perf_counter()
    result = work()
    pickle.dump(time.perf_counter() - start if request == b"t" else result, answers)
    answers.flush()
"""


def _create_environment(requirement: str) -> Path:
    uv = _ROOT / ".tools" / "bin" / "uv"
    environment = _ROOT / ".venv-peers" / requirement.partition("==")[0]
    subprocess.run([uv, "venv", "--quiet", "--allow-existing", "--python", sys.executable, environment], check=True)
    # The same NumPy on both sides, so that pickled arrays load and the resolver picks no outdated Numba.
    requirements = [f"numpy=={version('numpy')}", requirement]
    subprocess.run([uv, "pip", "install", "--quiet", "--python", environment, *requirements], check=True)
    return environment / "bin" / "python"


class Peer:
    """Work for another package, which is installed on first use. Pass it to `measure_speedup` or `measure_median_time`.

    `prepare(*arguments)` runs in the peer's environment, untimed, and returns the function to time. It travels as
    source, so it makes its own imports and has no annotations; arguments and results are built-in types or arrays.

        def count_transitions(codes):
            from deeptime.markov import TransitionCountEstimator
            return lambda: TransitionCountEstimator(1, "sliding").fit_fetch(codes).count_matrix

        with Peer("deeptime", count_transitions, codes) as peer:
            ratio = measure_speedup(ours, peer)
    """

    def __init__(self, requirement: str, prepare: Callable[..., Callable[[], object]], *arguments: object) -> None:
        command = [_create_environment(requirement), "-c", _WORKER]
        self._worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        pickle.dump((inspect.getsource(prepare), prepare.__name__, arguments), self._worker.stdin)

    def __call__(self) -> float:
        """Run the work once, and return its duration in seconds."""
        return self._send_request(b"t")

    def get_result(self) -> Any:
        """Run the work once, and return its result."""
        return self._send_request(b"r")

    def _send_request(self, request: bytes) -> Any:
        self._worker.stdin.write(request)
        self._worker.stdin.flush()
        return pickle.load(self._worker.stdout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.communicate()
