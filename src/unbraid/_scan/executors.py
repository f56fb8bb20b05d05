"""Where the tasks of a scan run: on threads, or on a Dask cluster. Dask is an extra, imported on first use.

Kernels release the GIL, so threads run them in parallel without the conflict between OpenMP and `fork`.
"""

import io
import logging
import mmap
import os
import pickle
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from itertools import accumulate, chain, groupby
from operator import call, itemgetter
from typing import IO, Any
from uuid import uuid4

import numba

from unbraid import __version__
from unbraid._progress import log_progress
from unbraid.errors import InputError

type Deferred = Any
"""A value that may be remote or not yet computed. Only its executor can evaluate it."""

type Producer = Callable[[], Iterable[tuple[Any, Any]]]
"""Yields pairs of a large value and a small summary of it."""

MAX_THREADS = 8
"""Each thread of a scan holds one batch, so memory would otherwise grow with the core count."""

LOOPBACK = "127.0.0.1"
CONNECT_TIMEOUT_SECONDS = 10
FIRST_TASK_BATCH_SIZE, TASK_BATCH_SIZE, MIN_TASKS_PER_THREAD = 8, 32, 2
"""Scheduler overhead is per task, so a task evaluates up to `TASK_BATCH_SIZE` values. Each thread's first two tasks are
small, so that work on the start of a stream is parallel too. The last tasks shrink, so that threads finish together."""
RESULTS_PER_FETCH = 32
LOCAL_SETTINGS: dict[str, Any] = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # These only feed the dashboard, and cost the workers 5% of a core.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
    # Dask's default makes malloc return freed memory to the system, which doubles the time of parsing.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}

_ALIGNMENT = 64
_MAX_WAIT_SECONDS = 365 * 86_400


def get_thread_count() -> int:
    """Return the number of cores that this process may use, or NUMBA_NUM_THREADS if that is set."""
    return int(numba.config.NUMBA_NUM_THREADS)


def map_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Apply `function` to `items` on threads, and return the results in order. SIGINT cancels pending items."""
    return list(_imap_threads(function, list(items), get_thread_count()))


def _imap_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], thread_count: int, buffer_size: int | None = None
) -> Iterator[Result]:
    """Yield the results of `map_threads`, with at most `buffer_size` items running or awaiting the caller."""
    if len(items) < 2 or thread_count < 2:
        yield from map(function, items)
        return
    executor = ThreadPoolExecutor(thread_count)
    try:
        # Under Polars' signal handler, SIGINT interrupts only a wait that has a timeout.
        yield from executor.map(function, items, timeout=_MAX_WAIT_SECONDS, buffersize=buffer_size)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


@dataclass(frozen=True)
class Call:
    """A value that is computed on each use."""

    function: Callable[..., Any]
    arguments: tuple[Deferred, ...]


def _evaluate_deferred(value: Deferred) -> Any:
    """Evaluate a `Call`. Any other object is its own value."""
    return value.function(*map(_evaluate_deferred, value.arguments)) if isinstance(value, Call) else value


class Executor:
    """Runs pure functions, which a subclass may run late, remotely, or more than once.

    This class runs them on threads, and persists values in one anonymous temporary file, which cannot outlive it.
    """

    def __init__(self, thread_count: int | None = None) -> None:
        self._thread_count, self._lock = thread_count or min(get_thread_count(), MAX_THREADS), threading.Lock()

    def delay_call(self, function: Callable[..., Any], *arguments: Deferred) -> Deferred:
        """Defer `function` of the values of `arguments`."""
        return Call(function, arguments)

    def slice_result(self, function: Callable[..., Any], value: Deferred) -> Deferred:
        """Like `delay_call`, for a small part of a large `value`. Only that part is transferred."""
        return self.delay_call(function, value)

    def iter_results(self, values: Iterable[Deferred]) -> Iterator[Any]:
        """Evaluate `values` in order, with only a few in this process at a time."""
        return _imap_threads(_evaluate_deferred, list(values), self._thread_count, self._thread_count + 1)

    def map_results[Result](self, function: Callable[[Any], Result], values: Iterable[Deferred]) -> Iterator[Result]:
        """Yield `function` of each of `values`, computed where that value is."""
        return self.iter_results(self.delay_call(function, value) for value in values)

    def reduce_results(self, add: Callable[[list[Any]], Any], values: Iterable[Deferred]) -> Iterator[Any]:
        """Like `iter_results`, but adjacent values may be combined by `add` before they are transferred."""
        return self.iter_results(values)

    def persist_results(self, values: Iterable[Deferred]) -> list[Deferred]:
        """Return the same values, computed once however often they are used."""
        return list(self.map_results(self._store_value, values))

    def run_producers(self, producers: Sequence[Producer]) -> Iterator[list[tuple[Deferred, Any]]]:
        """Persist the large values of each producer, and yield them with their summaries."""
        return self.map_results(
            lambda run: [(self._store_value(value), summary) for value, summary in run()], producers
        )

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(prefix="unbraid-")  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _store_value(self, value: Any) -> Deferred:
        """Pickle `value` with its arrays out of band, so that they are memory-mapped back without a copy."""
        arrays: list[pickle.PickleBuffer] = []
        _Pickler(pickled := io.BytesIO(), 5, buffer_callback=arrays.append).dump(value)
        buffers = [pickled.getbuffer(), *(array.raw() for array in arrays)]
        offsets = [0, *accumulate(len(buffer) + -len(buffer) % _ALIGNMENT for buffer in buffers)]
        try:
            with self._lock:
                end = self._file.seek(0, io.SEEK_END)
                start = end + -end % mmap.ALLOCATIONGRANULARITY
                for buffer, offset in zip(buffers, offsets, strict=False):
                    self._file.seek(start + offset)
                    self._file.write(buffer)
                self._file.truncate(start + offsets[-1])
                self._file.flush()
        except OSError as error:
            message = f"a temporary file cannot be written ({error.strerror}). Set TMPDIR to a disk with free space."
            raise InputError(message) from None
        return Call(self._load_value, (start, offsets, [len(buffer) for buffer in buffers]))

    def _load_value(self, start: int, offsets: list[int], sizes: list[int]) -> Any:
        view = memoryview(mmap.mmap(self._file.fileno(), offsets[-1], offset=start, access=mmap.ACCESS_COPY))
        pickled, *arrays = (view[offset : offset + size] for offset, size in zip(offsets, sizes, strict=False))
        return pickle.loads(pickled, buffers=arrays)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Serialise a data frame as Arrow IPC, which is ten times as fast as Polars' pickling."""
        import polars as pl

        if isinstance(value, pl.DataFrame):
            return _read_frame, (pickle.PickleBuffer(value.write_ipc(None).getbuffer()),)
        return NotImplemented


