"""The linear modes about a state: of the equations, and of the step that `run` takes."""

from __future__ import annotations

import warnings
from itertools import chain
from typing import NamedTuple

import numpy as np
import xarray as xr

from ratesim.analyses.dynamics.solving import NUDGE, isolated
from ratesim.analyses.dynamics.system import Dynamics
from ratesim.errors import RatesimError

# Growth below this fraction of the rate that it is compared with cannot be told from none.
NEUTRAL = 1e-8
# The step matters if it changes the leading growth rate by this fraction of that mode's speed.
VISIBLE = 0.25


class Linear(NamedTuple):
    """Where the Jacobian is taken, the Jacobian, and the growth that it cannot resolve."""

    state: np.ndarray
    matrix: np.ndarray
    blur: float


class Modes(NamedTuple):
    """`leading` is the exponent of the most unstable mode, and `kind` the verdict."""

    eigenvalues: np.ndarray
    multipliers: np.ndarray
    leading: complex
    kind: str
    run_growth_rate: float
    step_matters: bool

    @property
    def grows(self) -> bool:
        """Whether some mode does."""
        return self.kind.startswith(("saddle", "unstable"))


def described(
    system: Dynamics,
    states: np.ndarray,
    values: np.ndarray | None = None,
    fixed: np.ndarray | bool = True,
) -> xr.Dataset:
    """States with their stability. Along a branch, `values` are the parameter's at each."""
    systems = [system] * len(states) if values is None else map(system.at, values)
    alone = isolated(system, states) if values is None else [None] * len(states)
    points = zip(systems, states, alone, np.broadcast_to(fixed, len(states)), strict=True)
    modes = [
        modes_of(here, linearised(here, state, is_alone, is_fixed), follows_run=values is None)
        for here, state, is_alone, is_fixed in points
    ]

    def each(name: str, dtype: type) -> np.ndarray:
        return np.array([getattr(mode, name) for mode in modes], dtype)

    leading, kinds, rate = each("leading", complex), each("kind", str), system.rate_attrs
    over, unit = ("point", "mode"), {} if system.discrete else rate
    result = system.labelled(states).assign(
        eigenvalues=(over, each("eigenvalues", complex).reshape(states.shape), unit),
        growth_rate=("point", leading.real, rate),
        angular_frequency=("point", np.abs(leading.imag), rate),
        stable=("point", np.char.startswith(kinds, "stable")),
        kind=("point", kinds),
        multipliers=(over, each("multipliers", complex).reshape(states.shape)),
        run_growth_rate=("point", each("run_growth_rate", float), rate),
        step_matters=("point", each("step_matters", bool)),
    )
    count, matters = int(result.step_matters.sum()), result.step_matters.values
    # Any step shifts a bifurcation a little, so along a branch a point or two are no news.
    if count and (values is None or (matters[:-2] & matters[1:-1] & matters[2:]).any()):
        advice = "`stable` is that of the run"
        if values is not None:
            advice = "This branch is that of the equations; stepped=True gives that of the run"
        warnings.warn(
            f"At {count} of {len(states)} points, steps of dt = {system.net.dt} by "
            f"'{system.net.method}' do not behave like the equations: see step_matters and "
            f"run_growth_rate. {advice}.",
            stacklevel=4,
        )
    return result.assign_attrs(dynamics="discrete" if system.discrete else "continuous")


def linearised(
    system: Dynamics, state: np.ndarray, alone: bool | None = None, fixed: bool = True
) -> Linear:
    """The linear dynamics about a state, which may be known to be `alone`: isolated."""
    matrix = system.jacobian(state)
    if not np.isfinite(matrix).all():
        where = system.components[np.flatnonzero(~np.isfinite(matrix).all(1))[0]]
        raise RatesimError(f"The equation of '{where}' has no finite derivative at this state.")
    if isolated(system, state[None])[0] if alone is None else alone:
        return Linear(state, matrix, 0.0)
    # At a fold every rate may vanish, so they are compared with those a little way off.
    size = system.scales.size
    with np.errstate(all="ignore"):
        moved = system.motion(state + np.outer([0.1, -0.1], size)) - system.motion(state)
    typical = np.nanmin([*np.abs(moved / (0.1 * size)).max(1), 1 / system.dt])
    blur = 1e-6 * (typical / system.dt if system.discrete else typical)
    linear = Linear(state, matrix, blur)
    return _at_kink(system, linear) if fixed else linear


