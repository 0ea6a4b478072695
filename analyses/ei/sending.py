"""What presynaptic units send: in total, and to each of their targets."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr
from scipy import sparse

from ratesim.analyses.labelled import (
    averaged_dims,
    effect_of,
    in_pieces,
    projections,
    require_dims,
    split_of,
    stack,
    unit_dims,
    variable_of,
    with_units,
)
from ratesim.description.low_rank import LowRank
from ratesim.description.sliding import Pooling
from ratesim.description.wiring import Convolution, Implicit
from ratesim.equations.expression import Call, Name, factors
from ratesim.equations.parser import Kind
from ratesim.errors import RatesimError, suggest
from ratesim.units import magnitude_in, parse_unit, unit_label

if TYPE_CHECKING:
    from ratesim import Network, Synapses


def sent(rec: xr.DataTree, population: str) -> xr.Dataset:
    """What each unit of a population sends, through each of its projections.

    Every outgoing projection must be recorded with its sent parts, as in
    ``record=["I_to_E.exc_sent", "I_to_E.inh_sent"]``.

    Returns
    -------
    xarray.Dataset
        `exc_sent`, `inh_sent` and `net_sent`, summed over targets, over `projection` and the
        recording's dimensions.
    """
    dims, rec = unit_dims(rec, population), in_pieces(rec)
    parts = {name: _sent_through(rec, name) for name in projections(rec, "pre", population)}
    if not parts:
        raise RatesimError(f"'{population}' sends through no projection.")
    units = {part.exc_sent.attrs.get("units") for part in parts.values()}
    result = stack(parts, "projection")
    result["net_sent"] = result.exc_sent + result.inh_sent
    result.attrs = {"population": population, "dims": " ".join(dims)}
    return with_units(result, result.exc_sent if len(units) == 1 else None)


def sent_map(
    net: Network,
    rec: xr.DataTree,
    projection: str,
    *,
    activity: xr.DataArray | None = None,
    over: str | Sequence[str] | None = None,
) -> xr.Dataset:
    """The mean input that each presynaptic unit gives to each of its targets.

    This is the weight times the recorded activity. With `prev` or a delay, it is what the
    recorded samples will deliver when they arrive.

    Parameters
    ----------
    activity
        What `w` multiplies, over the presynaptic population's units. It is found in `rec` when
        the summed line is a plain product such as ``w * r_pre``.
    over
        Dimensions to average over; `trial` and `time` by default.

    Returns
    -------
    xarray.Dataset
        `exc`, `inh` and `net` over (`post`, `pre`), with units numbered in row-major order.
    """
    if projection not in net.synapses:
        raise RatesimError(
            f"The network has no projection '{projection}'. {suggest(projection, net.synapses)}"
        )
    synapses = net.synapses[projection]
    pre, post = synapses.site.pre.population, synapses.site.post.population
    if (synapses.tied_to or synapses).kind("w") is Kind.STATE and rec.attrs["plastic"]:
        raise RatesimError(
            f"The weights of '{projection}' changed during the run. Map a run of the learned "
            "network, net.with_state(rec), with plastic=False."
        )
    if f"{(synapses.tied_to or synapses).name}.w" in json.loads(rec.attrs["inputs"]):
        raise RatesimError(
            f"The run was given other weights than those of '{projection}'. Set them on the "
            "network, and map a run of that."
        )
    if isinstance(wiring := synapses.connection.wiring, Pooling) and wiring.takes_largest:
        raise RatesimError(
            f"The synapses of '{projection}' that pass something on change with the activity, so "
            "it has no one map. Record its exc_sent and inh_sent, and use sent()."
        )
    if activity is None:
        activity = variable_of(in_pieces(rec), pre.name, _presynaptic_variable(synapses))
    require_dims(activity, pre.dims, "the activity")
    for mask in (*net.lesions.get(pre.name, ()), *net.lesions.get(projection, ())):
        activity = _silenced(activity, mask, net)
    averaged = averaged_dims(activity, over, ["trial", "time"])
    labels = [name for name, coord in activity.coords.items() if set(coord.dims) & set(pre.dims)]
    flat = activity.drop_vars(labels).stack(pre=pre.dims, create_index=False)
    if flat.sizes["pre"] != pre.size:
        raise RatesimError(f"The activity must cover all {pre.size} units of '{pre.name}'.")
    up, down = (
        x.mean(averaged, skipna=False).compute() for x in (flat.clip(min=0), flat.clip(max=0))
    )
    weights = xr.DataArray(
        signed_matrix(synapses, effect_of(rec, projection)).toarray(), dims=("post", "pre")
    )
    positive, negative = weights.clip(min=0), weights.clip(max=0)
    exc, inh = positive * up + negative * down, negative * up + positive * down
    result = xr.Dataset({"exc": exc, "inh": inh, "net": exc + inh}).transpose(..., "post", "pre")
    result = result.assign_coords(post=np.arange(post.size), pre=np.arange(pre.size))
    result.attrs = {"projection": projection, "pre_shape": pre.shape, "post_shape": post.shape}
    unit = synapses.site.unit * parse_unit(activity.attrs.get("units", "1"))
    return with_units(result, xr.DataArray(attrs={"units": unit_label(unit)}))


def signed_matrix(synapses: Synapses, effect: int) -> sparse.csr_array:
    """`effect * w` as a [post, pre] matrix between whole populations, for any kind of wiring."""
    wiring, own = synapses.connection.wiring, synapses.connection.as_given()
    if isinstance(wiring, LowRank):
        own = own[: wiring.rows] @ own[wiring.rows :].T
    elif isinstance(wiring, Implicit):
        listed, entries = wiring.unrolled
        own = listed.matrix(own.ravel()[entries])
    elif isinstance(wiring, Convolution):
        own = _unrolled(wiring, own)
    own = sparse.coo_array(own if synapses.tied_to is None else own.T)
    pre, post = synapses.site.pre, synapses.site.post
    places = post.indices[own.row], pre.indices[own.col]
    shape = post.population.size, pre.population.size
    return sparse.csr_array((effect * own.data, places), shape=shape)


def _sent_through(rec: xr.DataTree, name: str) -> xr.Dataset:
    """Both sent parts, under the sender's own dimension names."""
    part = split_of(rec, name, ("exc_sent", "inh_sent"))
    renamed = [f"pre_{dim}" for dim in unit_dims(rec, rec[name].attrs["pre"])]
    if set(renamed) & set(part.coords):
        prefixed = [str(coord) for coord in part.coords if str(coord).startswith("pre_")]
        part = part.drop_vars([coord.removeprefix("pre_") for coord in prefixed], errors="ignore")
        part = part.rename({coord: coord.removeprefix("pre_") for coord in prefixed})
    return part


