"""Facts about large arrays that nobody can change, so that no run has to find them again.

Weights can be edited in place, so they are sealed only until a user has been handed them.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

SMALLEST = 1 << 16  # values. Fewer are read in no time.

_facts: dict[Hashable, dict[Hashable, Any]] = {}


def seal(array: np.ndarray) -> None:
    if array.size >= SMALLEST and (memory := _memory(array)) not in _facts:
        _facts[memory] = {}
        weakref.finalize(array, _facts.pop, memory, None).atexit = False


def unseal(array: np.ndarray) -> None:
    _facts.pop(_memory(array), None)


def remembered(array: np.ndarray, fact: Hashable, find: Callable[[], T]) -> T:
    if array.size < SMALLEST or (known := _facts.get(_memory(array))) is None:
        return find()
    if fact not in known:
        known[fact] = find()
    return known[fact]


def _memory(array: np.ndarray) -> Hashable:
    return array.ctypes.data, array.shape, array.strides, array.dtype
