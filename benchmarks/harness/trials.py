"""Seeded trials, run in one process for each core."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import cloudpickle

CHUNK_COUNT = 20


def _limit_threads() -> None:
    os.environ.update(NUMBA_NUM_THREADS="1", POLARS_MAX_THREADS="1", OPENBLAS_NUM_THREADS="1")


@cache
def _get_pool() -> ProcessPoolExecutor:
    """The workers are spawned, because Polars can deadlock in a forked process."""
    return ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"), initializer=_limit_threads)


def _run_pickled_trial(trial: bytes, seed: int) -> object:
    return cloudpickle.loads(trial)(seed)


def run_trials[T](trial: Callable[[int], T], trial_count: int) -> list[T]:
    """Return `trial(seed)` for each seed below `trial_count`. `trial` may be a closure, but is copied to a worker."""
    run = partial(_run_pickled_trial, cloudpickle.dumps(trial))
    return list(_get_pool().map(run, range(trial_count), chunksize=max(trial_count // CHUNK_COUNT, 1)))
