"""Rules that wire one group of units to another. Give one as ``Synapses(..., w=rule)``.

A `weight` is a number, a quantity, or a frozen SciPy distribution such as
``scipy.stats.lognorm(1, scale=0.1)``, whose draws are in the unit declared for `w`. Draws depend
on the network's seed and the name of the synapses only. Time and memory grow with the number of
synapses, not with the number of pairs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy.spatial import cKDTree

from ratesim.description.connection import Connection, Rule, Site, kernel_in_order
from ratesim.description.subgroup import Subgroup
from ratesim.description.wiring import Convolution, Dense, Sparse
from ratesim.errors import RatesimError
from ratesim.units import Table, magnitude_in, with_unit

__all__ = ["all_to_all", "by_distance", "conv2d", "fixed_in_degree", "one_to_one", "random"]

_BLOCK = 1 << 20  # synapses drawn at a time, which bounds the scratch memory

Pairs = Iterator[tuple[np.ndarray, np.ndarray]]  # blocks of rows and columns, in row order


def _weights(weight: Any, count: int, site: Site, rng: np.random.Generator) -> np.ndarray:
    if hasattr(weight, "rvs"):
        weights = np.empty(count)
        for start in range(0, count, _BLOCK):
            block = weights[start : start + _BLOCK]
            block[:] = weight.rvs(size=len(block), random_state=rng)
        return weights
    numbers = magnitude_in(weight, site.unit, f"The weight of '{site.name}'")
    if numbers.shape not in ((), (count,)):
        raise RatesimError(
            f"The weight of '{site.name}' must be a number, a SciPy distribution or one value for "
            f"each of its {count} synapses, not of shape {numbers.shape}."
        )
    return np.full(count, numbers, np.float64)


def _sparse(pairs: Pairs, site: Site, self_connections: bool = True) -> Sparse:
    counts, blocks = np.zeros(site.post.size + 1, np.int64), [np.empty(0, np.int32)]
    for rows, columns in pairs:
        if not self_connections:
            kept = columns != site.own_column(rows)
            rows, columns = rows[kept], columns[kept]
        if len(rows):
            counts[rows[0] + 1 : rows[-1] + 2] += np.bincount(rows - rows[0])
            blocks.append(columns.astype(np.int32))
    return Sparse(site.post.size, site.pre.size, np.cumsum(counts), np.concatenate(blocks))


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
        wiring = _sparse(self._pairs(site, rng), site, self.self_connections)
        return Connection(wiring, _weights(self.weight, wiring.size, site, rng))

    def _pairs(self, site: Site, rng: np.random.Generator) -> Pairs:
        """Jump from one synapse to the next, since the gaps between them are geometric."""
        total, last = site.post.size * site.pre.size, -1
        while self.p and last < total - 1:
            expected = int(1.1 * self.p * (total - last)) + 16
            gaps = np.minimum(rng.geometric(self.p, min(expected, _BLOCK)), total + 1)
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
        return Connection(wiring, _weights(weight, size, site, rng))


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
        return Connection(wiring, _weights(self.weight, wiring.size, site, rng))


@dataclass(frozen=True)
class fixed_in_degree(Rule):
    """Give every receiving unit exactly `k` different sources."""

    k: int
    weight: Any = 1.0
    self_connections: bool = True

    def wire(self, site: Site, rng: np.random.Generator) -> Connection:
        wiring = _sparse(self._pairs(site, rng), site)
        return Connection(wiring, _weights(self.weight, wiring.size, site, rng))

    def _pairs(self, site: Site, rng: np.random.Generator) -> Pairs:
        own = site.own_column(np.arange(site.post.size))
        barred = (own >= 0) & (not self.self_connections)
        choices = site.pre.size - barred
        if not isinstance(self.k, Integral) or not 0 <= self.k <= choices.min():
            raise RatesimError(
                f"The in-degree of '{site.name}' must be an integer from 0 to {choices.min()}, "
                f"not {self.k!r}."
            )
        height = max(1, _BLOCK // (4 * self.k + 1))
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
        wiring = _sparse(self._pairs(sources, targets, extent, rng), site, self.self_connections)
        weight = self.weight
        if callable(weight) and not hasattr(weight, "rvs"):
            offsets = np.abs(targets[wiring.row_of] - sources[wiring.column_of])
            offsets = np.minimum(offsets, extent - offsets) if self.periodic else offsets
            weight = weight(np.linalg.norm(offsets, axis=1))
        return Connection(wiring, _weights(weight, wiring.size, site, rng))

    def _pairs(
        self, sources: np.ndarray, targets: np.ndarray, extent: np.ndarray, rng: np.random.Generator
    ) -> Pairs:
        box = extent if self.periodic else None
        radius = np.inf if self.radius is None else self.radius + 1e-9
        tree = cKDTree(sources, boxsize=box)
        reach = len(sources) * np.prod(np.minimum(1, (2 * radius + 1) / extent))
        height = max(1, int(_BLOCK / reach))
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


@dataclass(frozen=True, eq=False)
class conv2d(Rule):
    """Apply one kernel at every position, as `torch.nn.functional.conv2d` does.

    Parameters
    ----------
    kernel
        Of shape (out channels, in channels, height, width), or (height, width) between sheets.
    stride, padding
        An integer, or a (y, x) pair. Padding is with zeros.
    """

    kernel: Any
    stride: int | tuple[int, int] = 1
    padding: int | tuple[int, int] = 0
    is_random = False

    def wire(self, site: Site, rng: np.random.Generator) -> Connection:
        kernel = magnitude_in(
            kernel_in_order(self.kernel), site.unit, f"The kernel of '{site.name}'"
        )
        kernel = kernel[None, None] if kernel.ndim == 2 else kernel
        source, target = _as_maps(site.pre, site), _as_maps(site.post, site)
        if kernel.ndim != 4 or kernel.shape[:2] != (target[0], source[0]) or not kernel.size:
            raise RatesimError(
                f"The kernel of '{site.name}' must have shape (out channels, in channels, height, "
                f"width) = ({target[0]}, {source[0]}, height, width), not {kernel.shape}."
            )
        stride, padding = _pair(self.stride, 1, "stride"), _pair(self.padding, 0, "padding")
        wiring = Convolution(kernel.shape, source, stride, padding)
        if wiring.target != target:
            fix = f"Give it the shape {wiring.target}." if min(wiring.target) > 0 else "Pad more."
            raise RatesimError(
                f"In '{site.name}', a kernel of {kernel.shape[2:]} with stride {stride} and "
                f"padding {padding} over maps of {source} does not give the shape "
                f"{site.post.shape} of '{site.post.name}'. {fix}"
            )
        return Connection(wiring, np.array(kernel, np.float64).ravel())


def _as_maps(group: Subgroup, site: Site) -> tuple[int, int, int]:
    if len(group.shape) not in (2, 3):
        raise RatesimError(
            f"'{site.name}' is convolutional, so '{group.name}' needs the shape (y, x) or "
            f"(channel, y, x), not {group.shape}."
        )
    channels, height, width = (1, *group.shape)[-3:]
    return channels, height, width


def _pair(value: Any, least: int, what: str) -> tuple[int, int]:
    pair = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2 or not all(isinstance(n, Integral) and int(n) >= least for n in pair):
        raise RatesimError(f"{what} must be one or two integers of {least} or more, not {value!r}.")
    return int(pair[0]), int(pair[1])
