"""Shorten the first run: while the search of `split` compiles, a subprocess compiles the kernels that follow it.

The processes share only Numba's disk cache. The main process compiles any kernel that is not cached in time.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from numba.core import event

TRIGGER_MODULE = "unbraid.mixtures.disjoint.order_score"


class _CompilationListener(event.Listener):  # type: ignore[misc]
    process: subprocess.Popen[bytes] | None = None

    def on_start(self, compilation: Any) -> None:
        kernel = compilation.data["dispatcher"]
        if self.process is None and kernel.py_func.__module__ == TRIGGER_MODULE and kernel.stats.cache_path:
            devnull = subprocess.DEVNULL
            with suppress(OSError):  # -P excludes the working directory from the import path.
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__], stdin=devnull, stdout=devnull, stderr=devnull
                )

    def on_end(self, _: object) -> None:
        pass


@contextmanager
def precompile_in_background() -> Iterator[None]:
    """Start the subprocess when the first kernel compiles, unless there is only one core."""
    from unbraid._scan import get_thread_count

    listener = _CompilationListener()
    try:
        with event.install_listener("numba:compile", listener) if get_thread_count() > 1 else nullcontext():
            yield
    finally:
        if listener.process is not None:
            listener.process.kill()
            listener.process.wait()


def compile_later_kernels() -> None:
    """Call each kernel on a few events, in the order in which `split` needs them."""
    import numpy as np
    from scipy.sparse import csr_array

    from unbraid._events import Events
    from unbraid._stats import count_ngrams
    from unbraid.mixtures.disjoint.communities import SymbolGraph
    from unbraid.mixtures.disjoint.sample import draw_sample
    from unbraid.mixtures.disjoint.time_score import TimeScorer
    from unbraid.mixtures.overlapping import EncodedStream
    from unbraid.mixtures.overlapping.em import ModelStructure, initialize_from_labels, run_em_iteration

    source_of = np.arange(4) % 2
    events = Events.from_codes(np.arange(40) % 4, range(4)).with_timestamps(np.arange(40))
    TimeScorer(draw_sample(events, events.frequency, len(events))).score(source_of)
    SymbolGraph(csr_array(np.eye(2)), csr_array(np.eye(2)), 0.5).find_communities(np.random.default_rng(0))
    count_ngrams(events)
    stream = EncodedStream.from_codes(events.codes, events.offsets)
    run_em_iteration(
        initialize_from_labels(ModelStructure(source_of == np.arange(2)[:, None]), stream, source_of[stream.codes]),
        stream,
    )


if __name__ == "__main__":
    from unbraid.cli.process import reduce_startup_time

    reduce_startup_time()
    compile_later_kernels()