def modes_of(
    system: Dynamics, linear: Linear, free: np.ndarray | None = None, follows_run: bool = True
) -> Modes:
    """Those of the `free` components. With `follows_run`, the step's verdict wins."""
    part = np.s_[:, :] if free is None else np.ix_(free, free)
    eigenvalues = multipliers = _sorted(system, np.linalg.eigvals(linear.matrix[part]))
    run, order = system.stepped(), 0
    if not system.discrete:
        step = run.jacobian(linear.state)
        order = _taylor_order(system, system.jacobian(linear.state), step)
        multipliers = _sorted(
            run,
            _taylor(system.dt * eigenvalues, order) if order else np.linalg.eigvals(step[part]),
        )
    rates, run_rates = system.rates(eigenvalues), run.rates(multipliers)
    kind, run_kind = _kind(system, rates, linear.blur), _kind(run, run_rates, linear.blur)
    leading, run_growth = rates[0], run_rates[0].real
    changed = _verdict(kind) != _verdict(run_kind)
    if kind == "marginal" and abs(run_growth) < VISIBLE * abs(leading.imag):
        # No step keeps a centre exactly. That is worth a word if it shows within 100 turns.
        changed, matters = False, abs(run_growth) > abs(leading.imag) / (200 * np.pi)
    else:
        differs = not system.discrete and abs(run_growth - leading.real) > VISIBLE * abs(leading)
        matters = changed or (differs and kind != "marginal")
    if not order and not system.discrete:
        # Where the state moves, a step's later stages see another Jacobian, which is no fault.
        moved = system.dt * np.abs(system.motion(linear.state) / system.scales.size).max()
        if abs(run_growth - leading.real) < moved * _fastest(rates):
            changed = matters = False
    if changed and follows_run:
        leading, kind = run_rates[0], run_kind
    return Modes(eigenvalues, multipliers, leading, kind, run_growth, matters)


def growing(rates: np.ndarray) -> np.ndarray:
    """Which modes grow by more than rounding error."""
    return rates.real > NEUTRAL * _fastest(rates)


def _fastest(rates: np.ndarray) -> float:
    return np.abs(rates[np.isfinite(rates)]).max(initial=0)


def _sorted(system: Dynamics, eigenvalues: np.ndarray) -> np.ndarray:
    return eigenvalues[np.lexsort((-eigenvalues.imag, -system.rates(eigenvalues).real))]


def _verdict(kind: str) -> str:
    return kind.partition(" ")[0].replace("saddle", "unstable")


def _kind(system: Dynamics, rates: np.ndarray, blur: float) -> str:
    leading, fastest = rates[0], _fastest(rates)
    band = max(blur, NEUTRAL * abs(leading.imag), 1e-14 * max(fastest, system.discrete / system.dt))
    if abs(leading.real) <= band:
        return "marginal"
    # A repeated real eigenvalue splits by the square root of the rounding error.
    shape = "focus" if abs(leading.imag) > 100 * NEUTRAL * fastest else "node"
    if leading.real < 0:
        return f"stable {shape}"
    return "saddle" if (rates.real < -band).any() else f"unstable {shape}"


def _taylor(z: np.ndarray, order: int) -> np.ndarray:
    return 1 + np.cumprod(np.outer(z, 1 / np.arange(1, order + 1)), axis=1).sum(1)


def _taylor_order(system: Dynamics, matrix: np.ndarray, step: np.ndarray) -> int:
    """At rest, a Runge-Kutta step is the start of the series of exp(dt J), so it has J's modes."""
    size = system.scales.size
    term = series = size * np.random.default_rng(0).normal(size=system.size)
    target = step @ term
    for order in range(1, 5):
        term = system.dt / order * matrix @ term
        series = series + term
        if (np.abs(series - target) <= 1e-12 * (size + np.abs(target))).all():
            return order
    return 0


def _at_kink(system: Dynamics, linear: Linear) -> Linear:
    """At a relu's threshold, take the side whose verdict small displacements obey."""
    state, gap = linear.state, NUDGE * system.reach(linear.state)
    directions = np.random.default_rng(0).normal(size=(8, system.size))
    directions[:2] = np.outer([1, -1], np.abs(directions[0]))
    resting = system.motion(state)

    def motion(directions: np.ndarray) -> np.ndarray:
        return (system.motion(state + gap * directions) - resting) / gap

    with np.errstate(all="ignore"):
        moved = motion(directions)
        smooth = (gap * directions) @ linear.matrix.T / gap - directions * system.discrete
        if not np.abs(moved - smooth).max() > 1e-3 * np.abs(moved).max() + 100 * linear.blur:
            return linear
        step = 1 if system.discrete else 0.1 / np.abs(moved).max()
        growth = np.zeros((400, len(directions)))
        for grown in growth:
            directions /= np.linalg.norm(directions, axis=1, keepdims=True).clip(1e-300)
            directions += step * motion(directions)
            grown[:] = np.log(np.linalg.norm(directions, axis=1))
    late = growth[200:].mean(0)
    across = (system(state + np.diag(gap)) - system(state - np.diag(gap))).T / (2 * gap)
    sides = (state, *(state + gap * directions[np.argsort(-late)]))
    # Across a jump, as of sign(x), only a difference shows the growth.
    for side, matrix in chain(((side, system.jacobian(side)) for side in sides), [(state, across)]):
        if not np.isfinite(matrix).all():
            continue
        if growing(system.rates(np.linalg.eigvals(matrix))).any() == (np.nanmax([*late, 0]) > 1e-6):
            return linear._replace(state=side, matrix=matrix)
    return linear
