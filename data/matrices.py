"""Read a matrix of weights or delays from a user's file, and orient it as [post, pre]."""

import re
from collections import Counter
from dataclasses import replace
from math import prod
from os import PathLike
from typing import Any

import numpy as np
import scipy.sparse
import xarray as xr
from scipy.sparse import issparse

from ratesim.data.cells import Cells, from_text
from ratesim.data.formats import ARRAY_FILES, SIDES, Edges, Source, Table, choose, variables
from ratesim.data.lookalikes import refuse_lookalikes
from ratesim.data.tables import find_table
from ratesim.errors import RatesimError

DENSE_LIST = 2048**2  # pairs, up to which a list of entries is made dense
_DENSE_ARRAY = 2**29  # the same for a sparse array in a .npz or .mat file: 4 GB


def read_matrix(
    path: str | PathLike[str],
    *,
    rows: str | None = None,
    symmetric: bool | None = None,
    sparse: bool | None = None,
    variable: str | None = None,
    layer: int | None = None,
    missing: float | None = None,
    repeats: str | None = None,
    header: bool | None = None,
    row_labels: bool | None = None,
    skip_empty: bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> xr.DataArray:
    """Read a matrix from delimited text, or a .xlsx, .npy, .npz, .mat, .mtx or .graphml file.

    Any of these may be compressed, as .gz, .bz2 or .xz.

    Parameters
    ----------
    rows
        What the file's rows are: "post" (targets) or "pre" (sources). Both conventions are common,
        so it is needed unless the matrix is symmetric or its corner says so, as in "from/to".
    symmetric
        True if the file holds one triangle of a symmetric matrix. The other is filled in.
    sparse
        True for a sparse result, whose zeros are absent synapses. By default only a large matrix
        that the file stores as sparse stays so.
    variable
        The array, sheet or edge attribute to take from a file that holds several.
    layer
        The matrix to take from a stack of square matrices, such as one for each subject.
    missing
        The value of empty, NaN and infinite cells. By default they are an error.
    repeats
        "sum" adds up the edges that a graph has between one pair. By default they are an error.
    header, row_labels
        Whether a table has a row, or a column, of labels. Needed only where labels are numbers.
    skip_empty
        Whether wholly empty rows and outer columns are margins, or units without connections.
    delimiter
        By default the one of tab, semicolon, comma, bar and space that cuts lines into numbers.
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
    return matrix_in(
        Source.open(path),
        rows=rows,
        symmetric=symmetric,
        sparse=sparse,
        variable=variable,
        layer=layer,
        missing=missing,
        repeats=repeats,
        header=header,
        row_labels=row_labels,
        skip_empty=skip_empty,
        delimiter=delimiter,
        decimal=decimal,
        encoding=encoding,
    )


def matrix_in(
    source: Source,
    rows: str | None = None,
    symmetric: bool | None = None,
    sparse: bool | None = None,
    missing: float | None = None,
    **options: Any,
) -> xr.DataArray:
    """`read_matrix` for a file that is open."""
    table = table_in(source, **options)
    if sparse is None:
        most = _DENSE_ARRAY if source.suffix in ARRAY_FILES else DENSE_LIST
        sparse = issparse(table.values) and prod(table.values.shape) > most
    return oriented(table, source.name, rows, symmetric, sparse, missing)


def table_in(
    source: Source,
    variable: str | None = None,
    layer: int | None = None,
    repeats: str | None = None,
    delimiter: str | None = None,
    encoding: str = "utf-8-sig",
    header: bool | None = None,
    row_labels: bool | None = None,
    skip_empty: bool | None = None,
    decimal: str | None = None,
) -> Table:
    """The chosen matrix, as it lies in the file."""
    name = source.name
    if (found := variables(source)) is not None:
        item = choose(found, variable, name)
    elif variable is not None:
        raise RatesimError(f"{name} is text and holds one matrix: omit variable.")
    else:
        item = from_text(source.text(encoding), name, delimiter)
    if getattr(item, "ndim", 2) > 2:
        return Table(_layer(item, layer, name).astype(float))
    if layer is not None:
        raise RatesimError(f"{name} holds a single matrix there: omit layer.")
    if isinstance(item, Cells):
        table = find_table(item, header, row_labels, skip_empty, decimal)
        refuse_lookalikes(table, name, header, row_labels)
        return table
    return edge_table(item, name, repeats) if isinstance(item, Edges) else Table(item.astype(float))


def edge_table(edges: Edges, name: str, repeats: str | None) -> Table:
    """Edges as a sparse matrix with a row for each source."""
    if repeats not in (None, "sum"):
        raise RatesimError(f"repeats must be 'sum' or None; got {repeats!r}.")
    pre, post, weights, count = edges.pre, edges.post, edges.weights, len(edges.units)
    if not edges.is_directed:
        back = pre != post
        pre, post = np.append(pre, post[back]), np.append(post, pre[back])
        weights = np.append(weights, weights[back])
    matrix = scipy.sparse.csr_array((weights, (pre, post)), shape=(count, count))
    if matrix.nnz < len(weights) and not repeats:
        pairs, times = np.unique(pre.astype(np.int64) * count + post, return_counts=True)
        source, target = (edges.units[end] for end in divmod(pairs[times.argmax()], count))
        raise RatesimError(
            f"{name} lists the connection from '{source}' to '{target}' {times.max()} times. To "
            "add such weights up, give repeats='sum'."
        )
    return Table(matrix, edges.units, edges.units, "source/target" * edges.is_directed)


def oriented(
    table: Table,
    name: str,
    rows: str | None,
    symmetric: bool | None,
    sparse: bool,
    missing: float | None,
) -> xr.DataArray:
    """Check a table, and label it as [post, pre]."""
    if rows not in (None, "post", "pre"):
        raise RatesimError(f"rows must be 'post' or 'pre'; got {rows!r}.")
    down, across, values = table.row_labels, table.column_labels, table.values
    for labels in filter(None, (down, across)):
        repeated = [label for label, count in Counter(labels).items() if count > 1]
        if repeated and down != across:
            raise RatesimError(f"{name} has the label '{repeated[0]}' more than once.")
    if down and across and down != across and set(down) == set(across):
        values, across = values[:, [across.index(label) for label in down]], down
    is_square = values.shape[0] == values.shape[1] and (not (down and across) or down == across)
    if symmetric and not is_square:
        raise RatesimError(f"symmetric=True needs the same units as rows and columns of {name}.")
    if symmetric and not issparse(values):
        values = np.where(np.isnan(values), values.T, values)
    values = _finite(replace(table, values=values), name, missing)
    if symmetric:
        values = _mirrored(values, name)
    stated = _stated_rows(table.corner)
    if rows and stated and rows != stated:
        raise RatesimError(f"rows='{rows}' contradicts '{table.corner}' in {name}.")
    if not (rows or stated) and not (is_square and _is_symmetric(values)):
        hint = " If it is one triangle of a symmetric matrix, give symmetric=True."
        raise RatesimError(
            f"The matrix in {name} is not symmetric, so its direction matters. Give rows='post' if "
            "each row is a target, or rows='pre' if each row is a source."
            + hint
            * (is_square and triangle_size(values) > 0)
        )
    if (rows or stated) == "pre":
        values, down, across = values.T, across, down
    coords = {dim: labels for dim, labels in (("post", down), ("pre", across)) if labels}
    return xr.DataArray(stored(values, sparse), dims=("post", "pre"), coords=coords)


def triangle_size(values: Any) -> int:
    """The number of connections off the diagonal, if all lie on one side of it, and else 0."""
    rows, columns = values.nonzero()
    above, below = (rows < columns).sum(), (rows > columns).sum()
    return 0 if above and below else int(above + below)


def stored(values: Any, sparse: bool) -> Any:
    """The array that a result holds."""
    if not sparse:
        return np.ascontiguousarray(values.toarray() if issparse(values) else values)
    from sparse import COO  # xarray labels these, and not SciPy's

    return COO.from_scipy_sparse(scipy.sparse.csr_array(values))


def _finite(table: Table, name: str, missing: float | None) -> Any:
    values = table.values.tocoo() if issparse(table.values) else table.values
    entries = values.data if issparse(values) else values
    if missing is not None:
        entries[~np.isfinite(entries)] = missing
    for index in np.argwhere(~np.isfinite(entries))[:1]:
        row, column = [axis[index[0]] for axis in values.coords] if issparse(values) else index
        place = f"row {row + 1}" if table.lines is None else f"line {table.lines[row]}"
        hint = " If the row is no unit, give skip_empty=True."
        raise RatesimError(
            f"{name}, {place}: value {column + 1} is missing or infinite. If such cells mean no "
            "connection, give missing=0."
            + hint
            * bool(table.lines is not None and np.isnan(values[row]).all())
        )
    return values


def _is_symmetric(values: Any) -> bool:
    return (abs(values - values.T) > 1e-12 * abs(values)).sum() == 0


def _mirrored(values: Any, name: str) -> Any:
    """Each pair takes the value that either direction states."""
    matrix = scipy.sparse.csr_array(values)
    both = matrix + (matrix.T - matrix.T * (matrix != 0))
    if not _is_symmetric(both):
        raise RatesimError(f"symmetric=True, but {name} gives a pair two different weights.")
    return both


def _stated_rows(corner: str) -> str | None:
    """What a corner cell like "from\\to" says of the rows: they are named first."""
    sides = [SIDES.get(word.strip()) for word in re.split(r"[\\/]", corner.lower())]
    return sides[0] if sides in (["pre", "post"], ["post", "pre"]) else None


def _layer(stack: np.ndarray, layer: int | None, name: str) -> np.ndarray:
    # NumPy users stack along the first axis, and MATLAB users along the last.
    shape = stack.shape
    axes = [axis for axis in (0, -1) if len(shape) == 3 and shape[1] == shape[-1 - axis]]
    if len(axes) != 1:
        raise RatesimError(f"The array in {name} has shape {shape}: its matrices cannot be told.")
    count = shape[axes[0]]
    if not isinstance(layer, int | np.integer) or not 0 <= layer < count:
        raise RatesimError(
            f"The array in {name} is a stack of {count} matrices. Choose one with layer=, "
            f"from 0 to {count - 1}."
        )
    return stack.take(layer, axis=axes[0])
