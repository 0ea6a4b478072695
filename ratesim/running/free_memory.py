"""How much memory is free, and getting back that of dropped recordings.

A tree and its children refer to each other, so a dropped one waits for Python's cycle collector,
which counts objects and not bytes. A loop over runs would fill the memory.
"""

import gc
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil
import xarray as xr

from ratesim.errors import RatesimError

# The mount, the files of the limit and of the usage, and the prefix of totals in memory.stat.
_CGROUP_V1 = "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_CGROUP_V2 = "/sys/fs/cgroup", "memory.max", "memory.current", ""
_ALWAYS_FITS = 64 << 20
_WORTH_A_LOOK = 8 << 20
_WORTH_A_SEARCH = 200 << 20

# The recordings made since the last full collection, and their bytes.
_recent: list[tuple[weakref.ref[xr.DataTree], int]] = []


def available_memory() -> int:
    """Free memory, within the limits that a container or a cluster's scheduler has set."""
    free = [psutil.virtual_memory().available]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                mount, *files = _CGROUP_V1 if controllers else _CGROUP_V2
                for folder in (Path(group), *Path(group).parents):
                    with suppress(OSError, ValueError):  # no limit at this level
                        free.append(_free_in(Path(f"{mount}{folder}"), *files))
    return max(0, min(free))


def _free_in(group: Path, limit: str, usage: str, prefix: str) -> int:
    """Cached files count as used, but the system gives that memory back."""
    free = int((group / limit).read_text())
    with suppress(OSError):
        free -= int((group / usage).read_text())
        stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
        free += sum(int(stat.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
    return free


def check_memory(what: str, shares: Mapping[str, int], advice: str) -> None:
    """Refuse work whose `shares` of bytes do not fit together."""
    needed = sum(shares.values())
    make_room()
    if needed > _ALWAYS_FITS and needed > (available := available_memory()):
        largest = sorted(shares, key=shares.__getitem__, reverse=True)[:3]
        listed = ", ".join(f"{key}: {shares[key] / 1e9:,.1f} GB" for key in largest)
        raise RatesimError(
            f"{what} would take {needed / 1e9:,.1f} GB ({listed}), but only "
            f"{available / 1e9:,.1f} GB of memory is free. {advice}"
        )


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
