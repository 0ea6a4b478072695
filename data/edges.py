"""Read a list of connections as a matrix."""

import re
from collections.abc import Iterable
from decimal import Decimal
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ratesim.data.cells import BLANK, NUMBER, WORD, Cells, from_sheet, from_text
from ratesim.data.formats import SIDES, Edges, Source, choose, variables
from ratesim.data.matrices import DENSE_LIST, edge_table, oriented
from ratesim.errors import RatesimError


def read_edges(
    path: str | PathLike[str] | pd.DataFrame,
    pre: str | int | None = None,
    post: str | int | None = None,
    weight: str | int | bool | None = None,
    *,
    units: Iterable[Any] | None = None,
    symmetric: bool = False,
    sparse: bool | None = None,
    repeats: str | None = None,
    missing: float | None = None,
    header: bool | None = None,
    variable: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> xr.DataArray:
    """Read a table with a row for each connection: delimited text, a .xlsx file or a DataFrame.

    Parameters
    ----------
    pre, post
        The columns of sources and targets, by name or by position from 0. By default they are
        called source and target, pre and post, or from and to. Without a header they are the
        first two.
    weight
        By default the column called weight, or the only other one. Without one, or with False,
        every weight is 1.
    units
        All units, in order. By default those that the list names, as they first appear, or in
        rising order if they are whole numbers.
    symmetric
        True if each row stands for both directions.
    sparse
        True for a sparse result, in which unlisted pairs have no synapse. That is the default
        above 2,048 units.
    repeats
        "sum" adds up the rows of one pair. By default they are an error.
    missing, header, variable, delimiter, decimal, encoding
        As for `read_matrix`.

    Returns
    -------
    xarray.DataArray
        Over (`post`, `pre`), with the same labels along both. Labels are text.
    """
    if isinstance(path, pd.DataFrame):
        lines = np.vstack([path.columns.astype(str), path.astype(str).where(path.notna(), "")])
        cells, header, decimal = from_sheet(pd.DataFrame(lines), "The table"), True, decimal or "."
        cells.is_comment[:] = False
    else:
        cells = _cells(Source.open(path), variable, encoding, delimiter)
    given = {"pre": pre, "post": post, "weight": weight}
    rows, names = _rows(cells, given, header)
    columns = _columns(cells, rows, names, given)
    ends, name = cells.text[np.ix_(rows, columns[:2])], cells.name
    for row in rows[(cells.kind[np.ix_(rows, columns[:2])] == BLANK).any(axis=1)][:1]:
        raise RatesimError(f"{name}, line {row + 1} lacks its source or its target.")
    weights = (
        cells.numbers(rows, columns[2:], decimal)[:, 0] if len(columns) > 2 else np.ones(len(rows))
    )
    if missing is not None:
        weights[~np.isfinite(weights)] = missing
    for row in rows[~np.isfinite(weights)][:1]:
        raise RatesimError(
            f"{name}, line {row + 1}: the weight is missing or infinite. Say what it stands for, "
            "as in missing=0."
        )
    labels, places = _units(ends, units, name)
    table = edge_table(Edges(labels, places[:, 0], places[:, 1], weights), name, repeats)
    sparse = len(labels) ** 2 > DENSE_LIST if sparse is None else sparse
    return oriented(table, name, "pre", symmetric, sparse, None)


def _cells(source: Source, variable: str | None, encoding: str, delimiter: str | None) -> Cells:
    if (found := variables(source)) is None:
        return from_text(source.text(encoding), source.name, delimiter, _cuts_most_lines)
    if not isinstance(sheet := choose(found, variable, source.name), Cells):
        raise RatesimError(f"{source.name} is no table of connections. Read it with read_matrix.")
    return sheet


def _cuts_most_lines(lines: list[str], delimiter: str) -> bool:
    return 2 * sum(delimiter in re.sub('"[^"]*"', "", line) for line in lines) > len(lines)


def _rows(cells: Cells, given: dict[str, Any], header: bool | None) -> tuple[np.ndarray, list[str]]:
    """The lines of connections, and the names of the columns if there is a header."""
    name, counts = cells.name, (cells.kind != BLANK).sum(axis=1) * ~cells.is_comment
    if not len(full := np.flatnonzero(counts > 1)):
        raise RatesimError(f"{name} holds no connections. If it does, give its delimiter=.")
    top, names = _named_header(cells, given, full) if header is not False else (-1, [])
    if not names and (_starts_with_header(cells, full) if header is None else header):
        top, names = full[0], list(cells.text[full[0], : cells.widths[full[0]]])
    if not len(full := full[full > top]):
        raise RatesimError(f"{name} has a header, but no connections below it.")
    rows = np.flatnonzero(counts)
    rows = rows[rows > top] if names else rows[rows >= full[0]]
    # Last lines of one cell are footnotes, unless they name a unit.
    notes = {*cells.text[rows[rows > full[-1]]].ravel()} - {""}
    if notes and notes.isdisjoint(cells.text[full].ravel()):
        rows = rows[rows <= full[-1]]
    width = len(names) or np.bincount(cells.widths[full]).argmax()
    for row in rows[cells.kind[rows, width:].any(axis=1)][:1]:
        raise RatesimError(f"{name}, line {row + 1} has more than the {width} cells of the others.")
    return rows, names


def _starts_with_header(cells: Cells, full: np.ndarray) -> bool:
    """A header has no numbers, and stands above some."""
    first, others = cells.kind[full[0]], cells.kind[full[1:]]
    if NUMBER in first or not len(others):
        return False
    if ((first == WORD) & (others == NUMBER).any(axis=0) & (others != WORD).all(axis=0)).any():
        return True
    if ({*cells.text[full[0]]} - {""}).isdisjoint(cells.text[full[1:]].ravel()):
        raise RatesimError(
            f"{cells.name}, line {full[0] + 1} could be a header or a connection. Say which with "
            "header=True or header=False."
        )
    return False


def _columns(cells: Cells, rows: np.ndarray, names: list[str], given: dict[str, Any]) -> np.ndarray:
    """Those of the sources, the targets and, if there are any, the weights."""
    name, width = cells.name, cells.widths[rows].max()
    used = list(np.flatnonzero(cells.kind[rows].any(axis=0)))
    known = f"Its columns are: {', '.join(filter(None, names))}." if names else "It has no header."

    def column(role: str) -> int | None:
        if isinstance(wanted := given[role], int | np.integer) and not isinstance(wanted, bool):
            found = [int(wanted)] if 0 <= wanted < width else []
        else:
            found = _named(names, role, wanted)
        if len(found) > 1 or (wanted is not None and not found):
            raise RatesimError(f"{name} needs one column {wanted or role!r} for {role}=. {known}")
        return int(found[0]) if found else None

    columns: list[Any] = [column("pre"), column("post")]
    if columns == [None, None] and not names:
        columns = used[:2]
    if None in columns or columns[0] == columns[1]:
        raise RatesimError(f"Name the sources and targets of {name} with pre= and post=. {known}")
    if given["weight"] is not False:
        others = [k for k in used if k not in columns and (not names or names[k])]
        others = [k for k in others if (cells.kind[rows, k] == NUMBER).any() or not names]
        if (weight := column("weight")) is None and len(others) > 1:
            raise RatesimError(
                f"Name the weights of {name} with weight=, or give weight=False for none. {known}"
            )
        columns += others if weight is None else [weight]
    return np.array(columns)


def _named(names: list[str], role: str, wanted: Any) -> list[int]:
    if wanted is not None:
        exact = [k for k, name in enumerate(names) if name == str(wanted).strip()]
        return exact or [k for k, name in enumerate(names) if name.lower() == str(wanted).lower()]
    roles = SIDES | {"weight": "weight", "weights": "weight"}
    return [k for k, name in enumerate(names) if roles.get(name.lower()) == role]


def _named_header(cells: Cells, given: dict[str, Any], full: np.ndarray) -> tuple[int, list[str]]:
    """The first line near the top that names both ends. It may be a comment."""
    wanted = {role: value if isinstance(value, str) else None for role, value in given.items()}
    for row in range(full[:20][-1] + 1):
        names, below = list(cells.text[row, : cells.widths[row]]), full[full > row]
        if cells.is_comment[row]:
            names[0] = names[0].lstrip("#% ")
            names = names[not names[0] and cells.delimiter == " " :]
            if not len(below) or len(names) != cells.widths[below[0]]:
                continue
        if all(_named(names, end, wanted[end]) for end in ("pre", "post")):
            has_row_names = len(below) and cells.kind[below, len(names) :].any(axis=1).all()
            is_r = has_row_names and len({*cells.text[below, 0]}) == len(below)  # R names no corner
            return row, [""] * bool(is_r) + names
    return -1, []


def _is_whole(label: str) -> bool:
    return bool(re.fullmatch(r"\d+(\.\d*(e\+?\d\d?)?)?", label)) and float(label).is_integer()


def _units(ends: np.ndarray, units: Any, name: str) -> tuple[list[str], np.ndarray]:
    """The labels, and the position of each end among them."""
    codes, found = pd.factorize(ends.ravel())
    if all(map(_is_whole, found)):  # pandas and NumPy write 7 as 7.0 or 7e+00
        found = np.array([str(int(Decimal(n))) if "." in n else n for n in found], object)
        merged, found = pd.factorize(found)
        codes = merged[codes]
    if units is not None:
        labels = [str(unit) for unit in np.asarray(units if np.ndim(units) else list(units))]
        if len(set(labels)) < len(labels):
            raise RatesimError("units= names a unit more than once.")
    else:
        labels = sorted(found, key=int) if all(map(str.isdecimal, found)) else list(found)
    places = pd.Index(labels, dtype=object).get_indexer(found)
    if (places < 0).any():
        raise RatesimError(f"{name} names '{found[places < 0][0]}', which is not among units=.")
    return labels, places[codes].reshape(ends.shape)
