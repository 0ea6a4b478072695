"""Refuse a table whose numbers may be no weights: IDs, totals or a list of connections."""

import numpy as np

from ratesim.data.formats import SIDES, Table
from ratesim.data.tables import counts, nest
from ratesim.errors import RatesimError


@np.errstate(invalid="ignore")
def refuse_lookalikes(table: Table, name: str, header: bool | None, named: bool | None) -> None:
    """`header` and `named` are the user's word on each side's labels, which settles it."""
    values, down, across = table.values, table.row_labels or [], table.column_labels or []
    ends = {SIDES.get(label.lower()) for label in [*filter(None, [table.corner]), *across][:2]}
    if ends == {"pre", "post"} or (named is None and not down and _are_edges(values)):
        raise RatesimError(
            f"{name} looks like a list of connections. Read it with read_edges"
            + (", or give row_labels=False if it is a matrix." if ends != {"pre", "post"} else ".")
        )
    for label in down[-1:] + across[-1:]:
        if label.lower() in ("total", "totals", "sum", "grand total"):
            raise RatesimError(f"{name} ends with '{label}', which is no unit: remove it.")
    for part, option, is_open, lines in [
        ("row", "header", header is None and not across, values),
        ("column", "row_labels", named is None and not down, values.T),
    ]:
        if is_open and len(lines) > 1 and _starts_with_ids(lines, part == "row" and not down):
            start = ", ".join(f"{number:g}" for number in lines[0, :3])
            raise RatesimError(
                f"The first {part} of {name} reads {start}, ...: it could be labels or values. "
                f"Say which with {option}=True or {option}=False."
            )


def _starts_with_ids(lines: np.ndarray, may_have_corner: bool) -> bool:
    is_r = len(lines) > 3 and np.isnan(lines[0, -1]) and nest(lines[0, :-1], lines[1:, 0])
    if counts(lines[0]) or (may_have_corner and (is_r or counts(lines[0, 1:]))):
        return True
    is_framed = may_have_corner and nest(lines[0, 1:], lines[1:, 0])
    corner = int(is_framed or (may_have_corner and not lines[0, 0] > 0))
    first, rest = lines[0, corner:], lines[1:, corner:]
    if len(first) < 2 or len({*first}) < len(first) or not ((first > 0) & (first % 1 == 0)).all():
        return False
    has_fractions = (rest % 1 > 0).any()
    if is_framed:  # as is any symmetric matrix
        fits = has_fractions or not np.array_equal(rest, rest.T, True)
    elif corner:
        fits = np.isnan(lines[0, 0]) and np.isfinite(rest[0, 0])
    else:
        fits = len(first) == len(rest) or (has_fractions and lines.shape != (3, 3))
    is_apart = bool(first.min() >= 100) and not (rest >= first.min()).any()
    if len(first) < 9:
        return any([fits, is_apart]) if len(first) > 2 else all([fits, is_apart])
    has_repeats = np.median([len(np.unique(line)) for line in rest]) < 0.7 * len(first)
    return any([fits, is_apart, has_fractions, has_repeats, (np.diff(first) > 0).all()])


def _are_edges(values: np.ndarray) -> bool:
    """Whether a long, narrow table starts with distinct pairs of whole numbers that recur."""
    ends, (length, width) = values[:, :2], values.shape
    if not (2 <= width <= 4 and length > max(3, width) and (np.abs(ends).round() == ends).all()):
        return False
    listed = ends if width == 2 else ends[values[:, 2:].any(axis=1)]
    return (
        2 < len(np.unique(ends)) <= 1.5 * length and len(np.unique(listed, axis=0)) > 0.75 * length
    )
