"""What a file of connectivity holds, each format through its own library."""

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pandas as pd
import scipy.io
from scipy import sparse

from ratesim.data.cells import NUMBER, Cells, from_sheet
from ratesim.errors import RatesimError, suggest

ARRAY_FILES = (".npy", ".npz", ".mat")
SIDES = dict.fromkeys(("pre", "from", "source"), "pre")
SIDES |= dict.fromkeys(("post", "to", "target"), "post")
_UNPACKERS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
_MATLAB_NUMBERS = re.compile(rb"double|single|logical|u?int\d+")


@dataclass
class Source:
    """A file's bytes, unpacked. `suffix` is that of the file within."""

    name: str
    suffix: str
    content: bytes

    @classmethod
    def open(cls, path: str | PathLike[str]) -> "Source":
        if not isinstance(path, str | PathLike):
            raise RatesimError(f"A file's path is needed, not a {type(path).__name__}.")
        with reading(file := Path(path).expanduser()):
            return cls.unpack(file.name, file.read_bytes())

    @classmethod
    def unpack(cls, name: str, content: bytes) -> "Source":
        inner = PurePath(name.lower())
        if inner.suffix in _UNPACKERS:
            with reading(name):
                content, inner = _UNPACKERS[inner.suffix].decompress(content), PurePath(inner.stem)
        return cls(name, ".mtx" if content.startswith(b"%%MatrixMarket") else inner.suffix, content)

    def text(self, encoding: str) -> str:
        try:
            if "\0" in (text := io.TextIOWrapper(io.BytesIO(self.content), encoding).read()):
                raise UnicodeError("it is binary, or UTF-16")
        except (UnicodeError, LookupError) as error:
            raise RatesimError(
                f"{self.name} is not text in the encoding '{encoding}' ({error}). Save it as "
                "UTF-8, or give its encoding, such as encoding='cp1252' or encoding='utf-16'."
            ) from None
        return text


@dataclass
class Table:
    """A matrix as it lies in its file: an array with NaN for missing values, or a sparse one."""

    values: Any
    row_labels: list[str] | None = None
    column_labels: list[str] | None = None
    corner: str = ""
    lines: np.ndarray | None = None


@dataclass
class Edges:
    """Connections by the positions of their ends among `units`."""

    units: list[str]
    pre: np.ndarray
    post: np.ndarray
    weights: np.ndarray
    is_directed: bool = True


@contextmanager
def reading(name: Any) -> Iterator[None]:
    try:
        yield
    except (RatesimError, MemoryError):
        raise
    except Exception as error:  # each library has its own kinds for a damaged file
        reason = "it is no plain array file" if "pickle" in str(error) else error
        raise RatesimError(
            f"Cannot read {name}: {getattr(error, 'strerror', None) or reason}."
        ) from None


def variables(source: Source) -> dict[str, Any] | None:
    """A file's arrays, sheets or edge attributes by name, or None if it is delimited text."""
    if source.suffix in (".xls", ".ods", ".zip"):
        raise RatesimError(
            f"{source.name} is not a matrix file. Save a spreadsheet as .xlsx or CSV; read a zip "
            "of The Virtual Brain with read_connectome."
        )
    if source.suffix not in _READERS:
        return None
    with reading(source.name):
        return _READERS[source.suffix](io.BytesIO(source.content), source.name)


def choose(found: dict[str, Any], variable: str | None, name: str, option: str = "variable") -> Any:
    """The variable of that name, or else the only one."""
    if not found:
        raise RatesimError(f"{name} holds no matrix of real numbers.")
    if variable is None:
        # MATLAB stores scalars and vectors as matrices too.
        names = [key for key, item in found.items() if min(getattr(item, "shape", [2])[-2:]) > 1]
        sheets = [k for k in names if isinstance(found[k], Cells) and NUMBER in found[k].kind]
        names = sheets or names
        if isinstance(found.get("weight"), Edges):
            names = ["weight"]
        if len(names := names or list(found)) > 1:
            raise RatesimError(
                f"{name} holds several matrices; name one with {option}=: {', '.join(names)}."
            )
        variable = names[0]
    if variable not in found:
        raise RatesimError(f"{name} has no matrix '{variable}'. {suggest(str(variable), found)}")
    return found[variable]


