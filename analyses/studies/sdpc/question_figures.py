"""One figure for each question that the paper leaves open."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ratesim import data
from ratesim.analyses.drawing import BLUE, GREY, RED
from ratesim.analyses.studies.sdpc import contours, ladder
from ratesim.analyses.studies.sdpc.blocks import MEAN
from ratesim.analyses.studies.sdpc.findings import PUBLISHED, SIGNIFICANT

_COLOURS = {"intact": BLUE, "lesioned": RED}
_AXES = {"k": "feedback strength k", "bend": "bend (°)", "spacing": "spacing (px)"}
_EFFECTS = {"flankers": "facilitation", "path": "path's d'"}


def contour_effects(levels: xr.Dataset) -> Figure:
    """A stimulus of each experiment, and its effect against each setting, intact and lesioned."""
    figure = Figure(figsize=(12, 4.9), layout="constrained")
    grid = figure.subplots(2, 5)
    first = slice(0, 1)
    examples = {
        "flankers": contours.flanker_layout(first, contours.REFERENCE).sel(shown="together"),
        "path": contours.path_layout(first, contours.REFERENCE | {"bend": 15}).sel(path="present"),
    }
    shapes = {"flankers": contours.FLANKER_SHAPE, "path": contours.PATH_SHAPE}
    last = {"flankers": {"target": "target's amplitude"}, "path": {"jitter": "jitter (°)"}}
    for (picture, *row), experiment in zip(grid, _EFFECTS, strict=True):
        image = data.draw_patches(
            examples[experiment], shapes[experiment], contours.WAVELENGTH, contours.SIGMA
        )
        picture.imshow(image[0], cmap="gray", vmin=-contours.AMPLITUDE, vmax=contours.AMPLITUDE)
        picture.set(title=experiment, xticks=[], yticks=[])
        for ax, (name, label) in zip(row, (_AXES | last[experiment]).items(), strict=True):
            values = contours.SERIES[experiment][name]
            series = levels.sel(
                experiment=experiment, case=[contours.case(name, v) for v in values]
            )
            _both_networks(ax, np.arange(len(values)), series, "network")
            if experiment == "path":
                upper = levels.sel(experiment="layer 2", network="intact", case=series.case)
                style = {"color": GREY, "marker": ".", "label": "read from layer 2"}
                ax.errorbar(
                    range(len(values)), upper.estimate, upper.high - upper.estimate, **style
                )
            ax.axhline(0, color="black", lw=1)
            ax.set_xticks(range(len(values)), [f"{value:g}" for value in values])
            ax.set_xlabel(label)
        row[0].set_ylabel(_EFFECTS[experiment])
    figure.legend(
        *ax.get_legend_handles_labels(), loc="outside lower right", frameon=False, ncols=3
    )
    return figure


def rungs(summary: xr.Dataset) -> Figure:
    """The side-zone and co-circularity on each rung, from the authors' protocol down to ours."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    row = figure.subplots(1, 3, sharey=True)
    heights = np.arange(summary.sizes["rung"])
    for ax, measure in zip(row, (ladder.SIDE, *ladder.CIRCULAR), strict=True):
        mean, one = (summary.sel(part="level", measure=measure + s) for s in (MEAN, ""))
        for shown, shift, style in (
            (one, 0, {"color": BLUE, "label": "median over atoms"}),
            (mean, 0.25, {"color": GREY, "fmt": ".", "label": "mean"}),
        ):
            error = shown.high - shown.estimate
            ax.errorbar(shown.estimate, heights + shift, xerr=error, lw=1, **style)
        ax.locator_params("x", nbins=5)
        fills = np.where(one.p < SIGNIFICANT, BLUE, "white")
        ax.scatter(one.estimate, heights, c=fills, edgecolors=BLUE, zorder=3)
        ax.axvline(1, color="black", lw=1)
        if measure in PUBLISHED:
            ax.axvline(PUBLISHED[measure][0], color="darkorange", ls="--")
        ax.set(title=measure, xlabel="k = 1 relative to k = 0")
    titles = zip(ladder.RUNGS.values(), summary.images.values, strict=True)
    row[0].set_yticks(heights, [f"{title} ({count:,})" for title, count in titles])
    row[0].set_ylabel("change (images)")
    row[0].invert_yaxis()
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower left", frameon=False, ncols=2)
    return figure


def sparseness(measured: xr.Dataset) -> Figure:
    """Two zones and both contour effects against layer 2's sparseness, intact and lesioned."""
    figure = Figure(figsize=(12, 3.1), layout="constrained")
    titles = {name: name for name in ("end-zone activity", "side-zone activity")} | _EFFECTS
    places = np.arange(measured.sizes["sparseness"])
    pairs = zip(measured.sparseness.values, measured.active.values, strict=True)
    labels = [f"{value:g}\n{active:.2%}" for value, active in pairs]
    row = figure.subplots(1, len(titles))
    for ax, (measure, title) in zip(row, titles.items(), strict=True):
        _both_networks(ax, places, measured.sel(measure=measure), "part")
        ax.axhline(0 if measure in _EFFECTS else 1, color=GREY, lw=1)
        ax.set_xticks(places, labels)
        ax.set_title(title)
    figure.supxlabel("layer 2's sparseness, and the share of its units that are active", size=10)
    row[0].legend(frameon=False, loc="lower right")
    return figure


def _both_networks(ax: Axes, x: np.ndarray, intervals: xr.Dataset, dim: str) -> None:
    for shift, (name, colour) in zip((-0.015, 0.015), _COLOURS.items(), strict=True):
        one = intervals.sel({dim: name})
        error = one.high - one.estimate
        ax.errorbar(
            x + shift * np.ptp(x), one.estimate, error, color=colour, marker=".", label=name
        )
