"""Copy numbers to listed places: a vector at a time where neighbours stay neighbours."""

from typing import Any

import numpy as np
from numba import int64

from ratesim.backends.cpu.operators.vectors import add, load, store, zeros_of
from ratesim.backends.cpu.runtime.primitives import arrays_are_distinct, compiled, pointer, shifted
from ratesim.backends.cpu.runtime.team import share

_LANES = 8
_zero_lanes = zeros_of(lambda itemsize: _LANES)


def listed_moves(targets: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """How many vectors and single values, and then for each a word with its source and target."""
    is_first = np.r_[True, (np.diff(targets) != 1) | (np.diff(sources) != 1)][: len(targets)]
    starts = np.flatnonzero(is_first)
    lengths = np.diff(starts, append=len(targets))
    along = np.arange(len(targets)) - np.repeat(starts, lengths)
    is_single = along >= np.repeat(lengths - lengths % _LANES, lengths)
    vectors, singles = np.flatnonzero(~is_single)[::_LANES], np.flatnonzero(is_single)
    pairs = sources.astype(np.int64) << 32 | targets
    return np.r_[len(vectors), len(singles), pairs[vectors], pairs[singles]]


def picked(places: np.ndarray) -> np.ndarray:
    """The moves for target[k] = source[places[k]], wherever that place is not negative."""
    kept = np.flatnonzero(places >= 0)
    return listed_moves(kept, places.ravel()[kept])


def placed(places: np.ndarray) -> np.ndarray:
    """The same for target[places[k]] = source[k]."""
    kept = np.flatnonzero(places >= 0)
    return listed_moves(places.ravel()[kept], kept)


@compiled
def move(target: Any, source: Any, address: int, adds: int, run: Any) -> None:
    """This thread's part of the moves at that address."""
    arrays_are_distinct()
    counts, empty = pointer(address, int64), _zero_lanes(source[0])
    vectors, singles = shifted(counts, 2), shifted(counts, 2 + counts[0])
    for n in range(*share(counts[0], run)):
        to, values = vectors[n] & 0xFFFFFFFF, load(source, vectors[n] >> 32, empty)
        store(target, to, add(values, load(target, to, empty)) if adds else values)
    for n in range(*share(counts[1], run)):
        to, value = singles[n] & 0xFFFFFFFF, source[singles[n] >> 32]
        target[to] = value + target[to] if adds else value
