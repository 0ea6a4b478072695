"""Wiring by distance on a ring or a sheet."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial import cKDTree

from ratesim.connect.pairs import BLOCK, Pairs, as_sparse, draw_weights
from ratesim.description.connection import Connection, Rule, Site
from ratesim.description.subgroup import Subgroup
from ratesim.errors import RatesimError


@dataclass(frozen=True)
class by_distance(Rule):
    """Join units on a ring or a sheet by how far apart they lie.

    Both populations cover the same line or rectangle, and channels share their positions.
    Distances are counted in spacings of the sending population's grid.

    Parameters
    ----------
    weight
        As for the other rules, or a function of an array of distances.
    radius
        The largest distance joined. Without it every pair is considered.
    p
        The probability of a synapse, or a function of an array of distances that gives it.
    periodic
        Whether the edges wrap around, making a ring or a torus.
    """

    weight: Any = 1.0
    radius: float | None = None
    p: float | Callable[[np.ndarray], np.ndarray] = 1.0
    periodic: bool = True
    self_connections: bool = True

    @property
    def is_random(self) -> bool:  # type: ignore[override]
        return self.p != 1

    def wire(self, site: Site, rng: np.random.Generator) -> Connection:
        extent = np.array(site.pre.population.shape[-2:])
        if len(extent) != len(site.post.population.shape[-2:]):
            raise RatesimError(f"'{site.name}' joins a ring and a sheet, which have no distance.")
        if self.radius is not None and not self.radius >= 0:
            raise RatesimError(f"The radius of '{site.name}' must not be negative.")
        sources, targets = _positions(site.pre, extent), _positions(site.post, extent)
        wiring = as_sparse(self._pairs(sources, targets, extent, rng), site, self.self_connections)
        weight = self.weight
        if callable(weight) and not hasattr(weight, "rvs"):
            offsets = np.abs(targets[wiring.row_of] - sources[wiring.column_of])
            offsets = np.minimum(offsets, extent - offsets) if self.periodic else offsets
            weight = weight(np.linalg.norm(offsets, axis=1))
        return Connection(wiring, draw_weights(weight, wiring.size, site, rng))

    def _pairs(
        self, sources: np.ndarray, targets: np.ndarray, extent: np.ndarray, rng: np.random.Generator
    ) -> Pairs:
        box = extent if self.periodic else None
        radius = np.inf if self.radius is None else self.radius + 1e-9
        tree = cKDTree(sources, boxsize=box)
        reach = len(sources) * np.prod(np.minimum(1, (2 * radius + 1) / extent))
        height = max(1, int(BLOCK / reach))
        for start in range(0, len(targets), height):
            block = cKDTree(targets[start : start + height], boxsize=box)
            near = block.sparse_distance_matrix(tree, radius, output_type="ndarray")
            near = near[np.argsort(near["i"] * len(sources) + near["j"])]
            chance = np.asarray(self.p(near["v"]) if callable(self.p) else self.p)
            if not np.all((chance >= 0) & (chance <= 1)):
                raise RatesimError("connect.by_distance needs probabilities from 0 to 1.")
            near = near[rng.random(len(near)) < chance]
            yield start + near["i"], near["j"]


def _positions(group: Subgroup, extent: np.ndarray) -> np.ndarray:
    shape = group.population.shape
    indices = np.unravel_index(group.indices, shape)
    return np.stack(indices[-2:], axis=1) * (extent / shape[-2:])
