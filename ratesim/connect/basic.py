"""Rules that need only the units' numbers."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from ratesim.connect.pairs import BLOCK, Pairs, as_sparse, draw_weights
from ratesim.description.connection import Connection, Rule, Site
from ratesim.description.wiring import Dense, Sparse
from ratesim.errors import RatesimError
from ratesim.units import Table, magnitude_in, with_unit


@dataclass(frozen=True)
class random(Rule):
    """Join each pair with probability `p`."""

    p: float
    weight: Any = 1.0
    self_connections: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.p, Real) or not 0 <= self.p <= 1:
            raise RatesimError(f"connect.random needs a probability from 0 to 1, not {self.p!r}.")

    def wire(self, site: Site, rng: np.random.Generator) -> Connection:
        wiring = as_sparse(self._pairs(site, rng), site, self.self_connections)
        return Connection(wiring, draw_weights(self.weight, wiring.size, site, rng))

    def _pairs(self, site: Site, rng: np.random.Generator) -> Pairs:
        """Jump from one synapse to the next, since the gaps between them are geometric."""
        total, last = site.post.size * site.pre.size, -1
        while self.p and last < total - 1:
            expected = int(1.1 * self.p * (total - last)) + 16
            gaps = np.minimum(rng.geometric(self.p, min(expected, BLOCK)), total + 1)
            positions = last + np.cumsum(gaps)
            last = positions[-1]
            yield np.divmod(positions[positions < total], site.pre.size)


@dataclass(frozen=True)
class one_to_one(Rule):
    """Join unit k to unit k. `weight` may have one value per unit."""

    weight: Any = 1.0
    is_random = False

    def wire(self, site: Site, rng: np.random.Generator) -> Connection:
        size = site.pre.size
        if size != site.post.size:
            raise RatesimError(
                f"'{site.name}' is one to one, but joins {size} units to {site.post.size}."
            )
        wiring = Sparse(size, size, np.arange(size + 1), np.arange(size, dtype=np.int32))
        what, weight = f"The weight of '{site.name}'", self.weight
        if isinstance(weight, Table) or {*getattr(weight, "dims", ())} & {*site.pre.layout.dims}:
            ends = [end.layout for end in (site.post, site.pre) if end.layout.labels]
            weight = (ends or [site.pre.layout])[-1].fixed_value(weight, what)
        if np.shape(weight) == site.pre.shape:
            weight = with_unit(magnitude_in(weight, site.unit, what).ravel(), site.unit)
        return Connection(wiring, draw_weights(weight, size, site, rng))


@dataclass(frozen=True)
class all_to_all(Rule):
    """Join every pair."""

    weight: Any = 1.0
    self_connections: bool = True
    is_random = False

    def wire(self, site: Site, rng: np.random.Generator) -> Connection:
        if not self.self_connections:
            return random(1.0, self.weight, self_connections=False).wire(site, rng)
        wiring = Dense(site.post.size, site.pre.size)
        return Connection(wiring, draw_weights(self.weight, wiring.size, site, rng))


@dataclass(frozen=True)
class fixed_in_degree(Rule):
    """Give every receiving unit exactly `k` different sources."""

    k: int
    weight: Any = 1.0
    self_connections: bool = True

    def wire(self, site: Site, rng: np.random.Generator) -> Connection:
        wiring = as_sparse(self._pairs(site, rng), site)
        return Connection(wiring, draw_weights(self.weight, wiring.size, site, rng))

    def _pairs(self, site: Site, rng: np.random.Generator) -> Pairs:
        own = site.own_column(np.arange(site.post.size))
        barred = (own >= 0) & (not self.self_connections)
        choices = site.pre.size - barred
        if not isinstance(self.k, Integral) or not 0 <= self.k <= choices.min():
            raise RatesimError(
                f"The in-degree of '{site.name}' must be an integer from 0 to {choices.min()}, "
                f"not {self.k!r}."
            )
        height = max(1, BLOCK // (4 * self.k + 1))
        for start in range(0, site.post.size, height):
            rows = np.arange(start, min(start + height, site.post.size))
            columns = self._distinct(choices[rows, None], rng)
            columns += barred[rows, None] & (columns >= own[rows, None])
            yield np.repeat(rows, self.k), columns.ravel()

    def _distinct(self, choices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For each row, k different sorted integers below its number of choices."""
        if 4 * self.k > choices.max():
            keys = rng.random((len(choices), choices.max()))
            keys[np.arange(choices.max()) >= choices] = 2
            return np.sort(np.argsort(keys)[:, : self.k])
        columns = np.sort(rng.integers(choices, size=(len(choices), self.k)))
        while True:
            rows, places = np.nonzero(columns[:, 1:] == columns[:, :-1])
            if not len(rows):
                return columns
            columns[rows, places] = rng.integers(choices[rows, 0])
            columns[rows] = np.sort(columns[rows])
