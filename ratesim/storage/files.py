"""Paths, and the one way to write a file."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from ratesim.errors import RatesimError

PathLike: TypeAlias = str | os.PathLike[str]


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


@contextmanager
def atomic(path: PathLike, *, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` only once the block has written it.

    With `durable`, it first waits for the disk, so that a crash of the machine leaves no torn file.
    """
    scratch = as_path(path).with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield scratch
        if durable:
            with scratch.open("r+b") as file:
                os.fsync(file.fileno())
        scratch.replace(as_path(path))
    finally:
        scratch.unlink(missing_ok=True)
