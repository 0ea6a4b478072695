"""A wiring with its weights, and the forms in which users give one."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from ratesim.description.population import Subgroup
from ratesim.errors import RatesimError
from ratesim.units import Unit
from ratesim.wiring import Dense, Sparse, Wiring


@dataclass(frozen=True, eq=False)
class Connection:
    wiring: Wiring
    weights: np.ndarray  # flat

    def as_given(self) -> Any:
        """A view of the weights as a [post, pre] array, a sparse matrix or a kernel."""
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
        """The column at which each row's unit would be its own source. It may lie outside."""
        if self.pre.population is not self.post.population:
            return np.full(len(rows), -1)
        return rows + self.post.span.start - self.pre.span.start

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


def per_synapse(numbers: Any, wiring: Wiring) -> np.ndarray:
    """A number or a [post, pre] value, flat in the wiring's order. A number stays one."""
    if not scipy.sparse.issparse(numbers):
        return wiring.flatten(numbers) if numbers.ndim else numbers.reshape(1)
    if isinstance(wiring, Sparse) and wiring.size:
        return np.asarray(scipy.sparse.csr_array(numbers)[wiring.row_of, wiring.column_of])
    return wiring.flatten(numbers.toarray())
