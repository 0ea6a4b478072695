"""Products with dense, sparse and convolutional weights in torch."""

import warnings
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from ratesim.backends.arrays import Multiplier
from ratesim.backends.torch import fourier
from ratesim.backends.torch.precision import without_tf32
from ratesim.description.wiring import Convolution, Sparse
from ratesim.plan.program import Side


def convolution(wiring: Convolution, weights: Tensor) -> Multiplier:
    kernel, stride, padding = weights.reshape(wiring.shape), wiring.stride, wiring.padding
    # The source rows and columns that a stride leaves over.
    spare = [
        (wiring.source[1 + n] + 2 * padding[n] - wiring.shape[2 + n]) % stride[n] for n in range(2)
    ]
    geometry = kernel, None, stride, padding

    def directly(values: Tensor, into: Side) -> Tensor:
        if into == "row":
            maps = values.reshape(-1, *wiring.source)
            return without_tf32(functional.conv2d, maps, *geometry).flatten(1)
        maps = values.reshape(-1, *wiring.target)
        return without_tf32(functional.conv_transpose2d, maps, *geometry, spare).flatten(1)

    def on_a_gpu(values: Tensor, into: Side) -> Tensor:
        if not torch.is_grad_enabled() and fourier.is_faster(wiring, len(values)):
            sums = fourier.convolved(wiring, kernel, values, into)
        else:
            sums = directly(values, into)
        # cuDNN may transform too, and rounding then gives terms of one sign a sum of the other.
        is_wrong = sums * (_sign(values) * _sign(weights[None])) < 0
        return torch.where(is_wrong, sums - sums.detach() if sums.requires_grad else 0.0, sums)

    return on_a_gpu if weights.is_cuda else directly


def _sign(rows: Tensor) -> Tensor:
    """1 or -1 for a row that has no value of the other sign, and else 0."""
    least, most = rows.detach().aminmax(dim=1, keepdim=True)
    return (least.sign() + most.sign()).sign()


def sparse_product(wiring: Sparse, weights: Tensor, compress: bool) -> Multiplier:
    ends = {
        side: torch.tensor(units, dtype=torch.int64, device=weights.device)
        for side, units in (("row", wiring.row_of), ("column", wiring.column_of))
    }
    sizes = {"row": wiring.rows, "column": wiring.columns}
    if wiring.is_crowded and weights.requires_grad:
        return dense_product(weights.new_zeros(wiring.shape).index_put((*ends.values(),), weights))

    @cache
    def compressed(into: Side, source: Side) -> Tensor:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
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


def dense_product(matrix: Tensor) -> Multiplier:
    oriented = {"row": matrix, "column": matrix.T}
    return lambda values, into: functional.linear(values, oriented[into])
