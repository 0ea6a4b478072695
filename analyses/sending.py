"""What presynaptic units send: in total, and to each of their targets."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr
from scipy import sparse

from ratesim.analyses.labelled import (
    averaged_dims,
    projections,
    stack,
    unit_dims,
    variable_of,
    with_units,
)
from ratesim.errors import RatesimError, suggest

if TYPE_CHECKING:
    from ratesim import Network

PRESYNAPTIC = r"(?:prev\((\w+)_pre\)|(\w+)_pre)"
PLAIN_PRODUCT = re.compile(rf"_post=(?:w\*{PRESYNAPTIC}|{PRESYNAPTIC}\*w):")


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
    dims = unit_dims(rec, population)
    parts = {
        name: xr.Dataset({sign: variable_of(rec, name, sign) for sign in ("exc_sent", "inh_sent")})
        for name in projections(rec, "pre", population)
    }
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
    pre, post = (getattr(side, "population", side) for side in (synapses.pre, synapses.post))
    if activity is None:
        plain = PLAIN_PRODUCT.search(re.sub(r"[ \t]", "", str(synapses.equations)))
        if plain is None:
            raise RatesimError(
                f"'{projection}' does not sum a plain product like w * r_pre. If it sums w times "
                "something presynaptic, give that as activity=."
            )
        activity = variable_of(rec, pre.name, next(filter(None, plain.groups())))
    averaged = averaged_dims(activity, over, ["trial", "time"])
    flat = activity.stack(pre=pre.dims, create_index=False)
    flat = flat.drop_vars([name for name, values in flat.coords.items() if "pre" in values.dims])
    up, down = (x.mean(averaged, skipna=False) for x in (flat.clip(min=0), flat.clip(max=0)))
    matrix = synapses.w.toarray() if sparse.issparse(synapses.w) else np.asarray(synapses.w)
    weights = xr.DataArray(net.effect(projection) * matrix, dims=("post", "pre"))
    positive, negative = weights.clip(min=0), weights.clip(max=0)
    exc, inh = positive * up + negative * down, negative * up + positive * down
    result = xr.Dataset({"exc": exc, "inh": inh, "net": exc + inh}).transpose(..., "post", "pre")
    result = result.assign_coords(post=np.arange(post.size), pre=np.arange(pre.size))
    result.attrs = {"projection": projection, "pre_shape": pre.shape, "post_shape": post.shape}
    return with_units(result, None)
