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
_GROUPING = {".": ",'\u2019 \xa0\u202f", ",": ".'\u2019 \xa0\u202f"}  # by decimal mark
_NUMBER = r"[-+\u2212]?(((\d+|[1-9]\d?\d?([%s]\d{3})+)(\%s\d*)?|\%s\d+)(e[-+]?\d+)?|inf(inity)?)"
_NUMBERS = {mark: re.compile(_NUMBER % (by, mark, mark), re.I) for mark, by in _GROUPING.items()}
_END = "\x01"  # closes each line, since pandas pads short ones


@dataclass
class Cells:
    """Row k is line k + 1 of the file `name`. It has `widths[k]` cells, and blanks after them."""

    name: str
    text: np.ndarray
    kind: np.ndarray
    widths: np.ndarray
    is_comment: np.ndarray
    delimiter: str

    def numbers(self, rows: np.ndarray, columns: np.ndarray, decimal: str | None) -> np.ndarray:
        """A block of cells, with the one decimal mark that fits them all. Missing ones are NaN."""
        if decimal not in (None, *_NUMBERS):
            raise RatesimError(f"decimal must be '.' or ','; got {decimal!r}.")
        block = np.where(self.kind[rows][:, columns] < NUMBER, "nan", self.text[rows][:, columns])
        codes, found = pd.factorize(block.ravel())
        marks = [decimal] if decimal else [*_NUMBERS]
        odd = {m: [c for c in found if c != "nan" and not _NUMBERS[m].fullmatch(c)] for m in marks}
        mark = min(marks, key=lambda mark: len(odd[mark]))
        problem = "is not a number"
        if not decimal and not any(odd.values()):  # where ; delimits, 1.234 may be a whole number
            odd[mark] = [c for c in found if "," in c or (self.delimiter == ";" and "." in c)]
            problem = "could hold a decimal mark or a thousands separator. Give decimal=',' or '.'"
        elif odd[mark] and _kind(odd[mark][0]) == NUMBER:
            problem += f" with the decimal mark '{mark}'"
        elif len(columns) > 1:
            problem += ". Labels need header=True or row_labels=True, and a list needs read_edges"
        for cell in odd[mark][:1]:
            row, column = np.argwhere(block == cell)[0]
            value = f", value {column + 1}" * (len(columns) > 1)
            raise RatesimError(f"{self.name}, line {rows[row] + 1}{value}: '{cell}' {problem}.")
        plain = str.maketrans(f"\u2212{mark}", "-.", _GROUPING[mark])
        return np.array([float(c.translate(plain)) for c in found])[codes].reshape(block.shape)


def from_sheet(sheet: pd.DataFrame, name: str, delimiter: str = "") -> Cells:
    """Each distinct cell is judged once. Names that look the same are the same, as first spelt."""
    codes, found = pd.factorize(sheet.fillna("").to_numpy(object).ravel())
    codes = codes.reshape(sheet.shape)
    spelt: dict[str, str] = {}
    texts = [str(cell).replace(delimiter + _END, "").strip(_END).strip() for cell in found]
    texts = [spelt.setdefault(normalize("NFC", t).replace("\xa0", " "), t) for t in texts]
    kind = np.array([_kind(cell) for cell in texts], np.int8)[codes]
    first = codes[np.arange(len(codes)), (kind != BLANK).argmax(axis=1)]
    is_comment = np.array([bool(_COMMENT.match(cell)) for cell in texts])[first]
    widths = (np.cumsum((found == _END)[codes], axis=1) == 0).sum(axis=1)
    return Cells(name, np.array(texts, object)[codes], kind, widths, is_comment, delimiter)


def _most_numbers(lines: list[str], delimiter: str) -> tuple[int, bool, int]:
    """Commas and spaces also occur within cells, so the others win a tie."""
    cells = delimiter.join(lines).replace(",\t", ", ").split(delimiter)
    kinds = [_kind(cell.strip(' "')) for cell in cells if any(map(str.isdigit, cell))]
    is_rare = delimiter not in ", " and len(cells) > len(lines)
    return kinds.count(NUMBER), is_rare, -kinds.count(WORD)


def from_text(text: str, name: str, delimiter: Any = None, fit: Any = _most_numbers) -> Cells:
    """Without a `delimiter`, it is the first with the best `fit` to the last lines."""
    lines = [line.replace('"', "") if line[:1] in "#%" else line for line in text.split("\n")]
    if delimiter is None:
        sample = [line[:2000] for line in lines if line.strip(" \t;,|")[:1] not in "#%"][-40:]
        delimiter = max("\t;,| ", key=lambda mark: fit(sample, mark))
    if not isinstance(delimiter, str) or len(delimiter) != 1:
        raise RatesimError(f"delimiter must be one character; got {delimiter!r}.")
    if delimiter == " ":
        lines = [line.replace("\t", " ").strip() for line in lines]
        lines = [line[:80] if line[:1] in "#%" else line for line in lines]  # all get its width
    stream = io.StringIO("".join(f"{line}{delimiter}{_END}\n" for line in lines))
    names = range(max(line.count(delimiter) for line in lines) + 2)
    try:
        sheet = pd.read_csv(
            stream, sep=delimiter, names=names, dtype=object, na_filter=False, skipinitialspace=True
        )
    except ValueError as error:
        raise RatesimError(f"Cannot read {name}: {str(error).strip()}.") from None
    return from_sheet(sheet, name, delimiter)


def _kind(cell: str) -> int:
    if _NUMBERS["."].fullmatch(cell) or _NUMBERS[","].fullmatch(cell):
        return NUMBER
    return BLANK if not cell else MISSING if cell.lower() in _MISSING else WORD
