"""Find a matrix and its labels in delimited text, as spreadsheets and scripts write it."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ratesim.errors import RatesimError

DELIMITERS = ("\t", ";", ",", "|", " ")
MISSING = {"", "na", "n/a", "nan", "#n/a", "null", "none", "-"}
TOTALS = {"total", "totals", "sum", "grand total"}
SPREADSHEET_ERROR = re.compile(r"#N/A|#[A-Z/0]+[!?]")
ROWS_TO_SAMPLE = 40


def _number_pattern(point: str, group: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{group}'\u2019 \xa0\u202f]\d{{3}})+)"
    return re.compile(rf"[-+\u2212]?(?:{whole}(?:[{point}]\d*)?|[{point}]\d+)(?:[eE][-+]?\d+)?")


NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


class Row(NamedTuple):
    """The cells of one line, and that line's number in the file."""

    line: int
    cells: list[str]


@dataclass
class Table:
    """A matrix as it lies in its file. Missing values are NaN."""

    values: np.ndarray
    row_labels: list[str] | None = None
    column_labels: list[str] | None = None
    corner: str = ""
    lines: list[int] | None = None


def parse_table(
    text: str,
    name: str,
    *,
    header: bool | None = None,
    row_labels: bool | None = None,
    decimal: str | None = None,
) -> Table:
    """Read the matrix in `text`, which comes from the file `name`."""
    if decimal not in (None, *NUMBERS):
        raise RatesimError(f"decimal must be '.' or ','; got {decimal!r}.")
    if "\0" in text:
        raise RatesimError(
            f"{name} is binary, or text in UTF-16. For that, give encoding='utf-16'."
        )
    sample = "\n".join(text.strip().splitlines()[-ROWS_TO_SAMPLE:])
    delimiter = max(DELIMITERS, key=lambda mark: _fit(_rows(sample, mark, name)))
    above, body = _split_body(_without_margins(_rows(text, delimiter, name)), name)
    heading = _text_heading(above, body, delimiter) if header is not False else None
    if heading is None and (header or (header is None and _numbered_heading(body, name))):
        heading, body = body[0], body[1:]
        if not body:
            raise RatesimError(f"{name} has a header, but no numbers below it.")
    if row_labels is None:
        row_labels = _has_row_labels(body, heading, name)
    table = Table(np.empty(0), lines=[row.line for row in body])
    if row_labels:
        table.row_labels = [row.cells[0] for row in body]
        body = [Row(line, cells[1:]) for line, cells in body]
    if heading is not None:
        count = len(body[0].cells)
        if len(heading.cells) < count:
            raise RatesimError(
                f"{name}, line {heading.line}: {len(heading.cells)} labels for {count} columns."
            )
        table.column_labels = heading.cells[-count:]
        table.corner = heading.cells[0] if len(heading.cells) > count else ""
    for labels in (table.row_labels, table.column_labels):
        if labels and labels[-1].lower() in TOTALS:
            raise RatesimError(f"{name} ends with '{labels[-1]}', which is no unit: remove it.")
    table.values = _numbers(body, name, delimiter, decimal)
    return table


def _is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in NUMBERS.values())


def _is_value(cell: str) -> bool:
    return cell.lower() in MISSING or _is_number(cell)


def _is_comment(row: Row) -> bool:
    return row.cells[0].startswith(("#", "%")) and not SPREADSHEET_ERROR.fullmatch(row.cells[0])


def _rows(text: str, delimiter: str, name: str) -> list[Row]:
    """The lines that are not blank, cut into cells."""
    if delimiter == " ":
        text = "\n".join(line.replace("\t", " ").strip() for line in text.splitlines())
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise RatesimError(f"{name}, line {reader.line_num}: {error}.") from None
    return [row for row in rows if any(row.cells)]


def _fit(rows: list[Row]) -> tuple[int, ...]:
    """How well a delimiter does: the rows that it cuts into numbers, with a label or without."""
    sampled = [row.cells[:50] for row in rows if any(map(_is_number, row.cells[:50]))]
    words = [sum(not _is_value(cell) for cell in cells) for cells in sampled]
    cut = [len(cells) > 1 for cells in sampled]
    return sum(count <= 1 for count in words), words.count(0), any(cut)


def _without_margins(rows: list[Row]) -> list[Row]:
    """Drop empty columns at the left and right, as a table placed mid-sheet has."""
    used = [k for row in rows for k, cell in enumerate(row.cells) if cell]
    first, last = min(used, default=0), max(used, default=0)
    return [Row(line, cells[first : last + 1]) for line, cells in rows]


