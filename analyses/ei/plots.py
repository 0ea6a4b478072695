"""Plots of drive, balance, correlation, energy, what units send, and their roles.

Each takes the result of the analysis that it is named for, draws into `ax` or else into a new
figure, and returns the axes. Dimensions that a plot does not show are averaged or pooled.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from ratesim.analyses.drawing import (
    BLUE,
    GREY,
    RED,
    axes,
    axis_label,
    mean_except,
    plain,
    require_only,
    signed_image,
)
from ratesim.errors import RatesimError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LINE_STYLES = ("-", "--", ":", "-.")


def plot_drive(drives: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Each source's excitation and inhibition over time, or as bars where there is no time."""
    ax = axes(ax)
    if "time" not in drives.dims:
        _signed_bars(ax, drives.exc, drives.inh, "source")
        return ax
    for sign, colour in (("exc", RED), ("inh", BLUE)):
        means = mean_except(drives[sign], ["source", "time"]).compute()
        for k, line in enumerate(line for line in means if line.any()):
            label = plain(f"{line.source.item()}, {sign}")
            ax.plot(line.time, line, LINE_STYLES[k % 4], color=colour, label=label)
    net = mean_except(drives.net.sum("source", skipna=False), ["time"])
    ax.plot(net.time, net, color="black", label="net")
    ax.axhline(0, color=GREY, linewidth=0.5)
    ax.set(xlabel=axis_label("time", drives.time), ylabel=axis_label("input", drives.exc))
    ax.legend(fontsize="small")
    return ax


