"""Find a matrix and its labels among cells, by the rules that docs/connectivity.md states."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ratesim.data.cells import MISSING, NUMBER, WORD, Cells
from ratesim.errors import RatesimError

SIDES = {
    "pre": "pre",
    "from": "pre",
    "source": "pre",
    "post": "post",
    "to": "post",
    "target": "post",
}
_TOTALS = {"total", "totals", "sum", "grand total"}


@dataclass
class Table:
    """A matrix as it lies in its file: an array with NaN for missing values, or a sparse one."""

    values: Any
    row_labels: list[str] | None = None
    column_labels: list[str] | None = None
    corner: str = ""
    lines: np.ndarray | None = None


def fit(cells: Cells) -> tuple[int, ...]:
    """How well a delimiter does: the lines that it cuts into numbers and at most one label."""
    numeric = (cells.kind == NUMBER).any(axis=1) & ~cells.is_comment
    words = (cells.kind[numeric] == WORD).sum(axis=1)
    return (words <= 1).sum(), (words == 0).sum(), (cells.widths[numeric] > 1).any()


class Sheet:
    """The columns that a table takes up, and which lines hold its values."""

    def __init__(self, cells: Cells) -> None:
        self.cells, self.name, self.is_live = cells, cells.name, ~cells.is_comment
        numbers, words = ((cells.kind == k).sum(axis=1) * self.is_live for k in (NUMBER, WORD))
        if not numbers.any():
            raise RatesimError(f"{self.name} holds no numbers.")
        is_wide = (numbers > 0) | (words > 1)  # a title may stand further left
        self.left, last = np.flatnonzero(cells.kind[is_wide].any(axis=0))[[0, -1]]
        self.widths = np.minimum(cells.widths, last + 1) - self.left
        tally = np.bincount(self.widths[numbers > 0])
        self.width = int(np.flatnonzero(tally == tally.max())[-1])
        self.text, self.kind = (
            a[:, self.left :][:, : self.width] for a in (cells.text, cells.kind)
        )
        self.is_whole = self.is_live & (self.widths == self.width)
        has_values = (numbers > 0) | (self.kind[:, 1:] == MISSING).any(axis=1)
        self.rows = np.flatnonzero(np.where(self.is_whole, has_values, numbers > words))

    def table(
        self,
        header: bool | None = None,
        row_labels: bool | None = None,
        skip_empty: bool | None = None,
        decimal: str | None = None,
    ) -> Table:
        """The block of numbers, without the titles above it and the footnotes below."""
        top = self._header_line(header)
        if not len(rows := self.rows[self.rows > top]):
            raise RatesimError(f"{self.name} has a header, but no numbers below it.")
        corner, *across = self._labels(top) if top >= 0 else [""]
        first = self.text[rows, 0]
        is_list = {SIDES.get(label.lower()) for label in [*filter(None, [corner]), *across][:2]}
        if is_list == {"pre", "post"} or (self.kind[rows, :2] == WORD).sum() > 3 * len(rows) / 2:
            raise RatesimError(f"{self.name} is a list of connections. Read it with read_edges.")
        is_named = bool(row_labels)
        if row_labels is None:
            is_named = _are_words(self.kind[rows, 0]) or (
                top >= 0 and (not corner or {*first} == {*across})
            )
        if top >= 0 and not is_named:
            corner, across = "", [corner, *across]
        rows, columns = self._with_empty(
            self._body(rows, top, across, is_named), top, is_named, skip_empty
        )
        down = list(self.text[rows, 0]) if is_named else None
        for labels in filter(None, (down, across)):
            if labels[-1].lower() in _TOTALS:
                raise RatesimError(
                    f"{self.name} ends with '{labels[-1]}', which is no unit: remove it."
                )
        values = self.cells.numbers(rows, columns, decimal)
        _refuse_ids(
            values, self.name, header is None and top < 0, row_labels is None and not is_named
        )
        return Table(values, down, across or None, corner, rows + 1)

    def _labels(self, line: int) -> list[str]:
        first, *others = self.text[line, : self.widths[line]]
        first = first if self.is_live[line] else first.lstrip("#% ")
        return [""] * (self.width - 1 - len(others)) + [first, *others]  # R writes no corner

    def _header_line(self, header: bool | None) -> int:
        """Titles may hold numbers too, so look upwards from the first line of only numbers."""
        sure = self.rows[(self.kind[self.rows, -max(1, self.width - 1) :] == NUMBER).all(axis=1)]
        lines = (
            range(min([*sure, *self.rows[-1:]], default=0), -1, -1) if header is not False else ()
        )
        return next(filter(self._is_header, lines), self.rows[0] if header else -1)

    def _is_header(self, line: int) -> bool:
        below, size = self.rows[self.rows > line], self.widths[line]
        if not len(below) or size < 2 or size not in (self.width, self.width - 1):
            return False
        (corner, *labels), kinds, first = (
            self._labels(line),
            self.kind[line, :size],
            self.text[below, 0],
        )
        is_named, is_same = (self.kind[below, 0] == WORD).any(), sorted(labels) == sorted(first)
        if not all(labels) or (self.cells.is_comment[line] and self.cells.delimiter == " "):
            return False
        if size < self.width:
            return is_same or (
                _are_words(kinds) and (is_named or len(below) == size or _counts(first))
            )
        if _are_words(kinds[int(is_named) :]) or (
            {*first} <= {*labels} if is_named else is_same and kinds[0] == WORD
        ):
            return True
        # An empty corner marks a header, unless it is the first cell of an empty diagonal.
        is_numbered = all(map(str.isdigit, labels)) and len({*labels}) == len(labels)
        has_diagonal = self.kind[below[0], 1] > MISSING or _counts(labels)
        is_empty = line <= self.rows[0] and (not corner or (kinds[0] == MISSING and is_same))
        return is_empty and (is_named or (is_numbered and has_diagonal))

    def _body(self, rows: np.ndarray, top: int, across: list[str], is_named: bool) -> np.ndarray:
        """A line is a unit's, whatever it holds, if the header names it or a square lacks it."""
        named = np.flatnonzero(self.is_live & np.isin(self.text[:, 0], across if is_named else []))
        rows = np.union1d(rows, named[named > top])
        is_short = len(rows) + 1 == self.width - is_named and self.cells.delimiter != " "
        stop = rows[-1] + 1 + (is_short and self.kind[rows[-1] + 1 :][:1].all())
        rows = rows[0] + np.flatnonzero(
            (self.is_live & self.cells.kind.any(axis=1))[rows[0] : stop]
        )
        for row in rows[~self.is_whole[rows]][:1]:
            raise RatesimError(
                f"{self.name}, line {row + 1} has {self.widths[row]} cells where other lines have "
                f"{self.width}: '{' '.join(self.cells.text[row]).strip()[:60]}'."
            )
        return rows

    def _empty_rows(self, rows: np.ndarray, top: int, is_named: bool) -> np.ndarray:
        lines, is_filled = np.arange(len(self.text)), self.cells.kind.any(axis=1)
        is_empty = self.is_whole & ~self.kind[:, 1:].any(axis=1) & (is_filled == is_named)
        if top >= 0 and is_named and {*self.text[rows, 0]} <= {*self.text[top]}:
            return lines[:0]  # the header has named them all
        # A title or footnote, and the blank line beside it, belong together.
        is_other = self.is_whole & (is_filled != is_named) & ~np.isin(lines, [top, *rows])
        is_apart = np.convolve(is_other, [1, 1, 1])[1:-1] > 0
        return lines[is_empty & ~is_apart & (lines > top)]

    def _with_empty(
        self, rows: np.ndarray, top: int, is_named: bool, skip_empty: bool | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Empty rows and outer columns are margins, unless a square matrix needs them."""
        columns = self.left + np.arange(is_named, self.width)
        wide = np.arange(
            columns[0] if is_named and len(columns) else 0, self.cells.widths[rows].min()
        )
        wide = columns if top >= 0 else wide
        tall = np.union1d(rows, self._empty_rows(rows, top, is_named))
        if skip_empty is not None:
            return (rows, columns) if skip_empty else (tall, wide)
        if self.cells.kind[np.ix_(rows, columns)].all():  # so blanks do not stand for zeros here
            is_short = len(tall) == len(columns) and tall[0] == rows[0] and not is_named
            return tall if is_short else rows, columns
        for down, across in [(tall, wide), (tall, columns), (rows, wide), (rows, columns)]:
            if len(down) == len(across) or (len(tall), len(wide)) == (len(rows), len(columns)):
                return down, across
        raise RatesimError(
            f"{self.name} has empty rows or columns. Give skip_empty=False if they are units "
            "without connections, or skip_empty=True if they are not."
        )


def _are_words(kinds: np.ndarray) -> bool:
    return bool(2 * (kinds == WORD).sum() > len(kinds))


def _counts(labels: Any) -> bool:
    """Whether they read 0, 1, 2, ... or 1, 2, 3, ..., as numbers or as text."""
    counts = [[kind(k) for k in range(n, n + len(labels))] for n in (0, 1) for kind in (int, str)]
    return len(labels) > 2 and list(labels) in counts


def _are_ids(line: np.ndarray, others: np.ndarray) -> bool:
    """Whether a line holds distinct whole numbers that are unlike the other lines."""
    if not (len({*line}) == len(line) > 2 and (line > 0).all() and _whole(line)):
        return False
    finite = others[np.isfinite(others)]
    rises, stands_out = (np.diff(line) > 0).all(), (finite < line.min()).all()
    if len(line) == len(others):  # the rest is square
        is_plain = len(line) < 9 and line.min() < 100 and np.array_equal(others, others.T, True)
        return bool(not _whole(finite) or ((rises or stands_out) and not is_plain))
    return bool(rises and stands_out and line[0] >= 100)


def _are_edges(values: np.ndarray) -> bool:
    """Whether a long, narrow table starts with pairs of whole numbers that recur in other pairs."""
    ends, (length, width) = values[:, :2], values.shape
    if not (2 <= width <= 4 and length > max(3, width) and _whole(ends) and ends.min() >= 0):
        return False
    is_listed = min(
        len(np.unique(ends, axis=0)), np.count_nonzero(values[:, 2:].sum(1) + (width == 2))
    )
    return 2 < len(np.unique(ends)) <= 1.5 * length and is_listed > 0.75 * length


def _whole(numbers: np.ndarray) -> bool:
    return bool((numbers == np.round(numbers)).all())


def _refuse_ids(values: np.ndarray, name: str, in_row: bool, in_column: bool) -> None:
    """Numbers that look like the IDs of units are not taken for weights without a word."""
    if in_column and _are_edges(values):
        raise RatesimError(
            f"{name} looks like a list of connections. Read it with read_edges, or give "
            "row_labels=False if it is a matrix."
        )
    for option, part, lines in [("header", "row", values)] * in_row + [
        ("row_labels", "column", values.T)
    ] * in_column:
        corner = int(in_row and sorted(lines[0, 1:]) == sorted(lines[1:, 0]))
        is_counted = _counts(lines[0]) or (part == "row" and _counts(lines[0, 1:]))
        if len(lines) > 1 and (is_counted or _are_ids(lines[0, corner:], lines[1:, corner:])):
            start = ", ".join(f"{number:g}" for number in lines[0, :3])
            raise RatesimError(
                f"The first {part} of {name} reads {start}, ...: "
                f"it could be labels or values. Say which with {option}=True or {option}=False."
            )
