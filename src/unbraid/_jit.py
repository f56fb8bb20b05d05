"""The decorators that compile a function over arrays with Numba, and their on-disk cache."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import register_jitable

from unbraid._progress import logger


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """Uses private methods of Numba, which is why pyproject.toml caps its version."""

    has_reported_error = False

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load cached code with only Numba's runtime.

        The base class first imports every Numba extension, SciPy's linear algebra included, which takes a quarter
        of a short command. Numba still imports them before it compiles.
        """
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Cache `compiled`. A failed write costs only a recompilation in the next process, so it is a warning."""
        try:
            super().save_overload(signature, compiled)
        except OSError as error:
            if not _KernelCache.has_reported_error:
                _KernelCache.has_reported_error = True
                logger.warning(
                    "%s: compiled code cannot be cached (%s). Free disk space, or set NUMBA_CACHE_DIR.",
                    self.cache_path,
                    error.strerror or error,
                )


def jit_kernel[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile `function` on its first call, release the GIL in it, and cache it if a directory is writable.

    A kernel calls only kernels of its own file, because Numba's cache misses an edit to a callee in another file.
    """
    compiled = numba.njit(function, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    with suppress(RuntimeError):  # No writable cache directory: each process compiles.
        compiled._cache = _KernelCache(function)
    return cast(Callable[P, R], compiled)


def jit_inline[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Inline `function` into the kernels that call it. It must allocate no array, and Python never calls it."""
    return cast(Callable[P, R], register_jitable(error_model="numpy", _nrt=False, forceinline=True)(function))
