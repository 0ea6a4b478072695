"""One figure for each question. Dots are seeds, and bars 95% intervals of their mean."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ratesim.analyses import mean_interval
from ratesim.analyses.drawing import BLUE, GREY, RED
from ratesim.analyses.studies.emergent_pc.pictures import STEPS, new_figure
from ratesim.analyses.studies.emergent_pc.questions.hierarchy import LINKS
from ratesim.analyses.studies.emergent_pc.questions.predictability import along

ORANGE, PURPLE = "#e08214", "#542788"
Series = Mapping[str, tuple[xr.DataArray, str]]


def _draw(ax: Axes, x: np.ndarray, values: xr.DataArray, colour: str, **style: Any) -> None:
    """Values over `seed` and one other dimension."""
    summary = mean_interval(values, "seed")
    ax.plot(x, values.transpose(..., "seed"), ".", color=colour, alpha=0.35, markersize=6)
    margin = summary.high - summary["mean"]
    ax.errorbar(x, summary["mean"], margin, color=colour, marker="_", markersize=9, **style)


def _finish(ax: Axes, title: str, legend: bool) -> None:
    ax.axhline(0, color="0.8", linewidth=0.8, zorder=0)
    ax.set_title(title, fontsize="medium")
    ax.spines[["top", "right"]].set_visible(False)
    if legend:
        ax.legend(frameon=False, fontsize="small")


def _groups(ax: Axes, title: str, names: list[str], series: Series) -> None:
    """Each series side by side, at each of `names`."""
    places = np.arange(len(names))
    for k, (label, (values, colour)) in enumerate(series.items()):
        shift = 0.18 * (k - (len(series) - 1) / 2)
        _draw(ax, places + shift, values, colour, label=label, linestyle="none")
    ax.set_xticks(places, names, fontsize="small")
    ax.set_xlim(-0.5, len(names) - 0.5)
    _finish(ax, title, len(series) > 1)


def predictability(found: xr.Dataset) -> Figure:
    """A row for each series."""
    by_others = found.cancelled - found.cancelled_by_errors
    panels: dict[str, Series] = {
        "Activity saved": {
            "ideal observer": (found.ideal_saving, GREY),
            "Bathtub": (found.saving, BLUE),
        },
        "Share of image cancelled": {
            "by prediction units": (by_others, PURPLE),
            "by error units": (found.cancelled_by_errors, ORANGE),
        },
        "Prediction units' summed rate": {"": (found.prediction_rate, PURPLE)},
        "Error units' summed rate": {"": (found.error_rate, ORANGE)},
        "Surprise of error units": {"": (found.surprise, ORANGE)},
    }
    figure = new_figure(12, 4.6)
    for k, row in enumerate(figure.subplots(2, len(panels))):
        name = ("reliability", "variation")[k]
        for ax, (title, series) in zip(row, panels.items(), strict=True):
            for label, (values, colour) in series.items():
                curve = along(values, name)
                _draw(ax, curve.level.values, curve, colour, label=label)
            ax.set(xlabel=name, xticks=[0, 0.5, 1])
            _finish(ax, "" if k else title, not k and len(series) > 1)
    return figure


def hierarchy(found: xr.Dataset) -> Figure:
    """What passes between each pair of neighbours."""

    def links(measure: str, order: str = "") -> xr.DataArray:
        chosen = [found[f"{measure}_{low}"].sel(condition=f"{n} areas{order}") for n, low in LINKS]
        return xr.concat(chosen, "condition")

    panels: dict[str, Series] = {
        "Share of the lower area's input cancelled": {
            "from above": (links("from_above"), PURPLE),
            "from within": (links("from_within"), ORANGE),
            "from above, control": (links("from_above", ", shuffled"), GREY),
        },
        "Surprise at a deviant": {
            "going down": (links("surprise_down"), PURPLE),
            "going up": (links("surprise_up"), ORANGE),
            "going up, control": (links("surprise_up", ", shuffled"), GREY),
        },
        "Gap lost without the way down": {"": (links("lesion_cost"), PURPLE)},
    }
    names = [f"areas {low} and {low + 1}\nof {areas}" for areas, low in LINKS]
    figure = new_figure(11, 3.2)
    for ax, (title, series) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        _groups(ax, title, names, series)
    return figure


def dale(found: xr.Dataset) -> Figure:
    """The three parts of the question."""
    panels: dict[str, Series] = {
        "Share of the gap closed": {"": (found.gap, PURPLE)},
        "Share of the image cancelled": {
            "by inhibitory units": (found.cancelled_by_inhibition, BLUE),
            "by excitatory units": (found.cancelled_by_excitation, RED),
        },
        "Correlation of inhibition with excitation": {"": (found.correlation, PURPLE)},
    }
    figure = new_figure(11, 3)
    for ax, (title, series) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        _groups(ax, title, found.condition.values.tolist(), series)
    return figure


def movies(found: xr.Dataset) -> Figure:
    """An example above the errors and the direction."""
    steady, control = (found.sel(condition=name, drop=True) for name in ("steady", "wandering"))
    figure = new_figure(9, 5.2)
    grid = figure.add_gridspec(2, height_ratios=(1, 1.4))
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    rows = {"frame": steady.example_frames[0], "inhibition": steady.example_prediction[0]}
    sheets = top.subplots(2, len(STEPS))
    for row, (name, frames) in zip(sheets, rows.items(), strict=True):
        for ax, frame in zip(row, frames, strict=True):
            ax.imshow(frame, cmap="gray", vmin=0, vmax=1)
            ax.set(xticks=[], yticks=[])
        row[0].set_ylabel(name)
    for ax, step in zip(sheets[0], STEPS, strict=True):
        ax.set_title(step, fontsize="medium")
    errors = {
        "untrained": steady.untrained_error,
        "median grey": steady.median_error,
        "no free\nchannels": steady.lesioned_error,
        "wandering\ncontrol": control.error,
        "trained": steady.error,
    }
    left, right = bottom.subplots(1, 2, width_ratios=(2.2, 1))
    ratios = xr.concat(list(errors.values()), "kind") / steady.copy_error
    _groups(left, "Error, relative to a copy of the last frame", list(errors), {"": (ratios, BLUE)})
    left.axhline(1, color=GREY, linestyle="--", linewidth=1)
    names = ["wandering\ncontrol", "trained"]
    directions = xr.concat([control.direction, steady.direction], "kind")
    _groups(right, "Direction read from the feedback", names, {"": (directions, BLUE)})
    right.axhline(1 / 8, color=GREY, linestyle="--", linewidth=1)
    return figure


FIGURES = {
    "predictability": (predictability, "Top: the order varies. Bottom: the images do."),
    "hierarchy": (hierarchy, "Each pair of neighbouring areas. Dots are seeds."),
    "dale": (dale, "Each way of training, tested on ordered digits. Dots are seeds."),
    "movies": (
        movies,
        "Top: the first seed's test movie that changes the most, and the inhibition that meets it. "
        "Bottom: the dashed lines are the last frame's error, and chance.",
    ),
}
