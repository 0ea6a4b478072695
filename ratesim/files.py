"""What all of ratesim's files share: atomic writes, and a format that is checked on opening."""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import xarray as xr

from ratesim.errors import RatesimError
from ratesim.version import FORMAT_VERSION

PathLike: TypeAlias = str | os.PathLike[str]

_OPENERS = {
    "network": "rs.load",
    "recording": "rs.open_recording",
    "checkpoint": "rs.train",
    "sweep": "rs.sweep",
    "sweep part": "rs.sweep",
}


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise RatesimError(f"A file's path is needed, not {path!r}.")
    return Path(path).expanduser()


def check_writable(path: Path, overwrite: bool, hint: str = "") -> None:
    if path.is_dir():
        raise RatesimError(f"'{path}' is a folder. Give the path of a file.")
    if os.path.lexists(path) and not overwrite:
        raise RatesimError(
            f"'{path}' already exists. Choose another path, or pass overwrite=True to replace "
            f"it.{hint}"
        )
    if not path.parent.is_dir():
        raise RatesimError(f"Cannot write '{path}': the folder '{path.parent}' does not exist.")


def sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def atomic(path: Path, overwrite: bool) -> Iterator[Path]:
    """A scratch path beside `path`, which takes its place only once it is whole."""
    check_writable(path, overwrite)
    scratch = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield scratch
        sync(scratch)
        check_writable(path, overwrite)
        scratch.replace(path)
    except (OSError, RuntimeError) as error:  # netCDF reports a full disk as a RuntimeError
        raise RatesimError(f"Could not write '{path}': {error}. Is the disk full?") from error
    finally:
        scratch.unlink(missing_ok=True)


def write_tree(tree: xr.DataTree, path: PathLike, overwrite: bool, **options: Any) -> None:
    with atomic(as_path(path), overwrite) as scratch:
        tree.to_netcdf(scratch, engine="netcdf4", **options)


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


def open_tree(path: PathLike, kind: str) -> xr.DataTree:
    """Open one of ratesim's files lazily."""
    file = as_path(path)
    if not file.is_file():
        raise RatesimError(f"There is no file '{file}'.")
    try:
        tree = xr.open_datatree(file, engine="netcdf4", decode_timedelta=False, cache=False)
    except (OSError, RuntimeError, ValueError, KeyError, AttributeError) as error:
        raise RatesimError(
            f"'{file}' cannot be read as a ratesim {kind}: it is truncated, damaged, or not a "
            f"netCDF4 file ({error})."
        ) from error
    try:
        check_format(tree.attrs, kind, f"'{file}'")
    except RatesimError:
        tree.close()
        raise
    return tree


@contextmanager
def reading(path: PathLike, kind: str) -> Iterator[xr.DataTree]:
    """The whole of a file. Whatever is missing or malformed in it is reported as damage."""
    with open_tree(path, kind) as tree:
        try:
            yield tree.load()
        except (OSError, RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
            if isinstance(error, RatesimError):
                raise
            raise RatesimError(f"'{path}' is a damaged ratesim {kind}: {error!r}.") from error
