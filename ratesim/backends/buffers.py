"""Large arrays whose memory serves the next run, once nothing refers to them any more.

The system hands out fresh memory page by page, which can take longer than a short run itself.
"""

import weakref
from math import prod
from typing import Any

import numpy as np

_SMALLEST = 1 << 20
MOST_SPARE = 256 << 20  # bytes that are kept

# Oldest first. Any thread or the collector may change it, so each use is one atomic operation.
_spare: dict[int, np.ndarray] = {}


def allocate(shape: tuple[int, ...], dtype: Any, *, zeroed: bool = False) -> np.ndarray:
    size = prod(shape) * np.dtype(dtype).itemsize
    fresh = np.zeros if zeroed else np.empty
    if size < _SMALLEST:
        return fresh(shape, dtype)
    memory = _take(size)
    if memory is None:
        _keep_at_most(spare_bytes() - size)  # so that the spare memory raises no peak
        memory = fresh(size, np.uint8)
    elif zeroed:
        memory.fill(0)
    # Every view refers to this array, since what it stands on is no array.
    root = np.frombuffer(memory.data, dtype)
    if size <= MOST_SPARE:
        weakref.finalize(root, _give_back, memory).atexit = False
    return root.reshape(shape)


def spare_bytes() -> int:
    return sum(memory.size for memory in _spare.copy().values())


def _take(size: int) -> np.ndarray | None:
    for key, memory in _spare.copy().items():
        if memory.size == size and _spare.pop(key, None) is not None:
            return memory
    return None


def _give_back(memory: np.ndarray) -> None:
    _spare[id(memory)] = memory
    _keep_at_most(MOST_SPARE)


def _keep_at_most(size: int) -> None:
    for key in _spare.copy():
        if spare_bytes() > size:
            _spare.pop(key, None)
