"""ratesim's netCDF4 files: written whole, checked on opening, and never swapped under a reader.

HDF5 is not thread-safe, and the collector closes a dropped file in whichever thread it runs, such
as one of Dask's. So it is paused while a file is read or written.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

import xarray as xr
from xarray.backends import CachingFileManager, NetCDF4DataStore
from xarray.backends.file_manager import FILE_CACHE

from ratesim.errors import RatesimError
from ratesim.storage import files
from ratesim.storage.collector import collector_paused
from ratesim.storage.files import PathLike, as_path, atomic, check_writable
from ratesim.storage.version import FORMAT_VERSION

_OPENERS = {
    "network": "rs.load",
    "recording": "rs.open_recording",
    "checkpoint": "rs.train",
    "sweep": "rs.sweep",
    "sweep part": "rs.sweep",
}

_FAILURES = (OSError, RuntimeError, ValueError, LookupError, TypeError, AttributeError)

_of_replaced_files: WeakSet[Any] = (
    WeakSet()
)  # readers that must stay open, since their file is gone


class Damaged(RatesimError):
    """A file cannot be read."""


@collector_paused()
def write_tree(
    tree: xr.DataTree, path: PathLike, overwrite: bool, durable: bool = True, **options: Any
) -> None:
    check_writable(file := as_path(path), overwrite)
    try:
        with atomic(file, durable=durable) as scratch:
            tree.to_netcdf(scratch, engine="netcdf4", **options)
            check_writable(file, overwrite)
            if files.IS_WINDOWS:
                close_readers(file)
    except PermissionError as error:
        raise RatesimError(
            f"Could not write '{file}': {error}. Is it read-only, or open in another program?"
        ) from error
    except (OSError, RuntimeError) as error:  # netCDF reports a full disk as a RuntimeError
        raise RatesimError(f"Could not write '{file}': {error}. Is the disk full?") from error
    except (TypeError, ValueError) as error:
        raise RatesimError(
            f"The result cannot be stored as netCDF, which holds real numbers and text: {error}"
        ) from error
    _of_replaced_files.update(_readers(file).values())


def _readers(path: Path) -> dict[Any, Any]:
    """The netCDF datasets that this process opened by that path, as xarray's cache holds them."""
    found: dict[Any, Any] = {}
    for key in list(FILE_CACHE):
        with suppress(*_FAILURES):
            dataset: Any = FILE_CACHE[key]
            if path.samefile(dataset.filepath()):
                found[key] = dataset
    return found


def close_readers(path: Path) -> None:
    """While any is open, HDF5 answers from its memory of a file that has grown. They reopen."""
    for key, dataset in _readers(path).items():
        if dataset not in _of_replaced_files:
            FILE_CACHE.pop(key).close()


class _Opener:
    """xarray closes and reopens a lazy file as it likes. This checks that it is the same one."""

    _stamp: Any = None

    def __call__(self, path: Path, mode: Any) -> Any:
        import netCDF4

        status, dataset = path.stat(), netCDF4.Dataset(path, mode)
        # A streamed run only adds to its file.
        stamp = status.st_ino, str(getattr(dataset, "run", status.st_mtime_ns))
        if self._stamp not in (None, stamp):
            dataset.close()
            raise RatesimError(
                f"'{path}' was replaced or changed after this result was opened. Open it again. To "
                "keep a result whatever happens to its file, call .load() on it."
            )
        self._stamp = stamp
        return dataset


def _groups(group: Any) -> list[str]:
    return [group.path, *(path for child in group.groups.values() for path in _groups(child))]


def _lazy(manager: CachingFileManager, group: str) -> xr.Dataset:
    """It keeps its present length, even if the file grows."""
    node = xr.open_dataset(NetCDF4DataStore(manager, group), decode_timedelta=False, cache=False)
    return node.isel(time=slice(0, node.sizes["time"])) if "time" in node.dims else node


def format_attrs(kind: str) -> dict[str, Any]:
    return {"format": f"ratesim {kind}", "format_version": FORMAT_VERSION}


def check_format(attrs: Mapping[Any, Any], kind: str, what: str) -> None:
    prefix, _, found = str(attrs.get("format", "")).partition(" ")
    if prefix != "ratesim" or not str(attrs.get("format_version")).isdigit():
        raise RatesimError(f"{what} is not a ratesim {kind}: it has no ratesim format version.")
    if int(attrs["format_version"]) > FORMAT_VERSION:
        raise RatesimError(
            f"{what} has format version {attrs['format_version']}, and this ratesim reads up to "
            f"version {FORMAT_VERSION}. Upgrade ratesim to open it."
        )
    if found != kind:
        hint = f" It is for {_OPENERS[found]}." if found in _OPENERS else ""
        raise RatesimError(f"{what} is a ratesim {found}, not a {kind}.{hint}")


@collector_paused()
def open_tree(path: PathLike, kind: str) -> xr.DataTree:
    """Open one of ratesim's files lazily."""
    file = as_path(path)
    if not file.is_file():
        raise RatesimError(f"There is no file '{file}'.")
    manager = CachingFileManager(_Opener(), file.absolute(), mode="r")
    with ExitStack() as failing:
        failing.callback(manager.close)
        try:
            groups = _groups(manager.acquire())
            tree = xr.DataTree.from_dict({group: _lazy(manager, group) for group in groups})
        except _FAILURES as error:
            raise Damaged(
                f"'{file}' cannot be read as a ratesim {kind}: it is truncated, damaged, or not a "
                f"netCDF4 file ({error})."
            ) from error
        check_format(tree.attrs, kind, f"'{file}'")
        failing.pop_all()
    for node in tree.subtree:
        node.set_close(manager.close)
    return tree


@contextmanager
def reading(path: PathLike, kind: str) -> Iterator[xr.DataTree]:
    """The whole of a file. Whatever is missing or malformed in it is reported as damage."""
    with collector_paused(), open_tree(path, kind) as tree:
        try:
            yield tree.load()
        except _FAILURES as error:
            if isinstance(error, RatesimError):
                raise
            raise Damaged(f"'{path}' is a damaged ratesim {kind}: {error!r}.") from error