def _read_frame(buffer: memoryview) -> Any:
    return import_module("polars").read_ipc(bytes(buffer))


class DaskExecutor(Executor):
    """Keeps values on the workers. Dask recomputes those of a lost worker."""

    def __init__(self, client: Any) -> None:
        if not isinstance(client, _import_distributed().Client):
            raise InputError(f"client is a {type(client).__name__}. Pass a dask.distributed.Client.")
        self._client = client
        if not client.nthreads():
            log_progress("waiting for the cluster to have a worker")
            client.wait_for_workers(1)
        super().__init__(max(sum(client.nthreads().values()), 1))
        # Sent as source text, since a worker without unbraid could not unpickle one of its functions.
        expression = "__import__('importlib.util').util.find_spec('unbraid') and __import__('unbraid').__version__"
        for worker, version in client.run(eval, expression, {}, on_error="ignore").items():
            if version != __version__:
                raise InputError(f"the worker {worker} lacks unbraid {__version__}. Install it on every worker.")

    def slice_result(self, function: Callable[..., Any], value: Deferred) -> Deferred:
        return self.persist_results([self.delay_call(function, value)])[0]

    def iter_results(self, values: Iterable[Deferred]) -> Iterator[Any]:
        return chain.from_iterable(self.reduce_results(list, values))

    def reduce_results(self, add: Callable[[list[Any]], Any], values: Iterable[Deferred]) -> Iterator[Any]:
        tasks, distributed = deque(self._submit_tasks(add, values)), _import_distributed()
        try:
            while tasks:
                futures: list[Any] = []
                value_count = 0
                while tasks and value_count < RESULTS_PER_FETCH:
                    future, size = tasks.popleft()
                    futures, value_count = [*futures, future], value_count + size
                yield from self._client.gather(futures)
        except distributed.KilledWorker:
            raise InputError("workers keep dying on one chunk of the input. Give each more memory.") from None
        except distributed.CancelledError, distributed.comm.CommClosedError:
            raise InputError("the connection to the cluster was lost. Restart it, and try again.") from None

    def persist_results(self, values: Iterable[Deferred]) -> list[Deferred]:
        tasks = self._submit_tasks(list, values)
        return [Call(itemgetter(index), (future,)) for future, size in tasks for index in range(size)]

    def run_producers(self, producers: Sequence[Producer]) -> Iterator[list[tuple[Deferred, Any]]]:
        outputs = self.persist_results(self.delay_call(partial(_run_producer, producer)) for producer in producers)
        all_summaries = self.map_results(_get_summaries, outputs)
        for pairs, summaries in zip(outputs, all_summaries, strict=True):
            yield [(self.delay_call(partial(_get_value, index), pairs), each) for index, each in enumerate(summaries)]

    def _submit_tasks(self, add: Callable[[list[Any]], Any], values: Iterable[Deferred]) -> list[tuple[Any, int]]:
        """Return the future and the size of each task. Adjacent values with the same dependencies share a task."""
        graphs = []
        for value in values:
            futures: list[Any] = []
            graphs.append((_extract_futures(value, futures), futures))
        tasks: list[Sequence[Call | int]] = []
        dependencies: list[list[Any]] = []
        for keys, group in groupby(graphs, key=lambda graph: [future.key for future in graph[1]]):
            calls, group_futures = zip(*group, strict=True)
            while calls:
                limit = FIRST_TASK_BATCH_SIZE if len(tasks) < 2 * self._thread_count else TASK_BATCH_SIZE
                balanced_size = len(calls) // (MIN_TASKS_PER_THREAD * self._thread_count) + 1
                size = TASK_BATCH_SIZE if keys else min(balanced_size, limit)
                tasks.append(calls[:size])
                dependencies.append(group_futures[0])
                calls = calls[size:]
        functions = [partial(_evaluate_task, add, calls) for calls in tasks]
        # Dask estimates durations by task name. If all seemed as slow as parsing, it would move their data.
        name = f"unbraid-{'use' if any(dependencies) else 'read'}-{uuid4().hex}"
        submitted = self._client.map(call, functions, dependencies, key=name, pure=False) if tasks else []
        return list(zip(submitted, map(len, tasks), strict=True))


