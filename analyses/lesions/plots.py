"""Plots of lesion studies. Each draws into `ax`, or else a new figure, and returns the axes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from ratesim.analyses.drawing import GREY, RED, axes, axis_label, plain, require_only, signed_image

if TYPE_CHECKING:
    from matplotlib.axes import Axes

CHANGE = "change in measure"


def plot_lesion_study(study: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Each lesion's effect with its interval, beside the effects of its random controls."""
    require_only(study.effect, ["lesion"])
    ax = axes(ax)
    if "control_effect" in study and study.control_effect.notnull().any():
        effects = study.control_effect.transpose("lesion", "control").values
        rows = np.arange(len(effects))[:, None] + np.linspace(0.12, 0.32, effects.shape[1])
        ax.scatter(effects, rows, s=8, color=GREY, label="random, same size")
    _intervals(ax, study, "lesion")
    ax.legend(fontsize="small")
    return ax


def plot_dose_response(curve: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The effect against the fraction lesioned, with confidence bands."""
    ax = axes(ax)
    curve = curve.sortby("fraction")
    for centre, bounds, colour, label in (
        ("control_mean", "control", GREY, "random"),
        ("effect", "effect", RED, "ranked"),
    ):
        if centre in curve:
            require_only(curve[centre], ["fraction"])
            low, high = curve[f"{bounds}_low"], curve[f"{bounds}_high"]
            ax.fill_between(curve.fraction, low, high, color=colour, alpha=0.25, linewidth=0)
            ax.plot(curve.fraction, curve[centre], "o-", color=colour, markersize=4, label=label)
    ax.axhline(0, color="black", linewidth=0.5)
    ax.set_xlabel(f"fraction of {curve.attrs['population']} lesioned")
    ax.set_ylabel(axis_label(CHANGE, curve.intact))
    ax.legend(fontsize="small")
    return ax


def plot_lesion_map(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Single effects: intervals for projections or a row of units, and an image for a sheet."""
    dims = [dim for dim in result.attrs["dims"].split() if dim in result.dims][-2:]
    require_only(result.effect, dims)
    ax = axes(ax)
    label = axis_label(CHANGE, result.effect)
    if len(dims) == 2:
        signed_image(ax, result.effect.transpose(*dims).values, label)
        ax.set(ylabel=dims[0], xlabel=dims[1])
    elif result[dims[0]].dtype.kind not in "iuf":
        _intervals(ax, result, dims[0])
    else:
        units = result[dims[0]]
        ax.vlines(units, result.effect_low, result.effect_high, color=RED, linewidth=0.8)
        ax.plot(units, result.effect, ".", color=RED)
        ax.axhline(0, color="black", linewidth=0.5)
        ax.set(xlabel=axis_label(dims[0], units), ylabel=label)
    return ax


def _intervals(ax: Axes, result: xr.Dataset, dim: str) -> None:
    rows = np.arange(result.sizes[dim])
    label = "lesion"
    if result.effect_low.notnull().any():
        label += f", {result.attrs['confidence']:.0%} interval"
    ax.hlines(rows, result.effect_low, result.effect_high, color=RED)
    ax.plot(result.effect, rows, "o", color=RED, markersize=5, label=label)
    ax.axvline(0, color="black", linewidth=0.5)
    ax.set_yticks(rows, [plain(name) for name in result[dim].values])
    ax.set(ylim=(len(rows) - 0.4, -0.6), xlabel=axis_label(CHANGE, result.effect))
