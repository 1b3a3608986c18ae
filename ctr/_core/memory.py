"""Arrays that start on a cache line, so that no vector load straddles two lines."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

CACHE_LINE = 64


def aligned(shape: tuple[int, ...], dtype: Any = np.float32) -> NDArray[Any]:
    """Return a new array of zeros that starts on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def aligned_copy(array: NDArray[Any]) -> NDArray[Any]:
    """Return a C-contiguous copy of an array that starts on a cache line."""
    copy = aligned(array.shape, array.dtype)
    copy[...] = array
    return copy


def as_aligned(array: NDArray[Any]) -> NDArray[Any]:
    """Return `array` itself if it is C-contiguous, writable and aligned, and otherwise an aligned copy."""
    return array if array.flags.carray and not array.ctypes.data % CACHE_LINE else aligned_copy(array)
