"""A matrix with one weight throughout, as for global inhibition: one sum serves every unit.

Its diagonal may have another weight, or no synapses.
"""

from typing import Any, NamedTuple

import numpy as np

from ratesim.backends.cpu.operators.maths import absolute, relu
from ratesim.backends.cpu.operators.vectors import add_up
from ratesim.backends.cpu.runtime.primitives import (
    ELEMENTS,
    OBSERVED,
    array,
    arrays_are_distinct,
    compiled,
    inlined,
    pointer,
)
from ratesim.backends.cpu.runtime.team import share
from ratesim.description.wiring import Dense, Sparse

_FEWEST = 1 << 10  # synapses


class Uniform(NamedTuple):
    weight: float
    own: float  # on the diagonal
    cost: float  # in multiply-adds of a matrix product
    is_direct: bool = True


def as_uniform(wiring: Dense | Sparse, weights: np.ndarray) -> Uniform | None:
    if wiring.size < _FEWEST or weights[1] != weights[2]:
        return None
    rows, columns, weight = wiring.rows, wiring.columns, weights[1]
    others, own = weights[: 1 if weights.strides == (0,) else None], weight
    if wiring.size < rows * columns:
        assert isinstance(wiring, Sparse)
        is_square = rows == columns and wiring.size == rows * (rows - 1)
        if not is_square or (wiring.row_of == wiring.column_of).any():
            return None
        own = 0
    elif rows == columns and (own := weights[0]) != weight:
        others = weights[1:].reshape(rows - 1, rows + 1)[:, :-1]
        if (weights[:: rows + 1] != own).any():
            return None
    is_uniform = others.min() == weight == others.max()
    return Uniform(weight, own, 10.0 * (rows + columns)) if is_uniform else None


@compiled
def uniform_product(a: Any, run: Any, zero: Any) -> None:
    """As for any matrix, then columns, the weight and the diagonal's, and scratch for the terms."""
    first, last = share(a[8], run)
    for b in range(run[ELEMENTS]):
        for part in range(0 if a[9] else 1, 3 if a[10] and run[OBSERVED] else 1):
            sums, source = array(a, 2 + 2 * part, b, zero), array(a, 0, b, zero)
            _fill(sums, source, pointer(a[13], zero), a, part, first, last)


@inlined
def _part(term: Any, part: int) -> Any:
    return term if part == 0 else relu(term) if part == 1 else type(term)(0) - relu(-term)


@compiled
def _fill(sums: Any, source: Any, terms: Any, a: Any, part: int, first: int, last: int) -> None:
    arrays_are_distinct()
    zero = type(source[0])(0)
    columns, weight, own = a[11], pointer(a[12], zero)[0], pointer(a[12], zero)[1]
    for k in range(columns):
        terms[k] = _part(weight * source[k], part)
    whole = add_up(terms, columns, zero)
    if own == weight:
        for k in range(first, last):
            sums[k] = whole
        return
    for k in range(first, last):
        sums[k] = whole - terms[k] + _part(own * source[k], part)
    if not _any_outweighs(terms, first, last, whole):
        return
    gross = zero
    for k in range(columns):
        gross += absolute(terms[k])
    for k in range(first, last):  # the others' sum has lost its digits to this term
        term = terms[k]
        if term - term != 0 or absolute(term + term) > gross:
            terms[k] = _part(own * source[k], part) if own else zero
            sums[k] = add_up(terms, columns, zero)
            terms[k] = term


@inlined
def _any_outweighs(terms: Any, first: int, last: int, whole: Any) -> bool:
    found = False
    for k in range(first, last):
        found |= not absolute(whole - terms[k]) >= absolute(terms[k]) * type(whole)(2.0**-6)
    return found
