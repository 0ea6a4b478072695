"""How much memory is free, and getting back that of dropped recordings.

A tree and its children refer to each other, so a dropped one waits for Python's cycle collector,
which counts objects and not bytes. A loop over runs would fill the memory.
"""

import gc
import weakref
from contextlib import suppress
from pathlib import Path

import psutil
import xarray as xr

_WORTH_A_LOOK = 8 << 20
_WORTH_A_SEARCH = 200 << 20

# The recordings made since the last full collection, and their bytes.
_recent: list[tuple[weakref.ref[xr.DataTree], int]] = []


def available_memory() -> int:
    """Free memory, within the limit that a container or a cluster's scheduler has set."""
    limits = [psutil.virtual_memory().available]
    with suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().strip().rpartition(":")[2])
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):
                limits.append(int(Path(f"/sys/fs/cgroup{folder}/memory.max").read_text()))
    return min(limits)


def note_recording(tree: xr.DataTree, size: int) -> xr.DataTree:
    _recent.append((weakref.ref(tree), size))
    return tree


def make_room() -> None:
    """Collecting the young objects takes a millisecond, and all of them a tenth of a second."""
    if _held_bytes() > _WORTH_A_LOOK:
        gc.collect(1)
    if _held_bytes() > _WORTH_A_SEARCH:
        gc.collect()
        _recent.clear()


def _held_bytes() -> int:
    _recent[:] = [(tree, size) for tree, size in _recent if tree() is not None]
    return sum(size for _, size in _recent)