@contextmanager
def connect_client(address: str) -> Iterator[Any]:
    """Connect to the scheduler at `address`, such as `tcp://127.0.0.1:8786`."""
    distributed = _import_distributed()
    if not address.strip():  # Dask would start its own cluster.
        raise InputError("the address of the scheduler is empty. Pass the one that 'unbraid cluster' prints.")
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # A lost connection raises InputError instead.
    log_progress(f"connecting to {address}")
    try:
        client = distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"no Dask scheduler answers at {address} ({error}). 'unbraid cluster' starts one.") from None
    with client:
        yield client


@contextmanager
def start_local_cluster(workers: int | None = None, port: int = 0) -> Iterator[Any]:
    """Start a `distributed.LocalCluster` with one process per core, on loopback and with no HTTP routes."""
    distributed, workers = _import_distributed(), get_thread_count() if workers is None else workers
    if workers < 1 or not 0 <= port < 1 << 16:
        raise InputError("a cluster needs one worker or more, and a port from 0 (any that is free) to 65535")
    thread_limits = {name: os.environ.get(name, "1") for name in ("NUMBA_NUM_THREADS", "POLARS_MAX_THREADS")}
    with import_module("dask").config.set(LOCAL_SETTINGS):
        try:
            cluster = distributed.LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host=LOOPBACK,
                scheduler_port=port,
                dashboard_address=None,
                scheduler_kwargs={"dashboard": False, "dashboard_address": f"{LOOPBACK}:0"},
                silence_logs=logging.CRITICAL,  # Otherwise a heartbeat during shutdown prints a traceback.
                env=thread_limits,
            )
        except RuntimeError as error:
            raise InputError(f"the cluster did not start ({error}). Try another port.") from None
        with cluster:
            yield cluster


def _extract_futures(value: Deferred, futures: list[Any]) -> Call | int:
    """Append each future in `value` to `futures`, and replace it by its index there."""
    if isinstance(value, Call):
        return Call(value.function, tuple(_extract_futures(argument, futures) for argument in value.arguments))
    futures.append(value)
    return len(futures) - 1


def _evaluate_task(add: Callable[[list[Any]], Any], graphs: Sequence[Call | int], dependencies: list[Any]) -> Any:
    return add([_evaluate_graph(graph, dependencies) for graph in graphs])


def _evaluate_graph(graph: Call | int, dependencies: list[Any]) -> Any:
    if isinstance(graph, Call):
        return graph.function(*(_evaluate_graph(argument, dependencies) for argument in graph.arguments))
    return dependencies[graph]


def _run_producer(producer: Producer) -> list[tuple[Any, Any]]:
    return list(producer())


def _get_summaries(pairs: list[tuple[Any, Any]]) -> list[Any]:
    return [summary for _, summary in pairs]


def _get_value(index: int, pairs: list[tuple[Any, Any]]) -> Any:
    return pairs[index][0]


def _import_distributed() -> Any:
    try:
        return import_module("distributed")
    except ModuleNotFoundError:
        raise InputError("clusters need Dask. Install it with: pip install 'unbraid[dask]'") from None
