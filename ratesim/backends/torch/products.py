"""Products with dense, sparse and convolutional weights in torch."""

import platform
import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ratesim.backends.arrays import Multiplier
from ratesim.description.wiring import Convolution, Sparse
from ratesim.plan.program import Side

_POOL = 16  # steps whose weight gradient is taken in one product
_SMALLEST_POOLED = 1 << 14  # weights; below this, the bookkeeping costs more than it saves
_FEW_TRIALS = 64
_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise") and platform.machine() == "x86_64"


def convolution(wiring: Convolution, weights: Tensor) -> Multiplier:
    kernel, stride, padding = weights.reshape(wiring.shape), wiring.stride, wiring.padding
    # The source rows and columns that a stride leaves over.
    spare = [
        (wiring.source[1 + n] + 2 * padding[n] - wiring.shape[2 + n]) % stride[n] for n in range(2)
    ]

    def multiply(values: Tensor, into: Side) -> Tensor:
        if into == "row":
            maps = values.reshape(-1, *wiring.source)
            return functional.conv2d(maps, kernel, None, stride, padding).flatten(1)
        maps = values.reshape(-1, *wiring.target)
        return functional.conv_transpose2d(maps, kernel, None, stride, padding, spare).flatten(1)

    return multiply


def sparse_product(wiring: Sparse, weights: Tensor, compress: bool) -> Multiplier:
    ends = {
        side: torch.tensor(units, dtype=torch.int64, device=weights.device)
        for side, units in (("row", wiring.row_of), ("column", wiring.column_of))
    }
    sizes = {"row": wiring.rows, "column": wiring.columns}

    @cache
    def compressed(into: Side, source: Side) -> Tensor:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support")
            pairs, shape = torch.stack([ends[into], ends[source]]), (sizes[into], sizes[source])
            matrix = torch.sparse_coo_tensor(pairs, weights, shape, check_invariants=False)
            return matrix.to_sparse_csr()

    def multiply(values: Tensor, into: Side) -> Tensor:
        source: Side = "column" if into == "row" else "row"
        if torch.is_grad_enabled() or not compress or weights.device.type not in ("cpu", "cuda"):
            terms = values.index_select(1, ends[source]) * weights
            return values.new_zeros(len(values), sizes[into]).index_add(1, ends[into], terms)
        return (compressed(into, source) @ values.T.contiguous()).T

    return multiply


def dense_product(matrix: Tensor, pool_gradients: bool) -> Multiplier:
    """With `pool_gradients`, many steps share one product for the gradient of the weights.

    Plain autograd takes a thin product for each step, and adds up as many full-sized matrices.
    """
    oriented = {"row": matrix, "column": matrix.T}
    pooled = pool_gradients and matrix.requires_grad and matrix.numel() >= _SMALLEST_POOLED
    pools: dict[Side, tuple[list[Tensor], tuple[Tensor, ...]]] = {}

    def multiply(values: Tensor, into: Side) -> Tensor:
        if not pooled:
            return functional.linear(values, oriented[into])
        inputs, tickets = pools.get(into, ([], ()))
        # A first step from one initial state has a batch of 1, and still joins the pool.
        if len(inputs) == len(tickets) or len(values) not in (1, len(tickets[0])):
            inputs = []
            tickets = _WeightGradient.apply(oriented[into], inputs, len(values))
            pools[into] = inputs, tickets
        inputs.append(values.detach())
        ticket = _first(tickets[len(inputs) - 1], values.shape[0])
        return _PooledProduct.apply(values, oriented[into], ticket)

    return multiply


def _first(rows: Tensor, count: int) -> Tensor:
    """A slice costs a copy in the backward pass, even if it takes everything."""
    return rows if rows.shape[0] == count else rows[:count]


def _linear(values: Tensor, matrix: Tensor) -> Tensor:
    """values @ matrix.T. On AMD processors oneDNN is twice as fast as torch's default, MKL."""
    plain = values.is_cpu and values.dtype == torch.float32
    if not (plain and _HAS_ONEDNN) or torch.is_grad_enabled():
        return functional.linear(values, matrix)
    product = torch.ops.mkldnn._linear_pointwise
    if 1 < values.shape[0] <= _FEW_TRIALS and matrix.is_contiguous():
        # Its second argument should be the smaller. That one is very slow with unusual strides.
        return product(matrix, values.contiguous(), None, "none", [], "").T.contiguous()
    return product(values, matrix, None, "none", [], "")


class _WeightGradient(torch.autograd.Function):
    """Hands out tickets, which autograd brings back holding each step's output gradient."""

    @staticmethod
    def forward(context: Any, matrix: Tensor, inputs: list[Tensor], batch: int) -> Any:
        context.inputs = inputs
        context.set_materialize_grads(False)
        blank, shape = matrix.new_zeros(()), (batch, matrix.shape[0])
        return tuple(blank.expand(shape) for _ in range(_POOL))

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> Any:
        pairs = zip(gradients, context.inputs, strict=False)
        used = [(_first(g, values.shape[0]), values) for g, values in pairs if g is not None]
        if not used:
            return None, None, None
        outputs, inputs = (torch.cat(side) for side in zip(*used, strict=True))
        return _linear(outputs.T, inputs.T), None, None


class _PooledProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, matrix: Tensor, ticket: Tensor) -> Tensor:
        context.save_for_backward(values, matrix)
        return _linear(values, matrix)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        values, matrix = context.saved_tensors
        for_values = _linear(gradient, matrix.T) if context.needs_input_grad[0] else None
        if torch.is_grad_enabled():  # a second derivative needs this product in the graph
            return for_values, gradient.T @ values, None
        return for_values, None, gradient
