"""Follow a fixed point along a parameter, round its folds, and locate its bifurcations."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xarray as xr
from scipy import linalg

from ratesim.analyses.dynamics.modes import described, growing
from ratesim.analyses.dynamics.scales import Scales
from ratesim.analyses.dynamics.search import reached_from
from ratesim.analyses.dynamics.solving import fixed_from
from ratesim.analyses.dynamics.states import one_state
from ratesim.analyses.dynamics.system import Dynamics
from ratesim.analyses.dynamics.threads import with_one_pool
from ratesim.errors import RatesimError

if TYPE_CHECKING:
    from ratesim import Network

# Lengths along the branch, in coordinates where the parameter's range is 1.
SMALLEST_STEP = 1e-7
LOCATED_WITHIN = 1e-10
NEWTON_STEPS = 8
# The cosine of the sharpest turn that one step may take.
SHARPEST_TURN = 0.98
RUNAWAY = 1e6


class Point(NamedTuple):
    """A place on the branch, the direction onwards, and the exponents of its modes."""

    place: np.ndarray
    tangent: np.ndarray
    rates: np.ndarray

    @property
    def unstable(self) -> int:
        """The number of growing modes."""
        return int(growing(self.rates).sum())


@with_one_pool
def fixed_point_branch(
    net: Network,
    parameter: str,
    start: Any,
    stop: Any,
    *,
    state: Any = None,
    inputs: Mapping[str, Any] | None = None,
    step: float = 0.02,
    max_points: int = 2000,
    stepped: bool = False,
    ignore_delays: bool = False,
) -> xr.Dataset:
    """Follow one branch of fixed points by pseudo-arclength continuation.

    The branch begins at `start` and is followed, through unstable parts and back round folds,
    until it leaves the range. Branches that cross it or lie apart need their own `state`.

    Parameters
    ----------
    parameter
        A name such as "E.drive". All of its units get the same value.
    state
        A guess at the fixed point at `start`. By default the one found from the initial state.
    step
        The longest step, as a fraction of the range. Two bifurcations within one step that undo
        each other are missed.
    stepped
        Take the network as the map that `run` iterates. Otherwise stability and bifurcations are
        those of the equations, and `step_matters` marks the points at which `run` disagrees.

    Returns
    -------
    xarray.Dataset
        The variables of `fixed_points` along `point`, with the coordinate `parameter`. Over
        `bifurcation`: `bifurcation_kind` ("fold", "hopf", "branch point", "period doubling" or
        "border"), `bifurcation_parameter`, `bifurcation_frequency` (angular) and
        `bifurcation_point`, its index along `point`.
    """
    system = Dynamics(net, inputs, ignore_delays, parameter)
    first, last = (float(system.number(parameter, end)) for end in (start, stop))
    if first == last or not np.isfinite(last - first) or not 0 < step <= 1:
        raise RatesimError("A branch needs distinct, finite start and stop, and 0 < step <= 1.")
    ends = system.at(first).scales, system.at(last).scales
    system.scales = Scales(*np.maximum(*ends))
    guess = one_state(system, state)
    (origin,), (found,) = fixed_from(system.at(first), guess[None])
    if state is None or not found:
        origin = reached_from(system.at(first), guess)
    system = system.stepped() if stepped else system
    curve = Curve(system, origin, first, last)
    path, problem = curve.trace(step, max_points)
    if problem:
        at = curve.unscaled(path[-1].place)[1]
        warnings.warn(f"The branch ends early, at {parameter} = {at:g}: {problem}.", stacklevel=3)
    places, events = [path[0].place], []
    for before, after in pairwise(path):
        for point, kind, frequency in curve.bifurcations(before, after):
            events.append((len(places), kind, frequency))
            places.append(point.place)
        places.append(after.place)
    states, values = map(np.array, zip(*map(curve.unscaled, places), strict=True))
    index = np.array([event[0] for event in events], int)
    unit = system.unit_attrs(parameter)
    result = described(system, states, values).assign(
        bifurcation_kind=("bifurcation", np.array([event[1] for event in events], str)),
        bifurcation_parameter=("bifurcation", values[index], unit),
        bifurcation_frequency=("bifurcation", [event[2] for event in events], system.rate_attrs),
        bifurcation_point=("bifurcation", index),
    )
    result = result.assign_coords(parameter=("point", values, unit))
    return result.assign_attrs(parameter=parameter, ended=problem or "left the range")


class Curve:
    """The fixed points as a curve through scaled (state, parameter) space.

    The parameter runs from 0 to 1, and the state, by each variable's own size, to a length near 1.
    """

    def __init__(self, system: Dynamics, origin: np.ndarray, first: float, last: float) -> None:
        self.system, self.first, self.span = system, first, last - first
        self.scale = np.maximum(system.by_variable(np.abs(origin)), system.scales.size)
        self.scale *= np.sqrt(system.size)
        self.along_parameter = np.eye(1, system.size + 1, system.size)[0]
        self.origin = self._point(np.append(origin / self.scale, 0.0), self.along_parameter)
        self.first_rate = np.abs(self.origin.rates).max()

    def unscaled(self, place: np.ndarray) -> tuple[np.ndarray, float]:
        """The state and the parameter's value."""
        return place[:-1] * self.scale, self.first + place[-1] * self.span

    def trace(self, longest: float, max_points: int) -> tuple[list[Point], str]:
        """Points along the curve, and why it ended if it did not leave the range."""
        path = [self.origin]
        length = longest / 4
        while len(path) < max_points:
            here = path[-1]
            there = self._advance(here, length)
            if there is None and length > SMALLEST_STEP:
                length /= 4
                continue
            there = there or self._round_corner(here)
            if there is None:
                return path, "no fixed point lies further on"
            if not 0 <= there.place[-1] <= 1:
                return path + self._edge(here, there), ""
            path.append(there)
            size = float(linalg.norm(there.place[:-1]))
            if size > RUNAWAY:
                return path, "the state grows without bound"
            # A large state may take large steps, as long as the parameter's stay small.
            allowed = min(max(1, size), 1 / max(abs(there.tangent[-1]), 1e-12))
            length = min(2 * length, longest * allowed)
        return path, f"max_points={max_points} is reached"

    def bifurcations(self, before: Point, end: Point) -> Iterator[tuple[Point, str, float]]:
        """Bisect for each change in the number of unstable modes between two points."""
        while before.unstable != end.unstable:
            low, high = before, end
            while linalg.norm(chord := high.place - low.place) > LOCATED_WITHIN:
                middle = low.place + chord / 2
                place = self._corrected(middle, chord / linalg.norm(chord))
                # Where branches cross the correction is singular, but the chord is close enough.
                if place is None or linalg.norm(place - middle) > 0.6 * linalg.norm(chord):
                    place = middle
                point = self._point(place, chord)
                low, high = (point, high) if point.unstable == before.unstable else (low, point)
            turned = before.tangent[-1] * end.tangent[-1] < 0
            yield high, *self._classified(low, high, turned)
            before = high._replace(tangent=before.tangent)

    def _classified(self, low: Point, high: Point, turned: bool) -> tuple[str, float]:
        rates = max(low, high, key=lambda point: point.unstable).rates
        critical = min(rates[growing(rates)], key=lambda rate: rate.real)
        # All rates may vanish at a bifurcation, so they cannot set the scale themselves.
        slope = np.abs(self._slopes(high.place)).max()
        scale = 1 / self.system.dt if self.system.discrete else max(slope, self.first_rate)
        frequency = abs(critical.imag)
        if critical.real > 1e-4 * scale:
            return "fold" if turned else "border", np.nan
        if self.system.discrete and np.isclose(frequency * self.system.dt, np.pi):
            return "period doubling", frequency
        if frequency > 1e-5 * np.abs(rates[np.isfinite(rates)]).max():
            return "hopf", frequency
        return "fold" if turned else "branch point", 0.0

    def _slopes(self, place: np.ndarray) -> np.ndarray:
        state, value = self.unscaled(place)
        system = self.system.at(value)
        by_state = system.motion_jacobian(state) * self.scale
        slopes = np.column_stack([by_state, system.sensitivity(state) * self.span])
        return slopes / self.scale[:, None]

    def _point(self, place: np.ndarray, onwards: np.ndarray) -> Point:
        slopes = self._slopes(place)
        tangent = _least_squares(np.vstack([slopes, onwards]), self.along_parameter)
        eigenvalues = linalg.eigvals(slopes[:, :-1]) + self.system.discrete
        return Point(place, tangent / linalg.norm(tangent), self.system.rates(eigenvalues))

    def _corrected(self, place: np.ndarray, normal: np.ndarray) -> np.ndarray | None:
        """Newton's method within the plane through `place` that lies across `normal`."""
        for _ in range(NEWTON_STEPS):
            state, value = self.unscaled(place)
            motion, slopes = self.system.at(value).motion(state) / self.scale, self._slopes(place)
            if not (np.isfinite(motion).all() and np.isfinite(slopes).all()):
                return None
            rounding = 1e-15 * np.abs(place[:-1]) * self.system.discrete
            if (np.abs(motion) <= rounding + 1e-13 * np.abs(slopes) @ (1 + np.abs(place))).all():
                return place
            place = place - _least_squares(np.vstack([slopes, normal]), np.append(motion, 0))
        return None

    def _advance(self, here: Point, length: float) -> Point | None:
        predicted = here.place + length * here.tangent
        place = self._corrected(predicted, here.tangent)
        if place is None or linalg.norm(place - predicted) > length / 4:
            return None
        there = self._point(place, here.tangent)
        return there if there.tangent @ here.tangent > SHARPEST_TURN else None

    def _round_corner(self, here: Point) -> Point | None:
        """Pass a kink, as where a relu switches on. The curve may turn by any angle there."""
        beyond = here.place + 2 * SMALLEST_STEP * here.tangent
        slopes = self._slopes(beyond)
        if not np.isfinite(slopes).all():
            return None
        tangent = linalg.svd(slopes)[2][-1]
        # The sign of this determinant is the curve's orientation, which a kink does not change.
        old = np.linalg.slogdet(np.vstack([self._slopes(here.place), here.tangent])).sign
        if np.linalg.slogdet(np.vstack([slopes, tangent])).sign != old:
            tangent = -tangent
        place = self._corrected(beyond + 100 * SMALLEST_STEP * tangent, tangent)
        return None if place is None else self._point(place, tangent)

    def _edge(self, inside: Point, outside: Point) -> list[Point]:
        """The point at which the curve leaves the range."""
        chord = outside.place - inside.place
        edge = float(outside.place[-1] > 1)
        guess = inside.place + chord * (edge - inside.place[-1]) / chord[-1]
        place = self._corrected(guess, self.along_parameter)
        return [] if place is None else [self._point(np.append(place[:-1], edge), chord)]


def _least_squares(matrix: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Solve with balanced rows; a symmetry, as on a ring, makes the matrix singular."""
    sizes = np.abs(matrix).max(axis=1)
    sizes[sizes == 0] = 1
    return linalg.lstsq(matrix / sizes[:, None], target / sizes, 1e-12, lapack_driver="gelsy")[0]
