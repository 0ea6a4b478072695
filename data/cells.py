"""The cells of delimited text or of a sheet, and the numbers that they spell."""

import io
import re
from dataclasses import dataclass
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from ratesim.errors import RatesimError

BLANK, MISSING, NUMBER, WORD = range(4)
_MISSING = {"na", "n/a", "nan", "#n/a", "null", "none", "-"}
_COMMENT = re.compile(r"%|#(?!N/A$|[A-Z/0]+[!?]$)")  # but not a spreadsheet's #DIV/0!
_GROUPING = "'\u2019 \xa0\u202f"
_NUMBERS = {
    point: re.compile(
        rf"[-+\u2212]?(?:(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group}{_GROUPING}]\d{{3}})+)"
        rf"(?:[{point}]\d*)?|[{point}]\d+)(?:e[-+]?\d+)?|inf|infinity)",
        re.IGNORECASE,
    )
    for point, group in (".,", ",.")
}
_END = "\x01"  # closes each line, since pandas pads short ones


@dataclass
class Cells:
    """Row k is line k + 1 of the file `name`. It has `widths[k]` cells, and blanks after them."""

    name: str
    text: np.ndarray
    kind: np.ndarray
    widths: np.ndarray
    is_comment: np.ndarray
    delimiter: str = ""

    def numbers(self, rows: np.ndarray, columns: np.ndarray, decimal: str | None) -> np.ndarray:
        """A block of cells, with the one decimal mark that fits them all. Missing ones are NaN."""
        if decimal not in (None, *_NUMBERS):
            raise RatesimError(f"decimal must be '.' or ','; got {decimal!r}.")
        block = np.ix_(rows, columns)
        given = self.text[block]
        given[self.kind[block] < NUMBER] = None
        codes, found = pd.factorize(given.ravel())

        def place(cell: str) -> str:
            row, column = np.argwhere(given == cell)[0]
            value = f", value {column + 1}" * (len(columns) > 1)
            return f"{self.name}, line {rows[row] + 1}{value}: '{cell}'"

        marks = [decimal] if decimal else [*_NUMBERS]
        misfits = {m: [cell for cell in found if not _NUMBERS[m].fullmatch(cell)] for m in marks}
        mark = min(marks, key=lambda mark: len(misfits[mark]))
        for cell in misfits[mark][:1]:
            problem = f" with the decimal mark '{mark}'" * (_kind(cell) == NUMBER)
            may_be_label = len(columns) > 1 and cell in self.text[rows[0]]
            hint = " If that line holds labels, give header=True." * may_be_label
            raise RatesimError(f"{place(cell)} is not a number{problem}.{hint}")
        if not decimal and not any(misfits.values()):
            # Semicolons are the sign of a locale in which 1.234 may be a whole number.
            for cell in (c for c in found if "," in c or (self.delimiter == ";" and "." in c)):
                raise RatesimError(
                    f"{place(cell)} could hold a decimal mark or a thousands separator. Give the "
                    "decimal mark as decimal=',' or decimal='.'."
                )
        plain = str.maketrans(f"\u2212{mark}", "-.", _GROUPING + ("," if mark == "." else "."))
        values = np.array([*(float(cell.translate(plain)) for cell in found), np.nan])
        return values[codes].reshape(len(rows), len(columns))


def from_sheet(sheet: pd.DataFrame, name: str, delimiter: str = "") -> Cells:
    """Each distinct cell is judged once."""
    codes, found = pd.factorize(sheet.fillna("").to_numpy(object).ravel())
    codes = codes.reshape(sheet.shape)
    ends = np.isin(codes, np.flatnonzero(found == _END))
    texts = [str(cell).replace(delimiter + _END, "").strip(_END).strip() for cell in found]
    if not all(map(str.isascii, texts)):  # names that look the same are the same, as first spelt
        spelt: dict[str, str] = {}
        texts = [spelt.setdefault(normalize("NFC", t).replace("\xa0", " "), t) for t in texts]
    kind = np.array([_kind(cell) for cell in texts], np.int8)[codes]
    if not kind.any():
        raise RatesimError(f"{name} holds no numbers.")
    first = codes[np.arange(len(codes)), (kind != BLANK).argmax(axis=1)]
    is_comment = np.array([bool(_COMMENT.match(cell)) for cell in texts])[first]
    widths = np.where(ends.any(axis=1), ends.argmax(axis=1), sheet.shape[1])
    return Cells(name, np.array(texts, object)[codes], kind, widths, is_comment, delimiter)


def from_text(content: bytes, name: str, encoding: str, delimiter: Any, fit: Any) -> Cells:
    """Without a `delimiter`, it is the first with the best `fit(cells)` on the last lines."""
    try:
        lines = io.TextIOWrapper(io.BytesIO(content), encoding).read().rstrip("\n").split("\n")
        if "\0" in lines[0]:
            raise UnicodeError("it is binary, or UTF-16")
    except (UnicodeError, LookupError) as error:
        raise RatesimError(
            f"{name} is not text in the encoding '{encoding}' ({error}). Save it as UTF-8, or "
            "give its encoding, such as encoding='cp1252' or encoding='utf-16'."
        ) from None
    if delimiter is None:
        sample = [line[:2000] for line in lines if line.strip(" \t;,|")][-40:]
        sample = [
            re.sub(r'"[^"]*"', lambda m: "0" if _kind(m[0][1:-1]) == NUMBER else "x", line).replace(
                '"', ""
            )
            for line in sample
        ]
        delimiter = max("\t;,| ", key=lambda mark: fit(_cut(sample, name, mark)))
    if not isinstance(delimiter, str) or len(delimiter) != 1:
        raise RatesimError(f"delimiter must be one character; got {delimiter!r}.")
    return _cut(lines, name, delimiter)


def _cut(lines: list[str], name: str, delimiter: str) -> Cells:
    if delimiter == " ":
        lines = [line.replace("\t", " ").strip() for line in lines]
    # Every row gets as many cells as the longest, so a long comment is cut short.
    lines = [
        line.replace('"', "")[: 80 if delimiter == " " else None] if line[:1] in "#%" else line
        for line in lines
    ]
    try:
        sheet = pd.read_csv(
            io.StringIO("".join(f"{line}{delimiter}{_END}\n" for line in lines)),
            sep=delimiter,
            names=range(max((line.count(delimiter) for line in lines), default=0) + 2),
            dtype=object,
            na_filter=False,
            skipinitialspace=True,
        )
    except ValueError as error:
        raise RatesimError(f"Cannot read {name}: {str(error).strip()}.") from None
    return from_sheet(sheet, name, delimiter)


def _kind(cell: str) -> int:
    if _NUMBERS["."].fullmatch(cell) or _NUMBERS[","].fullmatch(cell):
        return NUMBER
    return BLANK if not cell else MISSING if cell.lower() in _MISSING else WORD
