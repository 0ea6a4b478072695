"""Plots of the dynamics. Each draws into `ax`, or else a new figure, and returns the axes."""

from __future__ import annotations

from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from ratesim.analyses.drawing import BLUE, GREY, RED, axes, axis_label
from ratesim.analyses.labelled import unit_dims, variable_of
from ratesim.errors import RatesimError, suggest

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MARKERS = {"fold": "o", "hopf": "s", "branch point": "D", "period doubling": "^", "border": "X"}


def plot_phase_plane(
    plane: xr.Dataset, trajectory: xr.DataTree | None = None, *, ax: Axes | None = None
) -> Axes:
    """The flow, nullclines and fixed points, with the trajectories of a recording if given."""
    ax = axes(ax)
    x, y, names = plane.x.values, plane.y.values, (plane.attrs["x"], plane.attrs["y"])
    ax.streamplot(x, y, plane.dx.values, plane.dy.values, color="0.8", linewidth=0.6, arrowsize=0.7)
    for name, motion, colour in zip(names, (plane.dx, plane.dy), (RED, BLUE), strict=True):
        if motion.min() < 0 < motion.max():
            ax.contour(x, y, motion.values, [0], colors=colour)
            ax.plot([], [], color=colour, label=f"{name} nullcline")
    if trajectory is not None:
        paths = xr.broadcast(*(_recorded(trajectory, name) for name in names))
        columns = [p.transpose("time", ...).values.reshape(p.sizes["time"], -1) for p in paths]
        ax.plot(*columns, color="black", linewidth=1)
    for stable, fill in ((True, "black"), (False, "white")):
        if "stable" in plane and (plane.stable == stable).any():
            points = [plane.state.sel(component=name)[plane.stable == stable] for name in names]
            label = "stable" if stable else "not stable"
            ax.scatter(*points, color=fill, edgecolor="black", zorder=3, label=label)
    if others := plane.attrs.get("others"):
        ax.set_title(f"other variables {others}", fontsize="small")
    ax.set(xlim=x[[0, -1]], ylim=y[[0, -1]])
    ax.set(xlabel=axis_label(names[0], plane.x), ylabel=axis_label(names[1], plane.y))
    ax.legend(fontsize="small")
    return ax


def plot_eigenvalues(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The eigenvalues, or where the step matters the multipliers, with the border of stability."""
    ax = axes(ax)
    # Where the step matters, the equations' eigenvalues would show another verdict.
    is_map = result.attrs["dynamics"] == "discrete" or bool(np.any(result.get("step_matters")))
    shown = result.get("multipliers", result.eigenvalues) if is_map else result.eigenvalues
    for values in np.atleast_2d(shown.values):
        ax.scatter(values.real, values.imag, s=14)
    if is_map:
        circle = np.exp(1j * np.linspace(0, 2 * np.pi, 200))
        ax.plot(circle.real, circle.imag, color=GREY, linewidth=0.8)
        ax.set_aspect("equal")
    else:
        ax.axvline(0, color=GREY, linewidth=0.8)
    ax.set_xlabel(axis_label("real part", shown))
    ax.set_ylabel(axis_label("imaginary part", shown))
    return ax


def plot_branch(branch: xr.Dataset, variable: str | None = None, *, ax: Axes | None = None) -> Axes:
    """A bifurcation diagram of a variable's mean over units; by default the first variable."""
    known = [str(name) for name in branch.data_vars if "." in str(name)]
    variable = variable or known[0]
    if variable not in known:
        raise RatesimError(f"'{variable}' is no state variable. {suggest(variable, known)}")
    ax = axes(ax)
    x = branch["parameter"].values
    y = branch[variable].values.reshape(len(x), -1).mean(axis=1)
    # A bifurcation is a point of the branch, so a stretch is stable if either of its ends is.
    stable = branch.stable.values.copy()
    stable[branch.bifurcation_point.values] = False
    first, labels = 0, {True: "stable", False: "not stable"}
    for solid, stretches in groupby(stable[:-1] | stable[1:]):
        part = slice(first, first + len(list(stretches)) + 1)
        ax.plot(x[part], y[part], "-" if solid else "--", color="k", label=labels.pop(solid, None))
        first = part.stop - 1
    for kind, marker in MARKERS.items():
        at = branch.bifurcation_point.values[branch.bifurcation_kind.values == kind]
        if at.size:
            ax.plot(x[at], y[at], marker, color=BLUE if kind == "hopf" else RED, label=kind)
    ax.set_xlabel(axis_label(branch.attrs["parameter"], branch["parameter"]))
    ax.set_ylabel(axis_label(variable, branch[variable]))
    ax.legend(fontsize="small")
    return ax


def plot_lyapunov(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The exponent in each block of time, and its running mean, to judge convergence."""
    ax = axes(ax)
    running = np.cumsum(result.blocks.values) / np.arange(1, result.sizes["time"] + 1)
    ax.plot(result.time, result.blocks, "o", color=GREY, label="each block")
    ax.plot(result.time, running, color="black", label="running mean")
    ax.axhline(0, color=GREY, linewidth=0.5)
    ax.set(xlabel=axis_label("time", result.time), ylabel=axis_label("exponent", result.blocks))
    ax.legend(fontsize="small")
    return ax


def _recorded(rec: xr.DataTree, component: str) -> xr.DataArray:
    key, _, index = component.rstrip("]").partition("[")
    owner, _, name = key.partition(".")
    values = variable_of(rec, owner, name).stack(flat=unit_dims(rec, owner), create_index=False)
    return values.isel(flat=int(index or 0), drop=True)
