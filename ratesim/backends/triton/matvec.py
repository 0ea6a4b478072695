"""A large matrix times one vector, which takes as long as reading the matrix does."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

_ROWS, _COLUMNS = tl.constexpr(2), tl.constexpr(1024)  # that a program reads at once


def product(weights: Tensor, values: Tensor, upwards: bool) -> Tensor:
    """Both are one contiguous row, and the matrix has its rows one after another."""
    rows, columns = weights.numel() // values.numel(), values.numel()
    sums, programs = values.new_empty(1, rows), -(-rows // _ROWS.value)
    with torch.cuda.device_of(sums):
        _product[programs,](weights, values, sums, rows, columns, (programs - 1) * upwards)
    return sums


@triton.jit(do_not_specialize=["rows", "first"])
def _product(
    weights: tensor, values: tensor, sums: tensor, rows: int, columns: int, first: int
) -> None:
    row = tl.abs(tl.program_id(0) - first).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    terms = tl.zeros((_ROWS, _COLUMNS), sums.dtype.element_ty)
    for corner in range(0, columns, _COLUMNS):
        column = corner + tl.arange(0, _COLUMNS)[None, :]
        exists = (row[:, None] < rows) & (column < columns)
        own = tl.load(weights + row[:, None] * columns + column, exists, 0.0)
        terms += own * tl.load(values + column, column < columns, 0.0)
    tl.store(sums + row, tl.sum(terms, 1), row < rows)
