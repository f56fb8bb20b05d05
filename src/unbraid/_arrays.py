"""Array type aliases, and conversions of arrays for kernels and for users."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Float64Array = NDArray[np.float64]
Float32Array = NDArray[np.float32]
"""For log-probabilities that are only ranked, at twice the speed."""
Int64Array = NDArray[np.int64]


def as_kernel_array[T: np.generic](array: NDArray[Any], dtype: type[T]) -> NDArray[T]:
    """Return `array` as contiguous and writable, since Numba compiles again for any other layout. It may be a copy."""
    return np.require(array, dtype, ["C", "W"])


def make_read_only[T: np.generic](array: NDArray[T]) -> NDArray[T]:
    array.flags.writeable = False
    return array


def sample_blocks(length: int, sample_size: int, block_count: int) -> Int64Array:
    """Return about `sample_size` indices below `length`, in evenly spaced blocks, since logs are not stationary."""
    block_size = sample_size // block_count
    starts = np.linspace(0, length - block_size, block_count).astype(np.int64)
    return np.add.outer(starts, np.arange(block_size)).ravel()
