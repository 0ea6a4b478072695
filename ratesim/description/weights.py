"""Where one projection's weights are kept: as given, or as a rule and what it drew."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ratesim.description.connection import Connection, Rule, Site, from_matrix
from ratesim.description.sealed import seal, unseal
from ratesim.description.wiring import Sparse
from ratesim.errors import RatesimError


@dataclass
class Weights:
    rule: Rule | None = None
    _drawn: dict[int | None, Connection] = field(default_factory=dict)  # by seed; None if given
    _lent: dict[Connection, Any] = field(default_factory=dict)

    @classmethod
    def given(cls, connection: Connection) -> "Weights":
        return cls(None, {None: connection})

    def replace(self, source: Rule | Connection) -> None:
        self._lent = {own: lent for own, lent in self._lent.items() if own is source}
        if isinstance(source, Rule):
            self.rule, self._drawn = source, {}
        else:
            self.rule, self._drawn = None, {None: source}

    def is_wired(self, seed: int | None) -> bool:
        return seed is not None if self.rule else bool(self._drawn)

    def connection(
        self, site: Site, seed: int | None, admit: Callable[[Connection], Connection]
    ) -> Connection:
        """`admit` checks a new draw, and normalises it."""
        if not self.is_wired(seed):
            raise RatesimError(
                f"'{site.name}' is wired at random from its network's seed. Put it in a Network "
                "before using its weights."
            )
        key = seed if self.rule else None
        if self.rule and key not in self._drawn:
            digest = hashlib.sha256(f"{seed} {site.name}".encode()).digest()
            rng = np.random.default_rng(int.from_bytes(digest))
            self._drawn[key] = admit(self.rule.wire(site, rng))
        connection = self._drawn[key]
        if self._lent.get(connection) is not None and _is_rewired(
            connection, self._lent[connection]
        ):
            matrix = self._lent.pop(connection)
            matrix.sum_duplicates()
            connection = self._drawn[key] = from_matrix(matrix, site)
            matrix.data, self._lent[connection] = connection.weights, matrix
        if connection not in self._lent:
            seal(connection.weights)
        return connection

    def lend(self, connection: Connection) -> Any:
        """The weights for a user to read or edit in place. Edits of a sparse pattern count too."""
        unseal(connection.weights)
        if not isinstance(connection.wiring, Sparse):
            self._lent[connection] = None
            return connection.as_given()
        if connection not in self._lent:
            matrix = self._lent[connection] = connection.as_given()
            matrix.data = connection.weights
            # Copies of the network share the wiring, so the user gets indices of their own.
            matrix.indices, matrix.indptr = matrix.indices.copy(), matrix.indptr.copy()
        return self._lent[connection]


def _is_rewired(connection: Connection, matrix: Any) -> bool:
    wiring = connection.wiring
    assert isinstance(wiring, Sparse)
    return not (
        matrix.data is connection.weights
        and np.array_equal(matrix.indptr, wiring.row_starts)
        and np.array_equal(matrix.indices, wiring.column_of)
    )