def _unrolled(wiring: Convolution, kernel: np.ndarray) -> sparse.coo_array:
    targets = np.arange(wiring.rows).reshape(wiring.target)
    sources = np.arange(wiring.columns).reshape(wiring.source)
    parts = [
        np.broadcast_arrays(
            kernel[:, :, y, x, None, None], targets[:, None, *to], sources[None, :, *origin]
        )
        for y, x, to, origin in wiring.offsets()
    ]
    values, rows, columns = (np.concatenate(part, axis=None) for part in zip(*parts, strict=True))
    return sparse.coo_array((values, (rows, columns)), shape=(wiring.rows, wiring.columns))


def _presynaptic_variable(synapses: Synapses) -> str:
    summand = synapses.summed.expression if synapses.summed else None
    match [part for part in factors(summand or Name("w")) if part != (Name("w"), False)]:
        case [(Name(name) | Call("prev", (Name(name),)), False)] if name.endswith("_pre"):
            if summand != Name(name):
                return name.removesuffix("_pre")
    raise RatesimError(
        f"'{synapses.name}' does not sum a plain product like w * r_pre. If it sums w times "
        "something presynaptic, give that as activity=."
    )


def _silenced(activity: xr.DataArray, mask: xr.DataArray, net: Network) -> xr.DataArray:
    """The activity, zero where and when a lesion holds."""
    mask = mask.squeeze([dim for dim in mask.dims if mask.sizes[dim] == 1 and dim != "time"])
    if "time" in mask.dims:
        starts = np.arange(mask.sizes["time"]) * net.clock.dt
        if "time" in mask.coords:
            starts = mask.time.values
            if "units" in mask.time.attrs:
                starts = magnitude_in(mask.time, net.clock.unit, "The lesion's time")
        since = np.searchsorted(starts, activity.time.values + 1e-6 * net.clock.dt) - 1
        latest = activity.time.copy(data=since)
        mask = mask.drop_vars("time", errors="ignore").isel(time=latest.clip(min=0).variable)
        mask = mask & (latest >= 0)
    shared = [dim for dim in mask.indexes if dim in activity.coords]
    return activity.where(~mask.sel({dim: activity[dim] for dim in shared}), 0.0)
