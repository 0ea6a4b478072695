"""A file that only ever moves from one whole state to the next.

HDF5 updates its indices in place, so a process that dies while writing can leave an unreadable
file. Here HDF5 writes through `JournaledFile`. Bytes past the last commit's end go straight to
disk, where nothing refers to them yet. Changes to older bytes wait in memory. A commit saves those
to a journal and then applies them, so that a commit cut short can be finished by `recover`.
"""

import io
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ratesim.storage import files

_PAGE = 4096
_ENTRY = struct.Struct("<QII")  # a page's offset, its length, and the checksum of its old bytes


def journal_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.journal")


def _write_at(file: Any, offset: int, data: Any) -> None:
    remaining = memoryview(data)
    file.seek(offset)
    while remaining:
        remaining = remaining[file.write(remaining) :]


def _read_at(file: Any, offset: int, length: int) -> bytes:
    file.seek(offset)
    return file.read(length)


def recover(path: Path) -> None:
    """Finish an interrupted commit. A journal that does not match the file is not applied."""
    journal = journal_path(path)
    if not (journal.exists() and path.exists()):
        return
    entries, pages = io.BytesIO(journal.read_bytes()), {}
    with path.open("r+b", buffering=0) as file:
        while len(header := entries.read(_ENTRY.size)) == _ENTRY.size:
            offset, length, old_checksum = _ENTRY.unpack(header)
            pages[offset], present = entries.read(length), _read_at(file, offset, length)
            if present != pages[offset] and zlib.crc32(present) != old_checksum:
                return
        for offset, page in pages.items():
            _write_at(file, offset, page)
        files.sync(file.fileno())
    journal.unlink()


class JournaledFile(io.RawIOBase):
    """A failed write is not passed to HDF5, which does not survive one. `check` raises it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("r+b", buffering=0)
        self._committed = self._size = self._guarded = path.stat().st_size
        self._position = 0
        self._pages: dict[int, bytearray] = {}
        self._error: OSError | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        return self._size

    def readinto(self, buffer: Any) -> int:
        view, start = memoryview(buffer).cast("B"), self._position
        view[:] = _read_at(self._file, start, len(view)).ljust(len(view), b"\0")
        for offset, inside, outside in self._guarded_pieces(start, len(view)):
            if offset in self._pages:
                view[outside] = self._pages[offset][inside]
        self._position += len(view)
        return len(view)

    def write(self, data: Any) -> int:
        view, start = memoryview(data).cast("B"), self._position
        unguarded = max(0, self._guarded - start)
        if unguarded < len(view):
            try:
                _write_at(self._file, start + unguarded, view[unguarded:])
            except OSError as error:
                self._error = error
                self.hold_back()
        for offset, inside, outside in self._guarded_pieces(start, len(view)):
            if offset not in self._pages:
                self._pages[offset] = bytearray(
                    _read_at(self._file, offset, _PAGE).ljust(_PAGE, b"\0")
                )
            self._pages[offset][inside] = view[outside]
        self._position += len(view)
        self._size = max(self._size, self._position)
        return len(view)

    def check(self) -> None:
        if self._error:
            raise self._error

    def hold_back(self) -> None:
        """From now on nothing reaches the disk, so that HDF5 can be closed without harm."""
        self._pages = {
            offset: page[: max(0, self._guarded - offset)]
            + _read_at(self._file, offset, _PAGE).ljust(_PAGE, b"\0")[
                max(0, self._guarded - offset) :
            ]
            for offset, page in self._pages.items()
        }
        self._guarded = 1 << 62

    def commit(self, durable: bool) -> None:
        """With `durable`, the commit also outlasts a crash of the machine."""
        self.check()
        sync = files.sync if durable else lambda descriptor: None
        self._file.truncate(max(self._size, self._committed))
        sync(self._file.fileno())
        pages = {offset: page[: self._committed - offset] for offset, page in self._pages.items()}
        journal = journal_path(self._path)
        with files.atomic(journal, durable=durable) as scratch, scratch.open("wb") as entries:
            for offset, page in pages.items():
                checksum = zlib.crc32(_read_at(self._file, offset, len(page)))
                entries.write(_ENTRY.pack(offset, len(page), checksum) + page)
            self._committed = max(self._size, self._committed)  # the journal refers to these bytes
        for offset, page in pages.items():
            _write_at(self._file, offset, page)
        sync(self._file.fileno())
        journal.unlink()
        self._file.truncate(self._size)
        self._committed = self._guarded = self._size
        self._pages = {}

    def close(self) -> None:
        """Drop whatever was not committed."""
        if not self._file.closed:
            with suppress(OSError):
                self._file.truncate(self._committed)
            self._file.close()
        super().close()

    def _guarded_pieces(self, start: int, length: int) -> Iterator[tuple[int, slice, slice]]:
        """For each guarded page in a range: its offset, its part, and the range's part."""
        stop = min(start + length, self._guarded)
        for offset in range(start - start % _PAGE, stop if start < stop else 0, _PAGE):
            low, high = max(start, offset), min(stop, offset + _PAGE)
            yield offset, slice(low - offset, high - offset), slice(low - start, high - start)
