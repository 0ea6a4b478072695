"""Figures that show units at their places in the image. Red excites and blue inhibits."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure, FigureBase

from ratesim.analyses import plot_drive_roles, plot_sent_map
from ratesim.analyses.studies.emergent_pc.jobs import LENGTH
from ratesim.analyses.studies.emergent_pc.trials import T2, T9, Trials

STEPS = [f"t = {step + 1}" for step in range(LENGTH)]


def new_figure(width: float, height: float) -> Figure:
    """A figure that needs no window and that pyplot does not keep."""
    return Figure(figsize=(width, height), layout="constrained")


def draw_tiles(
    canvas: FigureBase,
    rows: Mapping[str, Any],
    columns: Sequence[object],
    shape: tuple[int, ...],
    limit: float = 1.0,
) -> None:
    """A grid of small images on one colour scale. Each row is (column, unit)."""
    height, width = shape
    grid = np.array([np.asarray(row) for row in rows.values()])
    grid = grid.reshape(len(rows), len(columns), height, width)
    gaps = np.pad(grid, ((0, 0), (0, 0), (1, 1), (1, 1)), constant_values=np.nan)
    ax = canvas.subplots()
    drawn = ax.imshow(
        np.block([list(row) for row in gaps]),
        cmap="RdBu_r",
        vmin=-limit,
        vmax=limit,
        interpolation="nearest",
        extent=(-0.5, len(columns) - 0.5, len(rows) - 0.5, -0.5),
        aspect=height / width,
    )
    ax.set_xticks(range(len(columns)), [str(column) for column in columns])
    ax.set_yticks(range(len(rows)), list(rows))
    ax.tick_params(length=0, labeltop=True, labelbottom=False)
    ax.spines[:].set_visible(False)
    bar = ax.inset_axes((1.015, 0.05, 0.018, 0.9))
    canvas.colorbar(drawn, cax=bar, ticks=[-limit, 0, limit])


def tiles(rows: Mapping[str, Any], columns: Sequence[object], shape: tuple[int, ...]) -> Figure:
    """A figure of `draw_tiles`, sized to fit."""
    figure = new_figure(0.8 * len(columns) + 1.6, 0.8 * len(rows) + 0.4)
    draw_tiles(figure, rows, columns, shape)
    return figure


def draw_sheet(ax: Axes, values: Any, shape: tuple[int, ...], title: str, **style: Any) -> None:
    """One value of zero or more for each pixel, beside a colour bar."""
    drawn = ax.imshow(np.reshape(np.asarray(values), shape), **{"cmap": "Reds", **style})
    ax.figure.colorbar(drawn, cax=ax.inset_axes((1.03, 0, 0.05, 1)))
    ax.set(title=title, xticks=[], yticks=[])


def example_sequences(trials: Trials) -> Figure:
    """Figure 1."""
    rows = {f"sequence {k + 1}": row[:5] for k, row in enumerate(trials.sequences[:3])}
    return tiles(rows, STEPS[:5], trials.shape)


def category_medians(trials: Trials) -> Figure:
    """Figure 2."""
    medians = trials.category_medians
    return tiles({"median": medians}, medians.label.values.tolist(), trials.shape)


def pixel_statistics(trials: Trials) -> Figure:
    """Figure 3."""
    figure = new_figure(7, 3.2)
    left, right = figure.subplots(1, 2)
    draw_sheet(left, trials.median, trials.shape, "Median of all images", vmin=0, vmax=1)
    title = f"Sum of all images ({int((trials.ink == 0).sum())} pixels unlit)"
    draw_sheet(right, trials.ink.where(trials.ink > 0), trials.shape, title, vmin=0, vmax=1)
    return figure


def example_rows(rec: xr.DataTree) -> dict[str, xr.DataArray]:
    """The first trial's input, feedback and rates."""
    tub = rec["tub"].to_dataset().isel(trial=0)
    return {"input x": tub.x, "feedback p": tub.p, "activity h": tub.h}


def median_activity(rec: xr.DataTree, trials: Trials) -> Figure:
    """Figures 8 and 16."""
    early, late = (trials.by_label(rec["tub"].h, time).median() for time in (T2, T9))
    rows = {"h at t = 2": early, "h at t = 9": late, "difference": late - early}
    figure = new_figure(9.6, 2.8)
    draw_tiles(figure, rows, late.label.values.tolist(), trials.shape, limit=0.5)
    return figure


def draw_roles(ax: Axes, predicting: xr.DataArray, shape: tuple[int, ...]) -> None:
    """Figure 9."""
    ax.imshow(predicting.values.reshape(shape), cmap=ListedColormap(["white", "#542788"]), vmax=1)
    ax.set(title=f"{int(predicting.sum())} prediction units", xticks=[], yticks=[])


def role_maps(masks: Mapping[str, xr.DataArray], shape: tuple[int, ...]) -> Figure:
    """Figure 9, once for each definition of a prediction unit."""
    figure = new_figure(3.2 * len(masks), 3.6)
    for ax, (name, mask) in zip(figure.subplots(1, len(masks)), masks.items(), strict=True):
        draw_roles(ax, mask, shape)
        ax.set_xlabel(name)
    return figure


def drive_maps(roles: xr.Dataset, shape: tuple[int, ...]) -> Figure:
    """Figure 10."""
    figure = new_figure(10.5, 3.3)
    left, middle, right = figure.subplots(1, 3)
    draw_sheet(left, roles.feedback, shape, "Excitation from feedback", vmin=0)
    draw_sheet(middle, roles.input, shape, "Excitation from input", vmin=0)
    plot_drive_roles(roles, ax=right)
    return figure


def feedback_per_unit(sent: xr.Dataset, shape: tuple[int, ...]) -> Figure:
    """Figures 12 and 13."""
    figure = new_figure(9.6, 8.4)
    plot_sent_map(sent, pre_shape=shape, post_shape=shape, ax=figure.subplots())
    return figure


def feedback_by_category(rec: xr.DataTree, trials: Trials) -> Figure:
    """Figures 14 and 15."""
    steps = [trials.by_label(rec["tub"].p, time).mean() for time in range(1, LENGTH)]
    feedback = xr.concat(steps, "time", join="outer")
    rows = {f"expecting {label}": feedback.sel(label=label) for label in feedback.label.values}
    return tiles(rows, STEPS[1:], trials.shape)