def _matrices(found: dict[str, Any]) -> dict[str, Any]:
    return {k: a for k, a in found.items() if getattr(a, "ndim", 0) >= 2 and a.dtype.kind in "biuf"}


def _numpy(stream: io.BytesIO, name: str) -> dict[str, Any]:
    if isinstance(loaded := np.load(stream, allow_pickle=False), np.ndarray):
        return _matrices({PurePath(name).stem: loaded})
    if {"format", "shape", "data"} <= set(loaded):
        return _matrices({PurePath(name).stem: sparse.load_npz(io.BytesIO(stream.getvalue()))})
    return _matrices(dict(loaded))


def _matlab(stream: io.BytesIO, name: str) -> dict[str, Any]:
    if scipy.io.matlab.matfile_version(stream)[0] < 2:
        return _matrices(dict(_fields(scipy.io.loadmat(stream))))
    import h5py

    with h5py.File(stream) as file:
        return _matrices(dict(_hdf5_fields(file)))


def _fields(struct: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """MATLAB variables, with the fields of a struct as "struct.field"."""
    for name, value in struct.items():
        if isinstance(value, np.ndarray) and value.dtype.names and value.size == 1:
            yield from _fields({f: value[f].item() for f in value.dtype.names}, f"{prefix}{name}.")
        elif not name.startswith("__"):
            yield prefix + name, value


def _hdf5_fields(struct: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The same for version 7.3, which is HDF5 with every array's axes reversed."""
    for name, node in struct.items():
        kind = np.bytes_(node.attrs.get("MATLAB_class", ""))
        if kind == b"struct" and hasattr(node, "items"):
            yield from _hdf5_fields(node, f"{prefix}{name}.")
        elif "MATLAB_sparse" in node.attrs:
            data, rows, starts = (np.ravel(node.get(part, [])) for part in ("data", "ir", "jc"))
            shape = int(node.attrs["MATLAB_sparse"]), len(starts) - 1
            if data.dtype.kind in "biuf":
                yield (
                    prefix + name,
                    sparse.csc_array((data, rows.astype(int), starts.astype(int)), shape),
                )
        elif _MATLAB_NUMBERS.fullmatch(kind):
            yield prefix + name, node[()].T


def _matrix_market(stream: io.BytesIO, name: str) -> dict[str, Any]:
    return _matrices({PurePath(name).stem: scipy.io.mmread(stream, spmatrix=False)})


def _workbook(stream: io.BytesIO, name: str) -> dict[str, Any]:
    """A sheet of one column is taken for notes."""
    sheets = pd.read_excel(stream, None, header=None, dtype=str, na_filter=False, engine="openpyxl")
    return {
        title: from_sheet(sheet, name) for title, sheet in sheets.items() if sheet.size > len(sheet)
    }


def _graphml(stream: io.BytesIO, name: str) -> dict[str, Any]:
    """Each attribute of the edges that is a number. Without any, every edge has weight 1."""
    import networkx

    graph = networkx.read_graphml(stream, force_multigraph=True)
    units, names = pd.Index(list(graph), dtype=object), [n for _, n in graph.nodes(data="name")]
    edges = list(graph.edges(data=True))
    pre, post = (units.get_indexer([edge[end] for edge in edges]) for end in (0, 1))
    # igraph numbers the nodes, and keeps their names in an attribute.
    is_numbered = list(units) == [f"n{k}" for k in range(len(units))]
    labels = [str(n) for n in (names if is_numbered and None not in names else units)]
    table = pd.DataFrame([graph.graph["edge_default"] | edge[2] for edge in edges])
    numbers = table.drop(columns="id", errors="ignore").select_dtypes("number")
    if "weight" in table:
        numbers = numbers.assign(weight=pd.to_numeric(table["weight"]))
    columns = dict(numbers.items()) or {"weight": np.ones(len(edges))}
    return {
        key: Edges(labels, pre, post, np.asarray(values, float), graph.is_directed())
        for key, values in columns.items()
    }


_READERS = {
    ".npy": _numpy,
    ".npz": _numpy,
    ".mat": _matlab,
    ".mtx": _matrix_market,
    ".xlsx": _workbook,
    ".xlsm": _workbook,
    ".graphml": _graphml,
}