def plot_balance(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """A histogram of the balance."""
    ax = axes(ax)
    values = result.balance.values.ravel()
    ax.hist(values[np.isfinite(values)], bins=41, range=(-1, 1), color=GREY)
    ax.axvline(0, color="black", linewidth=0.5)
    ax.set(xlabel="balance (net / total input)", ylabel="count", xlim=(-1, 1))
    return ax


def plot_ei_correlation(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The mean correlation at each lag, over the units for which it is defined."""
    ax = axes(ax)
    curve = result.correlation.mean([dim for dim in result.correlation.dims if dim != "lag"])
    ax.plot(curve.lag, curve, color="black")
    ax.axvline(0, color=GREY, linewidth=0.5)
    ax.set(xlabel=axis_label("lag of inhibition", result.lag), ylabel="E-I correlation")
    return ax


def plot_energy(result: xr.Dataset, kind: str = "transmission", *, ax: Axes | None = None) -> Axes:
    """Each population's "transmission" or "activity" over time."""
    if kind not in ("activity", "transmission"):
        raise RatesimError(f"kind must be 'activity' or 'transmission'; got {kind!r}.")
    if kind not in result:
        raise RatesimError(f"This result has no {kind}, as a projection needs effect=.")
    ax = axes(ax)
    means = mean_except(result[kind], ["population", "time"])
    ax.set_ylabel(axis_label(f"{kind} per unit", means))
    if "time" not in means.dims:
        ax.bar(means.population.values, means.values, color=GREY)
        return ax
    for line in means:
        ax.plot(line.time, line, label=line.population.item())
    ax.set_xlabel(axis_label("time", result.time))
    ax.legend(fontsize="small")
    return ax


def plot_sent(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The excitation and inhibition that each unit sends through all its projections."""
    ax = axes(ax)
    dims = result.attrs["dims"].split()
    for name, colour in (("exc_sent", RED), ("inh_sent", BLUE)):
        total = mean_except(result[name].sum("projection", skipna=False), dims).values.ravel()
        ax.stairs(total, np.arange(total.size + 1) - 0.5, fill=True, color=colour, label=name)
    ax.set(xlabel="presynaptic unit", ylabel=axis_label("sent", result.exc_sent))
    ax.legend(fontsize="small")
    return ax


def plot_sent_map(
    result: xr.Dataset,
    *,
    pre_shape: Sequence[int] | None = None,
    post_shape: Sequence[int] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The net input from each unit to each target.

    Between two sheets, each presynaptic unit is a tile that shows its targets. Give `pre_shape`
    and `post_shape` to lay flat populations out as sheets. Otherwise this is a [post, pre] matrix.
    The colours end at the 99.5th percentile, so that a few strong synapses do not hide the rest.
    """
    matrix = mean_except(result.net, ["post", "pre"]).transpose("post", "pre").values
    pre = np.atleast_1d(result.attrs["pre_shape"] if pre_shape is None else pre_shape)
    post = np.atleast_1d(result.attrs["post_shape"] if post_shape is None else post_shape)
    if (math.prod(post), math.prod(pre)) != matrix.shape:
        raise RatesimError(
            f"The shapes {post} and {pre} do not hold {matrix.shape[0]} postsynaptic and "
            f"{matrix.shape[1]} presynaptic units."
        )
    ax = axes(ax)
    label = axis_label("mean input", result.net)
    if len(pre) == len(post) == 2:
        tiles = matrix.reshape(*post, *pre).transpose(2, 0, 3, 1)
        signed_image(ax, tiles.reshape(pre * post), label, percentile=99.5)
        ax.set_xticks(np.arange(pre[1]) * post[1] - 0.5, [])
        ax.set_yticks(np.arange(pre[0]) * post[0] - 0.5, [])
        ax.tick_params(length=0)
        ax.grid(color="0.8", linewidth=0.3)
    else:
        signed_image(ax, matrix, label, percentile=99.5)
        ax.set(xlabel="presynaptic unit", ylabel="postsynaptic unit", aspect="auto")
    return ax


def plot_drive_roles(roles: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Each unit's excitation from input against that from feedback."""
    ax = axes(ax)
    groups = {
        "input-driven": (roles.input_driven, "#e08214"),
        "feedback-driven": (roles.feedback_driven, "#542788"),
        "neither": (~(roles.input_driven | roles.feedback_driven), GREY),
    }
    for name, (mask, colour) in groups.items():
        if mask.any():
            x, y = (roles[side].values[mask.values] for side in ("input", "feedback"))
            ax.scatter(x, y, s=10, color=colour, label=f"{name} ({len(x)})")
    ax.axline((0, 0), slope=1, color=GREY, linewidth=0.5)
    ax.set_xlabel(axis_label("excitation from input", roles.input))
    ax.set_ylabel(axis_label("excitation from feedback", roles.feedback))
    ax.legend(fontsize="small")
    return ax


def plot_median_roles(roles: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The median against the robust deviation of each unit and class, with the threshold."""
    ax = axes(ax)
    for name, chosen, colour in (("other", False, GREY), ("selective", True, "#542788")):
        mask = roles.selective.values == chosen
        x, y = roles.deviation.values[mask], roles["median"].values[mask]
        ax.scatter(x, y, s=8, color=colour, label=name)
    for sign in (1, -1):
        ax.axline((0, 0), slope=sign * roles.attrs["threshold"], color="black", linewidth=0.5)
    ax.set_xlim(left=0)
    ax.set_xlabel(axis_label("robust deviation", roles.deviation))
    ax.set_ylabel(axis_label("median preactivation", roles["median"]))
    ax.legend(fontsize="small")
    return ax


def plot_mean_interval(
    result: xr.Dataset, *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """The result of `mean_interval` or `bootstrap_interval` as a line in a band."""
    centre = result["mean" if "mean" in result else "estimate"]
    if not centre.dims:
        raise RatesimError("A line needs one dimension, such as time; this result has none.")
    require_only(centre, centre.dims[-1:])
    ax = axes(ax)
    x = result[centre.dims[0]]
    (line,) = ax.plot(x, centre, label=label and plain(label))
    ax.fill_between(x, result.low, result.high, color=line.get_color(), alpha=0.25, linewidth=0)
    ax.set_xlabel(axis_label(x.name, x))
    return ax


def _signed_bars(ax: Axes, exc: xr.DataArray, inh: xr.DataArray, dim: str) -> None:
    names = [plain(name) for name in exc[dim].values]
    ax.bar(names, mean_except(exc, [dim]), color=RED, label="exc")
    ax.bar(names, mean_except(inh, [dim]), color=BLUE, label="inh")
    ax.axhline(0, color="black", linewidth=0.5)
    ax.set_ylabel(axis_label("input", exc))
    ax.legend(fontsize="small")
