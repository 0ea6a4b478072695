"""Fixed points, their Jacobians and their stability."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from ratesim.analyses.dynamics.modes import described, linearised, modes_of
from ratesim.analyses.dynamics.search import reached_from, search
from ratesim.analyses.dynamics.solving import fixed_from
from ratesim.analyses.dynamics.states import one_state
from ratesim.analyses.dynamics.system import Dynamics, check_count
from ratesim.analyses.dynamics.threads import with_one_pool
from ratesim.analyses.ei.sending import signed_matrix
from ratesim.analyses.labelled import as_names
from ratesim.errors import RatesimError, suggest

if TYPE_CHECKING:
    from ratesim import Network


@with_one_pool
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

    It starts from the initial state, from where the dynamics lead, from `guesses`, from random
    states, and from mixtures of the points found so far.

    Parameters
    ----------
    inputs
        Constant inputs, as for `Network.run`.
    bounds
        (low, high) for variables such as "E.r". Random starts lie within them, and fixed points
        outside are dropped. Other variables start at the sizes that their equations suggest.
    guesses
        States: mappings such as ``{"E.r": 1.0}``, recordings, fixed points or flat arrays.
    samples
        The number of random starts. By default it doubles until the new ones find nothing new.

    Returns
    -------
    xarray.Dataset
        Over `point`, in order of mean state: each variable by name, the flat `state`, and the
        variables of `stability`. It is empty if none was found.
    """
    system = Dynamics(net, inputs, ignore_delays)
    low, high = np.full((2, system.size), [[-np.inf], [np.inf]])
    for key, pair in (bounds or {}).items():
        low[system.place(key)], high[system.place(key)] = system.limits(key, pair)
    if samples is not None:
        check_count("samples", samples, 0)
    if isinstance(guesses, xr.Dataset) and "state" in guesses:
        guesses = list(np.atleast_2d(guesses["state"].values))
    elif isinstance(guesses, Mapping):
        guesses = [guesses]
    starts = [one_state(system, guess) for guess in guesses]
    return described(system, search(system, low, high, starts, samples, seed))


def jacobian(
    net: Network,
    state: Any = None,
    *,
    inputs: Mapping[str, Any] | None = None,
    stepped: bool = False,
    ignore_delays: bool = False,
) -> xr.DataArray:
    """The Jacobian at any state, by default the initial one.

    Parameters
    ----------
    stepped
        Take the network as the map that `run` iterates, with its `dt` and method.

    Returns
    -------
    xarray.DataArray
        Over (`of`, `by`): how the derivative of one component, or in a discrete model its next
        value, depends on another.
    """
    system = Dynamics(net, inputs, ignore_delays)
    system = system.stepped() if stepped else system
    coords = {"of": system.components, "by": system.components}
    return xr.DataArray(system.jacobian(one_state(system, state)), coords=coords, name="jacobian")


@with_one_pool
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
        `multipliers` and `run_growth_rate` are those of one step of `run`, and `step_matters` says
        whether they disagree with the equations. Where the step changes the verdict, it is `run`'s.
    """
    system = Dynamics(net, inputs, ignore_delays)
    return described(system, _fixed_point_at(system, state)[None]).isel(point=0)


@with_one_pool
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
    system = Dynamics(net, inputs, ignore_delays)
    clamped = _inhibitory_components(system, inhibitory)
    point = _fixed_point_at(system, state)
    rest = modes_of(system, linearised(system, point), ~clamped)
    result = described(system, point[None]).isel(point=0)
    return result.assign(
        clamped=("component", clamped),
        clamped_growth_rate=((), rest.leading.real, system.rate_attrs),
        inhibition_stabilized=result.stable & rest.grows,
        step_matters=result.step_matters | rest.step_matters,
    )


def _fixed_point_at(system: Dynamics, state: Any) -> np.ndarray:
    if state is None:
        return reached_from(system, system.initial)
    given = one_state(system, state)
    (point,), (found,) = fixed_from(system, given[None])
    sizes = system.by_variable(np.maximum(np.abs(point), system.scales.size))
    if not found or (np.abs(point - given) > 0.01 * sizes).any():
        raise RatesimError(
            "The state is not a fixed point, so it has no stability. Give the inputs= under which "
            "it is one, or take a state from fixed_points."
        )
    return point


def _inhibitory_components(system: Dynamics, inhibitory: str | Sequence[str] | None) -> np.ndarray:
    net = system.net
    if inhibitory is None:
        held = {name: _only_inhibits(net, name, system.inputs) for name in net.populations}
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


def _only_inhibits(net: Network, name: str, inputs: Any) -> np.ndarray:
    """Which units of a population have inhibitory synapses, and no excitatory ones."""
    excites, inhibits = np.zeros((2, net.populations[name].size), bool)
    for synapses in net.synapses.values():
        if synapses.pre.name == name:
            effect = net.effect(synapses.name, inputs)
            signed = signed_matrix(synapses, effect)
            # The summed line may have a sign of its own, which the action takes in.
            if action := {"excitatory": 1, "inhibitory": -1}.get(net.action(synapses.name)):
                signed = abs(signed) * action * effect * net.effect(synapses.name)
            excites |= (signed > 0).sum(axis=0) > 0
            inhibits |= (signed < 0).sum(axis=0) > 0
    return inhibits & ~excites
