"""``Synapses(mask=)``: the pairs that may have a synapse, whatever the weights are set to."""

from typing import Any

import numpy as np
import scipy.sparse

from ratesim.description.connection import Connection, Site, from_matrix
from ratesim.description.wiring import Dense, Sparse
from ratesim.errors import RatesimError
from ratesim.units import as_numbers, split_unit


def read_mask(mask: Any, site: Site) -> Sparse:
    what = f"The mask of '{site.name}'"
    magnitude, unit = split_unit(mask)
    numbers = as_numbers(magnitude, what)
    site.check_shape(numbers.shape, what)
    matrix = scipy.sparse.csr_array(numbers, copy=True)
    matrix.eliminate_zeros()
    if unit is not None or (matrix.data != 1).any():
        raise RatesimError(f"{what} must be boolean. Compare it, as in mask > 0.")
    wiring = from_matrix(matrix, site).wiring
    assert isinstance(wiring, Sparse)
    return wiring


def masked(connection: Connection, mask: Sparse, site: Site) -> Connection:
    wiring, weights = connection.wiring, connection.weights
    if isinstance(wiring, Dense):
        return Connection(mask, mask.flatten(wiring.expand(weights)))
    if not isinstance(wiring, Sparse):
        raise RatesimError(
            f"'{site.name}' shares its weights between synapses, so it cannot have a mask. Give "
            "it a matrix, or join subgroups."
        )
    if wiring is mask or (kept := np.isin(_places(wiring), _places(mask))).all():
        return connection
    starts = np.searchsorted(np.flatnonzero(kept), wiring.row_starts)
    return Connection(
        Sparse(mask.rows, mask.columns, starts, wiring.column_of[kept]), weights[kept]
    )


def _places(wiring: Sparse) -> np.ndarray:
    return wiring.row_of.astype(np.int64) * wiring.columns + wiring.column_of
