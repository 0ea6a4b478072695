"""Recordings as Zarr folders."""

import uuid
from pathlib import Path
from typing import Any

import dask
import xarray as xr
import zarr
from zarr.storage import LocalStore

from ratesim.errors import RatesimError
from ratesim.storage.files import atomic, check_writable
from ratesim.storage.netcdf import Damaged, check_format

_AT_ONCE = 32 << 20  # bytes
_EVERY_CHUNK = {"array.write_empty_chunks": True}  # so that a missing one shows damage
_MARKS = (".zgroup", "zarr.json")


def save(recording: xr.DataTree, folder: Path, overwrite: bool) -> None:
    """In Zarr's format 2, since format 3 has no standard yet for text or a list of contents."""
    _check_target(folder, overwrite)
    tree = recording.copy()
    for node in tree.subtree:
        for name, variable in list(node.variables.items()):
            variable.encoding = {}  # that of the file which it came from
            if name in node.data_vars and (variable.nbytes > _AT_ONCE or variable.chunks):
                node[str(name)] = (
                    variable.chunk(-1).chunk("auto") if variable.chunks else _in_parts(variable)
                )
    with (
        atomic(folder) as scratch,
        dask.config.set(scheduler="synchronous"),
        zarr.config.set(_EVERY_CHUNK),
    ):
        scratch.mkdir()
        _check_case(tree, scratch)
        tree.to_zarr(scratch, mode="w", zarr_format=2, consolidated=True)
        _check_target(folder, overwrite)


def open_recording(folder: Path) -> xr.DataTree:
    """Open it lazily."""
    store: Any = _Unchanged(folder.absolute(), read_only=True)
    try:
        is_listed = (folder / ".zmetadata").exists()
        tree = xr.open_datatree(
            store, engine="zarr", consolidated=is_listed, decode_timedelta=False, cache=False
        )
    except (OSError, ValueError, LookupError, TypeError, RuntimeError) as error:
        raise Damaged(f"'{folder}' is damaged, or not a Zarr folder ({error}).") from error
    check_format(tree.attrs, "recording", f"'{folder}'")
    for node in tree.subtree:
        for array in node.variables.values():
            array.encoding = {"source": str(folder)}  # analyses read such arrays in parts
    return tree


class _Unchanged(LocalStore):
    """Zarr would read the chunks of a folder that replaced this one, and zeros for lost ones."""

    def __init__(self, root: Path, *, read_only: bool) -> None:
        super().__init__(root, read_only=read_only)
        self._stamp = self._present_stamp()

    def _present_stamp(self) -> list[tuple[int, int]]:
        marks = [(self.root / name).stat() for name in _MARKS if (self.root / name).exists()]
        return [(mark.st_ino, mark.st_mtime_ns) for mark in marks]

    async def get(self, key: str, *args: Any, **options: Any) -> Any:
        found = await super().get(key, *args, **options)
        if self._present_stamp() != self._stamp:
            raise RatesimError(
                f"'{self.root}' was replaced or removed after this result was opened. Open it "
                "again. To keep a result whatever happens to its folder, call .load() on it."
            )
        is_chunk = key.rpartition("/")[2].replace(".", "").isdigit()
        if found is None and is_chunk and (self.root / ".zgroup").exists():
            raise Damaged(f"'{self.root}' is damaged: it has lost '{key}'.")
        return found


def _in_parts(variable: xr.Variable) -> xr.Variable:
    return variable.chunk("auto", name=uuid.uuid4().hex)  # or Dask would hash all its values


def _check_target(folder: Path, overwrite: bool) -> None:
    """Only a Zarr folder is ever deleted."""
    if not any((folder / mark).exists() for mark in _MARKS):
        check_writable(folder, overwrite)
    elif not overwrite:
        raise RatesimError(
            f"'{folder}' already exists. Choose another path, or pass overwrite=True to replace it."
        )


def _check_case(tree: xr.DataTree, scratch: Path) -> None:
    """Each name becomes a folder, and macOS and Windows take `r` and `R` for one."""
    if not scratch.with_name(scratch.name.upper()).exists():
        return
    for node in tree.subtree:
        seen: dict[str, str] = {}
        for name in map(str, [*node.variables, *node.children]):
            if (other := seen.setdefault(name.lower(), name)) != name:
                raise RatesimError(
                    f"This disk cannot tell '{other}' from '{name}' in a Zarr folder. Rename one, "
                    "or save the recording as .nc."
                )