def _split_body(rows: list[Row], name: str) -> tuple[list[Row], list[Row]]:
    """The rows above the numbers, and the rows of numbers. Titles and footnotes are neither."""
    numeric = [row for row in rows if not _is_comment(row) and any(map(_is_number, row.cells))]
    if not numeric:
        raise RatesimError(f"{name} holds no numbers.")
    width = Counter(len(row.cells) for row in reversed(numeric)).most_common(1)[0][0]

    def is_data(row: Row) -> bool:
        if _is_comment(row):
            return False
        numbers = sum(map(_is_number, row.cells))
        words = sum(not _is_value(cell) for cell in row.cells)
        if len(row.cells) == width:
            stated_missing = words <= 1 and all(row.cells)
            return numbers > 0 or (stated_missing and width > 1)
        return numbers > words

    found = [k for k, row in enumerate(rows) if is_data(row)]
    # Notes above a header may hold numbers too: start below it, unless a full row comes first.
    for k, row in enumerate(rows[: found[-1]]):
        if len(row.cells) == width and all(map(_is_number, row.cells[1:] or row.cells)):
            break
        if len(row.cells) == width > 2 and not any(map(_is_value, row.cells[1:])):
            found = [index for index in found if index > k]
            break
    if not found:
        raise RatesimError(f"{name} holds no rows of numbers.")
    body = [row for row in rows[found[0] : found[-1] + 1] if not _is_comment(row)]
    for line, cells in body:
        if len(cells) != width:
            raise RatesimError(
                f"{name}, line {line} has {len(cells)} cells where other lines have {width}: "
                f"'{' '.join(cells)[:60]}'."
            )
    below = [row for row in rows[found[-1] + 1 :] if len(row.cells) == width]
    # A last row of empty cells, under labelled rows, is a unit and not a footnote.
    labels = {cell for row in rows[: found[0]] for cell in row.cells if cell}
    body += [row for row in below if row.cells[0] in labels and not any(row.cells[1:])]
    start = found[0]
    while start > 1 and len(rows[start - 1].cells) == width and not any(rows[start - 1].cells[1:]):
        if not any(rows[start - 1].cells[0] in row.cells[1:] for row in rows[: start - 1]):
            break
        start -= 1
    return rows[:start], rows[start : found[0]] + body


def _text_heading(above: list[Row], body: list[Row], delimiter: str) -> Row | None:
    """The row of column labels just above the numbers, if there is one."""
    width, column = len(body[0].cells), [row.cells[0] for row in body]
    # R writes no cell above the row labels. Without those, so short a row is a title.
    labelled = len(body) == width - 1 or _counts_up(column) or not any(map(_is_value, column))
    for row in reversed(above):
        if _is_comment(row) and delimiter == " ":
            continue
        cells = [row.cells[0].lstrip("#% "), *row.cells[1:]] if _is_comment(row) else row.cells
        if len(cells) in (width, width - labelled) and all(cells[1:]) and len(cells) > 1:
            return Row(row.line, cells)
    return None


def _counts_up(cells: list[str]) -> bool:
    """Whether cells read 0, 1, 2, ... or 1, 2, 3, ..., as the numbers of units do."""
    return len(cells) > 2 and any(
        cells == [str(first + k) for k in range(len(cells))] for first in (0, 1)
    )


def _numbered_heading(body: list[Row], name: str) -> bool:
    """Whether the first row of numbers is a header."""
    line, (corner, *rest) = body[0]
    column = [row.cells[0] for row in body[1:]]
    if not rest or not column:
        return False
    if not _is_number(corner) and sorted(rest) == sorted(column) and corner.lower() not in MISSING:
        return True
    # An empty corner marks a header, unless it is the first cell of an empty diagonal.
    numbered = all(cell.isdigit() for cell in rest) and len(set(rest)) == len(rest)
    filled = body[1].cells[1].lower() not in MISSING or _counts_up(rest)
    if corner == "" and ((numbered and filled) or not any(map(_is_value, column))):
        return True
    if _counts_up([corner, *rest]) or _counts_up(rest):
        raise RatesimError(
            f"{name}, line {line} counts {', '.join(rest[:3])}, ...: it could be labels or values. "
            "Say which with header=True or header=False."
        )
    return False


def _has_row_labels(body: list[Row], heading: Row | None, name: str) -> bool:
    column = [row.cells[0] for row in body]
    if heading is not None and (len(heading.cells) < len(body[0].cells) or not heading.cells[0]):
        return True
    if 2 * sum(not _is_value(cell) for cell in column) > len(column):
        return True
    if heading is not None and set(column) == set(heading.cells[1:]):
        return True
    if _counts_up(column):
        raise RatesimError(
            f"The first column of {name} counts {', '.join(column[:3])}, ...: it could be labels "
            "or values. Say which with row_labels=True or row_labels=False."
        )
    return False


def _numbers(body: list[Row], name: str, delimiter: str, decimal: str | None) -> np.ndarray:
    """Read every cell with one decimal mark: the only one that fits them all."""
    places = {
        cell: (line, k)
        for line, cells in reversed(body)
        for k, cell in enumerate(cells, 1)
        if cell.lower() not in MISSING
    }
    misfits = {
        mark: [cell for cell in places if not NUMBERS[mark].fullmatch(cell)]
        for mark in ([decimal] if decimal else NUMBERS)
    }
    mark = min(misfits, key=lambda mark: len(misfits[mark]))
    if misfits[mark]:
        cell = min(misfits[mark], key=places.__getitem__)
        raise RatesimError(
            f"{name}, line {places[cell][0]}, value {places[cell][1]}: '{cell}' is not a number"
            + (
                f" with the decimal mark '{mark}', which the others use."
                if _is_number(cell)
                else "."
            )
        )
    if decimal is None and not any(misfits.values()):
        # Semicolons are the sign of a locale in which 1.234 may be a whole number.
        doubtful = [cell for cell in places if "," in cell or (delimiter == ";" and "." in cell)]
        if doubtful:
            cell = min(doubtful, key=places.__getitem__)
            raise RatesimError(
                f"{name}, line {places[cell][0]}: '{cell}' could hold a decimal mark or a "
                "thousands separator. Give the decimal mark as decimal=',' or decimal='.'."
            )
    grouping = "'\u2019 \xa0\u202f" + ("," if mark == "." else ".")
    cleaning = str.maketrans(f"\u2212{mark}", "-.", grouping)
    values = {cell: float(cell.translate(cleaning)) for cell in places}
    return np.array([[values.get(cell, np.nan) for cell in cells] for _, cells in body])
