"""The poster's panels, and two more."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from ratesim import analyses
from ratesim.analyses.drawing import BLUE, GREY, RED
from ratesim.analyses.studies.sdpc.findings import PUBLISHED, WITH_FEEDBACK, relative
from ratesim.models import sdpc

_K_COLOURS = [GREY, *colormaps["Blues"](np.linspace(0.45, 1, 4))]
_K_LABEL = "feedback strength k"


def _figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def architecture() -> Figure:
    """The circuit of two layers."""
    figure = _figure(8, 2.4)
    ax = figure.subplots()
    ax.set(xlim=(-0.4, 4.4), ylim=(-0.75, 0.95))
    ax.set_axis_off()
    boxes = []
    for x, name in enumerate(["image", "error1\ne", "layer1\ng", "error2\ne", "layer2\ng"]):
        style = {"boxstyle": "round,pad=0.6", "fc": "#fddbc7" if "error" in name else "0.93"}
        boxes.append(ax.text(x, 0, name, ha="center", va="center", bbox=style).get_bbox_patch())
    links = [
        (0, 1, 0.0, "", 0.0, "black"),
        (1, 2, 0.35, "$D_1$", -0.36, "black"),
        (2, 1, 0.35, "$-D_1^T$", 0.3, RED),
        (2, 3, 0.0, "gain", -0.14, "black"),
        (3, 4, 0.35, "$D_2$", -0.36, "black"),
        (4, 3, 0.35, "$-D_2^T$", 0.3, RED),
        (4, 2, 0.5, "feedback: $k\\,D_2^T$ / gain", 0.76, BLUE),
    ]
    for start, end, bend, label, height, colour in links:
        arrow = {"arrowstyle": "-|>", "color": colour, "connectionstyle": f"arc3,rad={bend}"}
        ends = {"patchA": boxes[start], "patchB": boxes[end]}
        ax.annotate("", (end, 0), (start, 0), arrowprops=arrow | ends)
        ax.text((start + end) / 2, height, label, ha="center", va="center", color=colour)
    return figure


def dictionaries(
    layers: Sequence[sdpc.Layer], images: np.ndarray, restored: xr.DataArray
) -> Figure:
    """Some images, each layer's receptive fields, and each layer's image of those images."""
    figure = _figure(11, 4.4 + 1.2 * images.shape[2] / images.shape[3])
    panels = figure.subplot_mosaic(
        "ACE;BDD", height_ratios=[images.shape[2] / images.shape[3], 3.1]
    )
    rows = {"A": ("A  input", images)}
    for n, letter in ((1, "C"), (2, "E")):
        rows[letter] = (f"{letter}  layer {n}'s image", restored.sel(layer=n).values)
    for letter, (title, some) in rows.items():
        analyses.plot_mosaic(some, columns=3, percentile=99.5, ax=panels[letter]).set_title(title)
    for n, letter in ((1, "B"), (2, "D")):
        fields = sdpc.receptive_fields(layers[:n])
        ax = analyses.plot_mosaic(fields, columns=8 * n, ax=panels[letter])
        ax.set_title(f"{letter}  layer {n}'s receptive fields, {fields.sizes['x']} px")
    return figure


def learning(history: xr.Dataset) -> Figure:
    """The course of training."""
    figure = _figure(10, 2.8)
    labels = {"error": "mean squared error", "active": "units active", "silent": "atoms silent"}
    for ax, (name, label) in zip(figure.subplots(1, 3), labels.items(), strict=True):
        for layer, colour in ((1, BLUE), (2, RED)):
            ax.plot(history[name].sel(layer=layer), color=colour, lw=1, label=f"layer {layer}")
        ax.set(xlabel="batch", ylabel=label)
    ax.legend()
    return figure


def example_fields(fields: xr.Dataset) -> Figure:
    """A field near 30 degrees without and with feedback, and the change in one near 45."""

    def nearest(angle: float) -> tuple[xr.Dataset, str]:
        distance = abs(fields.centre_orientation - angle)
        responds = (
            fields.magnitude.sel(condition=["0", "1"]).notnull().all(("condition", "dy", "dx"))
        )
        chosen = fields.sel(centre=distance.where(responds, 360).idxmin())
        return chosen, f"centre at {float(chosen.centre_orientation):.0f}°"

    figure = _figure(12, 3.6)
    *pair, last = figure.subplots(1, 3)
    field, title = nearest(30)
    norm = Normalize(0, float(field.magnitude.sel(condition=["0", "1"]).quantile(0.95)))
    for ax, k in zip(pair, "01", strict=True):
        analyses.plot_association_field(field.sel(condition=k), norm=norm, ax=ax)
        ax.set_title(f"k = {k}, {title}")
    field, title = nearest(45)
    analyses.plot_association_field(
        field.sel(condition="1"), relative_to=field.sel(condition="0"), ax=last
    ).set_title(f"k = 1 over k = 0, {title}")
    return figure


def ratio_bars(summary: xr.Dataset, rows: Sequence[Sequence[str]]) -> Figure:
    """A grid of measures, each against k and with the lesion, beside its published values."""
    figure = _figure(3.6 * len(rows[0]), 2.7 * len(rows))
    grid = figure.subplots(len(rows), len(rows[0]), squeeze=False)
    for ax, measure in zip(grid.flat, np.ravel(rows), strict=True):
        analyses.plot_ratios(summary.sel(measure=measure), ax=ax)
        ax.patches[-1].set_color(GREY)
        ax.set(title=measure, xlabel=_K_LABEL, ylabel="relative to k = 0")
        if measure in PUBLISHED:
            published = ax.plot(np.arange(4) + 0.25, PUBLISHED[measure], "D", color="darkorange")
    figure.legend(published, ["published"], loc="outside lower right", frameon=False)
    return figure


def axis_profiles(maps: xr.Dataset) -> Figure:
    """The change in magnitude along the centre's axis."""
    figure = _figure(9, 3.3)
    for ax, angles in zip(figure.subplots(1, 2), ("single", "doubled"), strict=True):
        magnitude = analyses.association_field(maps, angles=angles).magnitude
        summary = analyses.summarize_ratios(relative(analyses.axis_profile(magnitude)))
        for n, k in enumerate(WITH_FEEDBACK):
            line, style = summary.sel(condition=k), {"color": _K_COLOURS[n + 1], "marker": "."}
            shifted = line.distance + 0.06 * (n - 1.5)
            ax.errorbar(shifted, line["median"], line.mad, label=f"k = {k}", **style)
        ax.axhline(1, color="black", lw=1)
        ax.set(
            title=f"{angles} angles", xlabel="distance along the axis", ylabel="relative to k = 0"
        )
    figure.legend(*ax.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def denoising(scores: xr.Dataset) -> Figure:
    """One image under each noise and feedback strength, and the median SSIM of all."""
    height, width = scores.sizes["y"], scores.sizes["x"]
    figure = _figure(11, 3.6 + 5.7 * height / width)
    rows = figure.add_gridspec(2, 1, height_ratios=[5.7 * height / width + 0.5, 3.1])
    top, bottom = (figure.add_subfigure(rows[n]) for n in (0, 1))
    noisy, *grids = top.subplots(1, 3, width_ratios=[1, 5.1, 5.1])
    analyses.plot_mosaic(scores.noisy, columns=1, percentile=99.5, ax=noisy)
    noisy.set(title="A  input", ylabel="noise deviation")
    noisy.set_yticks(_middles(noisy.get_ylim()[0], scores.noise.size), scores.noise.values)
    curves = bottom.subplots(1, 2, sharey=True)
    medians = scores[["ssim", "lesion_ssim", "noisy_ssim"]].median("image")
    for layer, grid, ax in zip((1, 2), grids, curves, strict=True):
        tiles = scores.restored.sel(layer=layer).transpose("noise", "k", "channel", "y", "x").values
        tiles = tiles.reshape(-1, *tiles.shape[2:])
        analyses.plot_mosaic(tiles, columns=scores.k.size, percentile=99.5, ax=grid)
        grid.set_xticks(_middles(grid.get_xlim()[1], scores.k.size), scores.k.values)
        grid.set(title=f"layer {layer}'s image", xlabel=_K_LABEL)
        ax.plot(medians.noise, medians.noisy_ssim, color="black", label="noisy image")
        for k, colour in zip(scores.k.values, _K_COLOURS, strict=True):
            line = medians.ssim.sel(layer=layer, k=k)
            ax.plot(line.noise, line, ".-", color=colour, label=f"k = {k}")
        ax.set(title=f"{'BC'[layer - 1]}  layer {layer}", xlabel="noise deviation", yscale="log")
    curves[0].set_ylabel("median SSIM")
    curves[0].plot(medians.noise, medians.lesion_ssim, "--", color=RED, label="k = 1, lesion")
    curves[0].legend(ncols=2, frameon=False)
    return figure


def _middles(length: float, count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) * length / count


def zone_inputs(inputs: xr.Dataset) -> Figure:
    """Excitation, inhibition and their sum, for each pathway and zone."""
    figure = _figure(9, 3.2)
    inputs = inputs.sel(zone=["centre", "end", "side"])
    for ax, pathway in zip(figure.subplots(1, 2), inputs.pathway.values, strict=True):
        one = inputs.sel(pathway=pathway)
        ax.bar(one.zone, one.exc, color=RED, label="excitation")
        ax.bar(one.zone, one.inh, color=BLUE, label="inhibition")
        ax.plot(one.zone, one.exc + one.inh, "o", color="white", mec="black", label="net")
        ax.axhline(0, color="black", lw=1)
        ax.set(title=pathway, xlabel="zone", ylabel="input to a unit")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure
