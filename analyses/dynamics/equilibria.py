"""Fixed points, their Jacobians and their stability."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from scipy import integrate, linalg, optimize, stats

from ratesim.analyses.dynamics.system import System
from ratesim.analyses.labelled import as_names
from ratesim.analyses.sending import signed_matrix
from ratesim.errors import RatesimError, suggest

if TYPE_CHECKING:
    from ratesim import Network

# Relative to the size of the state: a fixed point's error, and the distance between distinct ones.
TOLERANCE = 1e-10
DISTINCT = 1e-6
# Growth below this fraction of the fastest rate cannot be told from none.
NEUTRAL = 1e-8
RELAXATION_STEPS = 200


def fixed_points(
    net: Network,
    *,
    inputs: Mapping[str, Any] | None = None,
    bounds: Mapping[str, tuple[Any, Any]] | None = None,
    guesses: Sequence[Any] = (),
    samples: int | None = None,
    seed: int = 0,
    ignore_delays: bool = False,
) -> xr.Dataset:
    """Search for fixed points, stable or not. No search can promise to find them all.

    It starts from the initial state, from where the dynamics lead, from `guesses`, and from
    random states.

    Parameters
    ----------
    inputs
        Constant inputs, as for `Network.run`.
    bounds
        (low, high) for variables such as "E.r". Random starts lie within them, and fixed points
        outside are dropped. Other variables start at sizes from 0.1 to 100, of either sign.
    guesses
        States: mappings such as ``{"E.r": 1.0}``, recordings, fixed points or flat arrays.
    samples
        The number of random starts: 64 by default, or 4 with over 20 state variables.

    Returns
    -------
    xarray.Dataset
        Over `point`, in order of mean state: each variable by name, the flat `state`, and the
        variables of `stability`. It is empty if none was found.
    """
    system = System(net, inputs, ignore_delays)
    low, high = np.full((2, system.size), [[-np.inf], [np.inf]])
    for key, pair in (bounds or {}).items():
        low[system.place(key)], high[system.place(key)] = limits(system, key, pair)
    if isinstance(guesses, Mapping):
        guesses = [guesses]
    states = search(system, low, high, [system.state(guess) for guess in guesses], samples, seed)
    return described(system, states)


def jacobian(
    net: Network,
    state: Any = None,
    *,
    inputs: Mapping[str, Any] | None = None,
    ignore_delays: bool = False,
) -> xr.DataArray:
    """The Jacobian at any state, by default the initial one.

    Returns
    -------
    xarray.DataArray
        Over (`of`, `by`): how the derivative of one component, or in a discrete model its next
        value, depends on another.
    """
    system = System(net, inputs, ignore_delays)
    coords = {"of": system.components, "by": system.components}
    return xr.DataArray(system.jacobian(system.state(state)), coords=coords, name="jacobian")


def stability(
    net: Network,
    state: Any = None,
    *,
    inputs: Mapping[str, Any] | None = None,
    ignore_delays: bool = False,
) -> xr.Dataset:
    """The linear stability of the fixed point at `state`.

    Parameters
    ----------
    state
        A fixed point, or a state within 1% of one, such as the end of a run. By default, the fixed
        point found from the initial state.

    Returns
    -------
    xarray.Dataset
        The fixed point; its `eigenvalues`, most unstable first; the `growth_rate` and
        `angular_frequency` of that first mode; `stable`; and `kind`, such as "stable focus".
    """
    system = System(net, inputs, ignore_delays)
    return described(system, _fixed_point_at(system, state)[None]).isel(point=0)


def inhibition_stabilization(
    net: Network,
    state: Any = None,
    *,
    inhibitory: str | Sequence[str] | None = None,
    inputs: Mapping[str, Any] | None = None,
    ignore_delays: bool = False,
) -> xr.Dataset:
    """Test whether a fixed point is stable only because inhibition responds.

    It is, if it is stable but would be unstable with the inhibitory units held at their values.

    Parameters
    ----------
    state
        As for `stability`.
    inhibitory
        The populations or variables to hold. By default, the units that send only inhibition.

    Returns
    -------
    xarray.Dataset
        That of `stability`, with `inhibition_stabilized`, the `clamped_growth_rate`, and the mask
        `clamped` over components.
    """
    system = System(net, inputs, ignore_delays)
    clamped = _inhibitory_components(system, inhibitory)
    point = _fixed_point_at(system, state)
    free = system.jacobian(point)[np.ix_(~clamped, ~clamped)]
    rates = system.rates(linalg.eigvals(free))
    result = described(system, point[None]).isel(point=0)
    return result.assign(
        clamped=("component", clamped),
        clamped_growth_rate=((), rates.real.max(), system.rate_attrs),
        inhibition_stabilized=result.stable & bool(growing(rates).any()),
    )


def limits(system: System, key: str, pair: Any) -> tuple[float, float]:
    """A variable's (low, high) as numbers."""
    if not hasattr(pair, "__len__") or len(pair) != 2:
        raise RatesimError(f"Give the range of '{key}' as (low, high); got {pair}.")
    low, high = (float(system.number(key, end)) for end in pair)
    if not -np.inf < low < high < np.inf:
        raise RatesimError(f"The range of '{key}' must be finite, with low < high; got {pair}.")
    return low, high


def search(
    system: System,
    low: np.ndarray,
    high: np.ndarray,
    guesses: list[np.ndarray],
    samples: int | None,
    seed: int,
) -> np.ndarray:
    """The distinct fixed points found between `low` and `high`."""
    count = (64 if system.size <= 20 else 4) if samples is None else samples
    rng = np.random.default_rng(seed)
    uniform = stats.qmc.LatinHypercube(system.size, rng=rng).random(count)
    # Rates are mostly positive, so every other start is.
    signed = np.where(np.arange(count)[:, None] % 2, 2 * uniform - 1, uniform)
    random = system.initial + signed * np.geomspace(0.1, 100, count)[:, None]
    bounded = np.isfinite(low)
    random[:, bounded] = low[bounded] + uniform[:, bounded] * (high - low)[bounded]
    found: list[np.ndarray] = []
    # From a symmetric initial state the dynamics may lead only to saddles.
    led_to = [relaxed(system, start) for start in (system.initial, *random[:2])]
    for start in [system.initial, *led_to, *guesses, *random]:
        point = solve(system, start)
        if point is None:
            continue
        slack = DISTINCT * (1 + np.abs(point))
        inside = ((point >= low - slack) & (point <= high + slack)).all()
        if inside and not any((np.abs(point - other) <= slack).all() for other in found):
            found.append(point)
    return np.reshape(sorted(found, key=lambda x: (x.mean().round(8), x[0])), (-1, system.size))


def solve(system: System, start: np.ndarray, value: float = 0.0) -> np.ndarray | None:
    """The fixed point that Powell's method finds from `start`, if it finds one."""
    if not np.isfinite(system.motion(start, value)).all():
        return None
    options = {"xtol": 1e-12, "maxfev": 300}
    state = optimize.root(
        system.motion, start, args=(value,), jac=system.motion_jacobian, options=options
    ).x
    motion, matrix = system.motion(state, value), system.motion_jacobian(state, value)
    if not (np.isfinite(motion).all() and np.isfinite(matrix).all()):
        return None
    # Judged against each row's own slope, so that a slow variable does not pass as a still one.
    allowed = TOLERANCE * np.abs(matrix) @ (1 + np.abs(state))
    return state if (np.abs(motion) <= allowed).all() else None


def relaxed(system: System, state: np.ndarray, value: float = 0.0) -> np.ndarray:
    """Where the dynamics lead after a while, which is a good guess at a stable fixed point."""
    with np.errstate(all="ignore"):
        if system.discrete:
            for _ in range(RELAXATION_STEPS):
                state = system(state, value)
            return state
        if not np.isfinite(system(state, value)).all():
            return state
        solver = integrate.RK23(lambda _, x: system(x, value), 0, state, 1e9 * system.dt)
        for _ in range(RELAXATION_STEPS):
            if solver.status == "running":
                solver.step()
        return solver.y


def reached_from(system: System, state: np.ndarray, value: float = 0.0) -> np.ndarray:
    """The fixed point that the dynamics lead to from `state`, or else one near it."""
    for start in (relaxed(system, state, value), state):
        point = solve(system, start, value)
        if point is not None:
            return point
    raise RatesimError("No fixed point was found from this state. Give one from fixed_points.")


def growing(rates: np.ndarray) -> np.ndarray:
    """Which modes grow by more than rounding error."""
    return rates.real > _neutral_band(rates)


def described(system: System, states: np.ndarray, values: np.ndarray | None = None) -> xr.Dataset:
    """Fixed points with their stability; `values` are the parameter's at each."""
    eigenvalues = np.empty(states.shape, complex)
    for k, state in enumerate(states):
        found = linalg.eigvals(system.jacobian(state, 0.0 if values is None else values[k]))
        eigenvalues[k] = found[np.lexsort((-found.imag, -system.rates(found).real))]
    rates = system.rates(eigenvalues)
    kinds = np.array([_kind(row) for row in rates], str)
    result = system.labelled(states).assign(
        eigenvalues=(("point", "mode"), eigenvalues, {} if system.discrete else system.rate_attrs),
        growth_rate=("point", rates[:, 0].real, system.rate_attrs),
        angular_frequency=("point", np.abs(rates[:, 0].imag), system.rate_attrs),
        stable=("point", np.char.startswith(kinds, "stable")),
        kind=("point", kinds),
    )
    return result.assign_attrs(dynamics="discrete" if system.discrete else "continuous")


def _neutral_band(rates: np.ndarray) -> float:
    return NEUTRAL * np.abs(rates[np.isfinite(rates)]).max(initial=0)


def _kind(rates: np.ndarray) -> str:
    band, leading = _neutral_band(rates), rates[0]
    if abs(leading.real) <= band:
        return "marginal"
    # A repeated real eigenvalue splits by the square root of the rounding error.
    shape = "focus" if abs(leading.imag) > 100 * band else "node"
    if leading.real < 0:
        return f"stable {shape}"
    return "saddle" if (rates.real < -band).any() else f"unstable {shape}"


def _fixed_point_at(system: System, state: Any) -> np.ndarray:
    if state is None:
        return reached_from(system, system.initial)
    given = system.state(state)
    point = solve(system, given)
    if point is None or np.abs(point - given).max() > 0.01 * np.abs(point).max() + 1e-4:
        raise RatesimError(
            "The state is not a fixed point, so it has no stability. Give the inputs= under which "
            "it is one, or take a state from fixed_points."
        )
    return point


def _inhibitory_components(system: System, inhibitory: str | Sequence[str] | None) -> np.ndarray:
    net = system.net
    if inhibitory is None:
        held = {name: _only_inhibits(net, name) for name in net.populations}
    else:
        held = dict.fromkeys(as_names(inhibitory), np.array(True))
    clamped = np.zeros(system.size, bool)
    for name, units in held.items():
        if "." in name:
            clamped[system.place(name)] = True
            continue
        if name not in net.populations:
            raise RatesimError(f"There is no population '{name}'. {suggest(name, net.populations)}")
        places = [place for key, place in system.variables.items() if key.startswith(f"{name}.")]
        driven = any(s.post.name == name for s in net.synapses.values())
        if units.any() and driven and not places:
            raise RatesimError(f"'{name}' has no state variable, so it cannot be held fixed.")
        for place in places:
            clamped[place] |= units
    if clamped.all() or not clamped.any():
        raise RatesimError(
            "The test needs some inhibitory state and some other state. Name the inhibitory "
            "populations or variables with inhibitory=."
        )
    return clamped


def _only_inhibits(net: Network, name: str) -> np.ndarray:
    """Which units of a population have inhibitory synapses, and no excitatory ones."""
    excites, inhibits = np.zeros((2, net.populations[name].size), bool)
    for synapses in net.synapses.values():
        if synapses.pre.name == name:
            signed = signed_matrix(synapses)
            excites |= (signed > 0).sum(axis=0) > 0
            inhibits |= (signed < 0).sum(axis=0) > 0
    return inhibits & ~excites
