"""A recording on disk that grows. At each commit it is the whole recording of a shorter run."""

from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ratesim.errors import RatesimError
from ratesim.storage.files import PathLike, as_path
from ratesim.storage.journal import JournaledFile, journal_path, recover
from ratesim.storage.locks import exclusive
from ratesim.storage.netcdf import check_format, close_readers, open_tree, write_tree

_CHUNK_BYTES = 2 << 20
_FORMATS = {".zarr": ("zarr_store", "zarr", "zarr>=3.0.8"), ".nwb": ("nwb", "pynwb", "pynwb>=3.1")}


def open_recording(path: PathLike) -> xr.DataTree:
    """Open a recording lazily. ``attrs["complete"]`` is 0 if its run has not finished.

    Beyond `xarray.open_datatree`, this checks the format, and finishes a checkpoint that a kill
    cut short. A folder is opened as Zarr. A .nwb file is an export, which pynwb opens.
    """
    file = as_path(path)
    if file.is_dir() and file.suffix.lower() == ".zarr":
        return _format(".zarr").open_recording(file)
    if file.suffix.lower() == ".nwb" and _is_nwb(file):
        raise RatesimError(
            f"'{file}' is an export to NWB: open it with pynwb. To open a recording here again, "
            "save it as .nc or .zarr."
        )
    if journal_path(file).exists():
        with suppress(RatesimError), exclusive(file):  # a live run finishes its own
            recover(file)
    close_readers(file)
    tree = open_tree(file, "recording")
    if "run" in tree.attrs and "final" in tree.children:  # going on rewrites these in place
        for owner, node in tree.children["final"].children.items():
            for variable in node.variables.values():
                if variable.attrs.get("kind") != "parameter" or f"{owner}." in tree.attrs["inputs"]:
                    variable.load()
    return tree


def save_recording(recording: xr.DataTree, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a recording atomically: as Zarr to ".zarr", as NWB to ".nwb", and else as netCDF4.

    Replacing a file needs ``overwrite=True``.
    """
    check_format(getattr(recording, "attrs", {}), "recording", "This object")
    if (suffix := (file := as_path(path)).suffix.lower()) not in _FORMATS:
        return write_tree(recording, file, overwrite)
    try:
        return _format(suffix).save(recording, file, overwrite)
    except OSError as error:
        raise RatesimError(f"Could not write '{file}': {error}.") from error
    except (TypeError, ValueError) as error:
        raise RatesimError(f"The result cannot be stored as {suffix}: {error}") from error


def _format(suffix: str) -> Any:
    module, library, requirement = _FORMATS[suffix]
    try:
        import_module(library)
    except ImportError as error:
        raise RatesimError(
            f'{suffix} files need {library}. Install it with: pip install "{requirement}"'
        ) from error
    return import_module(f"ratesim.storage.{module}")


def _is_nwb(file: Path) -> bool:
    """The first release wrote netCDF under any name."""
    import h5py

    with suppress(OSError), h5py.File(file, locking=False) as content:
        return "nwb_version" in content.attrs
    return False


def _chunk_shape(array: xr.DataArray, samples: int) -> tuple[int, ...]:
    """`samples` in time, and of the other dimensions the last ones that fit."""
    room = max(1, _CHUNK_BYTES // (samples * array.dtype.itemsize))
    sizes = {}
    for dim in reversed(array.dims):
        if dim != "time":
            pieces = -(-array.sizes[dim] // room)  # equal pieces leave no padding
            sizes[dim] = max(1, -(-array.sizes[dim] // max(1, pieces)))
            room = max(1, room // sizes[dim])
    return tuple(sizes.get(dim, samples) for dim in array.dims)


def samples_per_chunk(bytes_per_sample: int, most: int) -> int:
    """At least 64 if there is room, so that reading a few units need not read them all."""
    return min(most, max(64, _CHUNK_BYTES // max(1, bytes_per_sample)))


def create(
    recording: xr.DataTree, path: Path, overwrite: bool, samples: int, durable: bool
) -> None:
    """Write a run's first stretch, with room to grow along time."""
    timed = {node.path: node for name, node in recording.children.items() if name != "final"}
    encoding = {
        group: {
            name: {"chunksizes": _chunk_shape(node.dataset[name], samples)}
            for name in (*node.data_vars, "time")
        }
        for group, node in timed.items()
    }
    unlimited = {group: ["time"] for group in timed}
    write_tree(recording, path, overwrite, durable, encoding=encoding, unlimited_dims=unlimited)
    journal_path(path).unlink(missing_ok=True)


class GrowingFile:
    """`like` is a recording with the file's layout."""

    def __init__(self, path: Path, like: xr.DataTree) -> None:
        import h5py

        self._raw = JournaledFile(path)
        self._file = h5py.File(self._raw, "r+")
        self._timed = _places(like)
        self._final = _places(like.children["final"])
        self._clocks = [self._file[f"{name}/time"] for name in like.children if name != "final"]
        self._datasets: dict[str, Any] = {}
        self._file.flush()
        self._raw.commit(durable=False)  # cuts off what a killed run left past its last commit

    def append(self, samples: Mapping[str, np.ndarray], times: np.ndarray) -> None:
        if not (self._clocks and len(times)):
            return
        start = len(self._clocks[0])
        for clock in self._clocks:
            clock.resize(start + len(times), axis=0)
            clock[start:] = times
        for key, values in samples.items():
            name, dims = self._timed[key]
            dataset, axis = self._dataset(name), dims.index("time")
            dataset.resize(start + len(times), axis=axis)
            dataset[(slice(None),) * axis + (slice(start, None),)] = values
            self._raw.check()

    def commit(
        self, final: Mapping[str, np.ndarray], step: int, complete: bool, durable: bool
    ) -> None:
        for key, values in final.items():
            if (name := self._final[key][0]) in self._file:  # an older file has no wide states
                self._dataset(name)[...] = values
        self._file["final"].attrs.modify("step", [step])
        self._file.attrs.modify("complete", [int(complete)])
        self._file.flush()
        self._raw.commit(durable)

    def close(self) -> None:
        self._raw.hold_back()
        self._file.close()
        self._raw.close()

    def _dataset(self, name: str) -> Any:
        if name not in self._datasets:
            self._datasets[name] = self._file[name]
        return self._datasets[name]


def _places(tree: xr.DataTree) -> dict[str, tuple[str, tuple[Any, ...]]]:
    """For each "object.variable", its path in the file and its dimensions."""
    return {
        f"{owner}.{array.attrs['variable']}": (f"{node.path}/{name}", array.dims)
        for owner, node in tree.children.items()
        for name, array in node.data_vars.items()
    }
