"""Read a matrix of weights or delays from a user's file, and orient it as [post, pre]."""

import re
import zipfile
import zlib
from collections import Counter
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import xarray as xr
from scipy import sparse

from ratesim.data.text_tables import Table, parse_table
from ratesim.errors import RatesimError, suggest

ARRAY_FILES = (".npy", ".npz", ".mat")
SIDES = dict.fromkeys(("pre", "from", "source"), "pre") | dict.fromkeys(
    ("post", "to", "target"), "post"
)


def read_matrix(
    path: str | PathLike[str],
    *,
    rows: str | None = None,
    variable: str | None = None,
    layer: int | None = None,
    missing: float | None = None,
    header: bool | None = None,
    row_labels: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> xr.DataArray:
    """Read a matrix from CSV or other delimited text, or from a .npy, .npz or .mat file.

    Parameters
    ----------
    rows
        What the file's rows are: "post" (targets) or "pre" (sources). Both conventions are common,
        so it is needed unless the matrix is symmetric or its corner says so, as in "from\\\\to".
    variable
        The array to take from a .npz or .mat file that holds several.
    layer
        The matrix to take from a stack of square matrices, such as one for each subject.
    missing
        The value of empty and NaN cells. By default they are an error.
    header, row_labels
        Whether text has a row, or a column, of labels. Needed only where labels are numbers.
    decimal
        "." or ",". Needed only where every number could be read both ways, like 1,234.
    encoding
        Of a text file.

    Returns
    -------
    xarray.DataArray
        Over (`post`, `pre`), with the file's labels as coordinates. Where rows and columns have
        the same labels, both follow the order of the file's rows.
    """
    file = Path(path).expanduser()
    if file.suffix.lower() in ARRAY_FILES:
        table = Table(_one_matrix(read_arrays(file), file.name, variable, layer))
    elif file.suffix.lower() in (".xlsx", ".xls", ".ods", ".zip"):
        raise RatesimError(
            f"{file.name} is not a matrix file. Save a spreadsheet as CSV; read a zip of The "
            "Virtual Brain with read_connectome."
        )
    elif variable is not None or layer is not None:
        raise RatesimError(f"{file.name} is text and holds one matrix: omit variable and layer.")
    else:
        try:
            text = decoded(file.read_bytes(), file.name, encoding)
        except OSError as error:
            raise RatesimError(f"Cannot read {file}: {error.strerror}.") from None
        table = parse_table(text, file.name, header=header, row_labels=row_labels, decimal=decimal)
    return oriented(table, file.name, rows, missing)


def decoded(content: bytes, name: str, encoding: str) -> str:
    """The text of a file."""
    try:
        return content.decode(encoding)
    except (UnicodeError, LookupError) as error:
        raise RatesimError(
            f"{name} is not text in the encoding '{encoding}' ({error}). Save it as UTF-8, or "
            "give its encoding, such as encoding='cp1252' or encoding='utf-16'."
        ) from None


def read_arrays(file: Path) -> dict[str, Any]:
    """The numeric arrays of two or more dimensions in a .npy, .npz or .mat file, by name."""
    try:
        with file.open("rb") as stream:
            if file.suffix.lower() == ".mat":
                found = _flattened(scipy.io.loadmat(stream))
            elif isinstance(loaded := np.load(stream, allow_pickle=False), np.ndarray):
                found = {file.stem: loaded}
            elif {"format", "shape", "data"} <= set(loaded):
                found = {file.stem: sparse.load_npz(file)}
            else:
                found = dict(loaded)
    except NotImplementedError:
        raise RatesimError(
            f"{file.name} is a MATLAB 7.3 file. Save it again with save(name, '-v7')."
        ) from None
    except (
        OSError,
        ValueError,
        EOFError,
        IndexError,
        TypeError,
        zipfile.BadZipFile,
        zlib.error,
        scipy.io.matlab.MatReadError,
    ) as error:
        reason = "it is no plain array file" if "pickle" in str(error) else error
        raise RatesimError(f"Cannot read {file}: {reason}.") from None
    return {
        name: array
        for name, array in found.items()
        if getattr(array, "ndim", 0) >= 2 and array.dtype.kind in "biuf"
    }


def oriented(table: Table, name: str, rows: str | None, missing: float | None) -> xr.DataArray:
    """Check a table, and label it as [post, pre]."""
    if rows not in (None, "post", "pre"):
        raise RatesimError(f"rows must be 'post' or 'pre'; got {rows!r}.")
    values = (
        table.values if missing is None else np.where(np.isnan(table.values), missing, table.values)
    )
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        place = f"line {table.lines[row]}" if table.lines else f"row {row + 1}"
        raise RatesimError(
            f"{name}, {place}: value {column + 1} is missing or not finite. If empty cells mean "
            "no connection, give missing=0."
        )
    down, across = table.row_labels, table.column_labels
    leading = [SIDES.get(label.lower()) for label in [table.corner, *(across or [])] if label][:2]
    if set(leading) == {"pre", "post"}:
        raise RatesimError(f"{name} is a list of connections. Pivot it into a matrix first.")
    for labels in (down, across):
        repeated = [label for label, count in Counter(labels).items() if count > 1]
        if repeated and down != across:
            raise RatesimError(f"{name} has the label '{repeated[0]}' more than once.")
    if down and across and down != across and set(down) == set(across):
        values, across = values[:, [across.index(label) for label in down]], down
    stated = _stated_rows(table.corner)
    if rows and stated and rows != stated:
        raise RatesimError(f"rows='{rows}' contradicts '{table.corner}' in the corner of {name}.")
    alike = down is None or across is None or down == across
    if not (rows or stated) and not (alike and _symmetric(values)):
        raise RatesimError(
            f"The matrix in {name} is not symmetric, so its direction matters. Give rows='post' if "
            "each row is a target, or rows='pre' if each row is a source."
        )
    dims = ("pre", "post") if (rows or stated) == "pre" else ("post", "pre")
    coords = {dim: labels for dim, labels in zip(dims, (down, across), strict=True) if labels}
    matrix = xr.DataArray(values, dims=dims, coords=coords).transpose("post", "pre")
    return matrix.copy(data=np.ascontiguousarray(matrix.values))


def _symmetric(values: np.ndarray) -> bool:
    return len(values) == values.shape[1] and np.allclose(values, values.T, rtol=1e-12, atol=0)


def _stated_rows(corner: str) -> str | None:
    """What a corner cell like "from\\to" says of the rows: they are named first."""
    sides = [SIDES.get(word.strip()) for word in re.split(r"[\\/]", corner.lower())]
    return sides[0] if sides in (["pre", "post"], ["post", "pre"]) else None


def _flattened(variables: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """MATLAB variables, with the fields of a struct as "struct.field"."""
    found: dict[str, Any] = {}
    for name, value in variables.items():
        if isinstance(value, np.ndarray) and value.dtype.names and value.size == 1:
            fields = {field: value[field].item() for field in value.dtype.names}
            found |= _flattened(fields, f"{prefix}{name}.")
        elif not name.startswith("__"):
            found[prefix + name] = value
    return found


def _one_matrix(
    arrays: dict[str, Any], name: str, variable: str | None, layer: int | None
) -> np.ndarray:
    if not arrays:
        raise RatesimError(f"{name} holds no matrix of real numbers.")
    if variable is None:
        # MATLAB stores scalars and vectors as matrices too.
        candidates = [key for key, array in arrays.items() if min(array.shape[-2:]) > 1]
        candidates = candidates or list(arrays)
        if len(candidates) > 1:
            raise RatesimError(f"{name} holds several matrices; name one: {', '.join(candidates)}.")
        variable = candidates[0]
    if variable not in arrays:
        raise RatesimError(f"{name} has no matrix '{variable}'. {suggest(variable, arrays)}")
    array = arrays[variable]
    values = np.asarray(array.toarray() if sparse.issparse(array) else array, float)
    if values.ndim == 2:
        if layer is not None:
            raise RatesimError(f"'{variable}' in {name} is a single matrix: omit layer.")
        return values
    # NumPy users stack along the first axis, and MATLAB users along the last.
    shape = values.shape
    stacked = [axis for axis in (0, -1) if len(shape) == 3 and shape[1] == shape[-1 - axis]]
    if len(stacked) != 1:
        raise RatesimError(
            f"'{variable}' in {name} has shape {shape}: its matrices cannot be told."
        )
    count = shape[stacked[0]]
    if not isinstance(layer, int | np.integer) or not 0 <= layer < count:
        raise RatesimError(
            f"'{variable}' in {name} is a stack of {count} matrices. Choose one with layer=, "
            f"from 0 to {count - 1}."
        )
    return values.take(layer, axis=stacked[0])
