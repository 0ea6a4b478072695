"""A wiring with its weights, and the forms in which users give one."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
import xarray as xr

from ratesim.description.subgroup import Subgroup
from ratesim.description.wiring import KERNEL_DIMS, AnyWiring, Dense, Shared, Sparse
from ratesim.errors import RatesimError
from ratesim.units import Unit, split_unit, with_unit


@dataclass(frozen=True, eq=False)
class Connection:
    wiring: AnyWiring
    weights: np.ndarray  # flat

    @property
    def is_matrix(self) -> bool:
        """Whether each synapse has a weight of its own."""
        return isinstance(self.wiring, Dense | Sparse)

    def as_given(self) -> Any:
        """A view of the weights as a [post, pre] array, a sparse matrix, a kernel or factors."""
        if isinstance(self.wiring, Sparse):
            return self.wiring.matrix(self.weights)
        return self.wiring.expand(self.weights)


@dataclass(frozen=True)
class Site:
    """What a rule needs to know of the synapses that it wires."""

    name: str
    pre: Subgroup
    post: Subgroup
    unit: Unit

    def own_column(self, rows: np.ndarray) -> np.ndarray:
        """The column at which each row's unit would be its own source, or -1."""
        if self.pre.population is not self.post.population:
            return np.full(len(rows), -1)
        return self._own_columns[rows]

    @cached_property
    def _own_columns(self) -> np.ndarray:
        columns = np.full(self.pre.population.size, -1)
        columns[self.pre.span] = np.arange(self.pre.size)
        return columns[self.post.span]

    def check_shape(self, shape: tuple[int, ...], what: str) -> None:
        needed = (self.post.size, self.pre.size)
        if shape != needed:
            hint = " It looks transposed: try .T." if shape == needed[::-1] else ""
            raise RatesimError(
                f"{what} has shape {shape}, but must be indexed [post, pre], with shape {needed} "
                f"from '{self.pre!r}' to '{self.post!r}'.{hint}"
            )


class Rule:
    """A recipe for a connection."""

    is_random = True

    @property
    def needs_seed(self) -> bool:
        return self.is_random or hasattr(getattr(self, "weight", None), "rvs")

    def wire(self, site: Site, rng: np.random.Generator) -> Connection:
        raise NotImplementedError


def from_matrix(numbers: Any, site: Site) -> Connection:
    """Copy a number, an array or a sparse matrix. Explicit zeros of the last stay synapses."""
    shape = (site.post.size, site.pre.size)
    if numbers.ndim:
        site.check_shape(numbers.shape, f"'{site.name}.w'")
    if not scipy.sparse.issparse(numbers):
        return Connection(Dense(*shape), np.full(shape, numbers, np.float64).ravel())
    matrix = scipy.sparse.csr_array(numbers, dtype=np.float64, copy=True)
    matrix.sum_duplicates()
    columns = matrix.indices.astype(np.int32, copy=False)
    return Connection(Sparse(*shape, matrix.indptr.astype(np.int64), columns), matrix.data)


def refilled(wiring: AnyWiring | None, numbers: Any, site: Site) -> Connection:
    """New weights from numbers. They keep the present wiring if they fit it."""
    if wiring is None or scipy.sparse.issparse(numbers):
        return from_matrix(numbers, site)
    if numbers.ndim == 0:
        return Connection(wiring, np.full(wiring.size, numbers, np.float64))
    if isinstance(wiring, Shared):
        if wiring.shape not in (numbers.shape, (1, 1, *numbers.shape)):
            held = "a kernel of" if len(wiring.shape) > 2 else f"{wiring}, in the shape"
            raise RatesimError(f"'{site.name}.w' is {held} {wiring.shape}, not {numbers.shape}.")
        return Connection(wiring, np.array(numbers, np.float64).ravel())
    if isinstance(wiring, Sparse) and numbers.shape == wiring.shape:
        kept = wiring.flatten(numbers).astype(np.float64)
        if np.count_nonzero(kept) == np.count_nonzero(numbers):
            return Connection(wiring, kept)
    return from_matrix(numbers, site)


def kernel_in_order(value: Any) -> Any:
    is_named = isinstance(value, xr.DataArray) and set(value.dims) <= set(KERNEL_DIMS)
    return value.transpose(*KERNEL_DIMS, missing_dims="ignore") if is_named else value


def without_masked(value: Any) -> Any:
    """Masked weights as a sparse matrix, in which they are absent."""
    matrix, unit = split_unit(value)
    if not (np.ma.is_masked(matrix) and matrix.ndim == 2):
        return value
    kept = ~np.ma.getmaskarray(matrix)
    numbers, unit = (matrix.data[kept], unit) if unit else split_unit(matrix.data[kept].tolist())
    sparse = scipy.sparse.coo_array((numbers, np.nonzero(kept)), matrix.shape)
    return with_unit(sparse, unit) if unit else sparse


def refuse_repeats(value: Any, what: str) -> None:
    """SciPy adds up the entries of one pair, which is right only for a factor of a sum."""
    matrix = getattr(value, "magnitude", value)
    if scipy.sparse.issparse(matrix) and not getattr(matrix, "has_canonical_format", True):
        merged = matrix.tocsr(copy=True)
        merged.sum_duplicates()
        if merged.nnz < matrix.nnz:
            raise RatesimError(
                f"{what} lists a pair of units more than once, but a projection has one synapse "
                "for each pair. Put the repeated entries in a second Synapses."
            )


def per_synapse(numbers: Any, wiring: AnyWiring) -> np.ndarray:
    """A number or a [post, pre] value, flat in the wiring's order. A number stays one."""
    if not scipy.sparse.issparse(numbers):
        return wiring.flatten(numbers) if numbers.ndim else numbers.reshape(1)
    if isinstance(wiring, Sparse) and wiring.size:
        return np.asarray(scipy.sparse.csr_array(numbers)[wiring.row_of, wiring.column_of])
    return wiring.flatten(numbers.toarray())
