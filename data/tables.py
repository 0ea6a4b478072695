"""Find a matrix and its labels among cells, by the rules that docs/connectivity.md states."""

from statistics import multimode
from typing import Any

import numpy as np

from ratesim.data.cells import BLANK, MISSING, NUMBER, WORD, Cells
from ratesim.data.formats import Table
from ratesim.errors import RatesimError


def find_table(cells: Cells, header: Any, row_labels: Any, skip_empty: Any, decimal: Any) -> Table:
    """The block of numbers, without the titles above it and the footnotes below."""
    name, kind, is_live = cells.name, cells.kind, ~cells.is_comment
    numbers, missing, words = ((kind == k).sum(1) * is_live for k in (NUMBER, MISSING, WORD))
    if not numbers.any():
        raise RatesimError(f"{name} holds no numbers.")
    left, last = np.flatnonzero(kind[(numbers > 0) | (words > 1)].any(axis=0))[[0, -1]]
    widths = np.minimum(cells.widths, last + 1) - left
    width = max(multimode(widths[numbers > 0]))
    columns, is_whole = left + np.arange(width), is_live & (widths == width)
    rows = np.flatnonzero(np.where(is_whole, numbers + missing > 0, numbers > words))
    top, labels = _header(cells, rows, columns, widths, header)
    if not len(rows := rows[rows > top]):
        raise RatesimError(f"{name} has a header, but no numbers below it.")
    first, is_named, lines = cells.text[:, left], row_labels, np.arange(len(kind))
    if is_named is None:
        is_named = _are_words(kind[rows, left]) or "" in labels or nest(first[rows], labels[1:])
    if is_named:
        columns = columns[1:]
        rows = np.union1d(rows, lines[is_live & (lines > top) & np.isin(first, labels[1:])])
    # A line is a unit's if it lies between others, or completes a square as ?,?,? would.
    after = {*cells.text[rows[-1] + 1 :][:1, columns].flat}
    end = rows[-1] + (len(rows) + 1 == len(columns) and len(after) == 1)
    rows = lines[is_live & kind.any(axis=1) & (rows[0] <= lines) & (lines <= end)]
    for row in rows[~is_whole[rows]][:1]:
        raise RatesimError(
            f"{name}, line {row + 1} has {widths[row]} cells where other lines have {width}."
        )
    is_spare = is_whole & (lines > top) & ~np.isin(lines, rows) & ~kind[:, left + 1 :].any(axis=1)
    is_empty = is_spare & (kind.any(axis=1) == bool(is_named))
    is_empty &= np.convolve(is_spare & ~is_empty, [1, 1, 1])[1:-1] == 0  # or it goes with a title
    tall = np.union1d(rows, lines[is_empty])
    wide = columns if labels else np.arange((left + 1) * bool(is_named), cells.widths[rows].min())
    rows, columns = _extent(cells, (rows, tall), (columns, wide), skip_empty)
    corner, across = (labels[0], labels[1:]) if labels and is_named else ("", labels)
    down = list(first[rows]) if is_named else None
    return Table(cells.numbers(rows, columns, decimal), down, across or None, corner, rows + 1)


def _header(cells: Cells, rows: Any, columns: Any, widths: Any, header: Any) -> tuple[int, list]:
    """Its line and its cells. Titles may hold numbers, so look up from the first full row."""
    text, kind, width = cells.text[:, columns], cells.kind[:, columns], len(columns)
    full = rows[(kind[rows, min(1, width - 1) :] == NUMBER).all(axis=1)]
    for line in range(min([*full, *rows[-1:]], default=0), -1, -1) if header is not False else ():
        size, below, is_comment = widths[line], rows[rows > line], cells.is_comment[line]
        is_long = size > width or cells.kind[line, columns[-1] + 1 :].any()
        if size < max(2, width - 1) or is_long or (is_comment and cells.delimiter == " "):
            continue
        labels = [text[line, 0].lstrip("#% " * int(is_comment)), *text[line, 1:size]]
        labels = [""] * (width - size) + labels  # R writes no corner
        down, is_named = text[below, 0], WORD in kind[below, 0]
        is_text = _are_words(kind[line, int(is_named) : size])
        is_text |= is_comment and kind[line, 0] == WORD and _could_be_labels(labels[1:])
        # Any short line, or a title, could pass for R's header.
        is_text &= size == width or is_named or len(below) == size or counts(down)
        has_corner = size < width or kind[line, 0] == WORD or is_named
        if len(below) and all(labels[1:]) and (is_text or (has_corner and nest(down, labels[1:]))):
            return line, labels
    # An empty corner marks a header too, unless blanks stand for zeros or for the diagonal.
    (corner, *across), below = text[rows[0]], kind[rows[1:]]
    if header is None and len(below) and kind[rows[0], 0] < NUMBER and across and all(across):
        is_plain = nest(text[rows[1:], 0], across) or (not corner and below.all())
        is_marked = _could_be_labels(across) and below[0, 1] == NUMBER and is_plain
        header = WORD in below[:, 0] or counts(across) or is_marked
    return (rows[0], list(text[rows[0]])) if header else (-1, [])


def _extent(cells: Cells, rows: tuple, columns: tuple, skip_empty: bool | None) -> tuple:
    """Rows and columns, each without or with the empty ones: margins, unless a square has them."""
    if skip_empty is not None:
        return rows[not skip_empty], columns[not skip_empty]
    has_blanks = BLANK in cells.kind[np.ix_(rows[0], columns[0])]
    choices = {(len(r), len(c)): (r, c) for r in rows for c in columns[: 1 + has_blanks]}
    squares = [(r, c) for r, c in choices.values() if len(r) == len(c)]
    squares = [square for square in squares if not cells.kind[square].any()] or squares
    if len(choices) == 1 or not (squares or has_blanks):
        return rows[0], columns[0]
    if len(squares) == 1 and (has_blanks or len(squares[0][0]) <= len(rows[0]) + 1):
        return squares[0]
    raise RatesimError(
        f"{cells.name} has empty rows or columns. Give skip_empty=False if they are units without "
        "connections, or skip_empty=True if they are not."
    )


def counts(labels: Any) -> bool:
    """Whether they read 0, 1, 2, ... or 1, 2, 3, ..., as numbers or as text."""
    counted = [[kind(n + k) for k in range(len(labels))] for n in (0, 1) for kind in (int, str)]
    return len(labels) > 2 and list(labels) in counted


def nest(some: Any, others: Any) -> bool:
    """Whether one list names all units of the other, and neither names any twice."""
    return len({*some} & {*others}) == min(len(some), len(others)) > 1 and all(
        len({*names}) == len(names) for names in (some, others)
    )


def _could_be_labels(labels: list[str]) -> bool:
    return all(map(str.isalnum, labels)) and len({*labels}) == len(labels)


def _are_words(kinds: np.ndarray) -> bool:
    return bool(2 * (kinds == WORD).sum() > len(kinds))
