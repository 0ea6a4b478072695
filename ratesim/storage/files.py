"""Paths, and the one way to write a file."""

import os
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

from ratesim.errors import RatesimError

PathLike: TypeAlias = str | os.PathLike[str]

IS_WINDOWS = sys.platform == "win32"  # where a file that is open cannot be replaced


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise RatesimError(f"A file's path is needed, not {path!r}.")
    return Path(path).expanduser()


def check_netcdf_name(path: Path) -> None:
    if path.suffix.lower() in (".zarr", ".nwb"):
        raise RatesimError(
            f"'{path}' would be netCDF under the name of Zarr or NWB. End it in .nc. A finished "
            "recording is written in those formats by rs.save_recording."
        )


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


def sync(descriptor: int) -> None:
    """Wait for the disk. On macOS, fsync alone stops at the drive's cache."""
    os.fsync(descriptor)
    if sys.platform == "darwin":
        import fcntl

        with suppress(OSError):  # network drives lack it
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _replace(scratch: Path, target: Path) -> Path:
    for pause in (0.01, 0.1, 0.4, 1.5) if IS_WINDOWS else ():  # a virus scanner soon lets go
        with suppress(PermissionError):
            return scratch.replace(target)
        time.sleep(pause)
    return scratch.replace(target)


@contextmanager
def atomic(path: PathLike, *, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` only once the block has written it.

    It may become a file or a folder.
    With `durable`, it first waits for the disk, so that a crash of the machine leaves no torn file.
    """
    target = as_path(path)
    scratch, old = (target.with_name(f".{uuid.uuid4().hex}.tmp") for _ in range(2))
    try:
        yield scratch
        for written in filter(Path.is_file, [scratch, *scratch.rglob("*")]) if durable else ():
            with written.open("r+b") as file:
                sync(file.fileno())
        if scratch.is_dir() and os.path.lexists(target):  # no system swaps folders in one step
            target.rename(old)
        _replace(scratch, target)
    finally:
        if os.path.lexists(old) and not os.path.lexists(target):
            old.rename(target)
        for left in (scratch, old):
            if left.is_dir() and not left.is_symlink():
                shutil.rmtree(left)
            else:
                left.unlink(missing_ok=True)
