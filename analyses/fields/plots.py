"""Plots of receptive fields, association fields and their ratios."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from ratesim.analyses.drawing import BLUE, GREY, axes, plain, require_only
from ratesim.analyses.fields.angles import angles_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.colors import Normalize


def plot_mosaic(
    images: ArrayLike,
    *,
    columns: int | None = None,
    percentile: float = 100,
    ax: Axes | None = None,
) -> Axes:
    """Tile signed (image, channel, y, x) images, such as atoms, with zero as mid-grey.

    Each is scaled on its own, so that this `percentile` of its absolute values is black or white.
    """
    ax = axes(ax)
    tiles = np.asarray(images, dtype=float)
    limits = np.percentile(np.abs(tiles), percentile, axis=(1, 2, 3), keepdims=True)
    tiles = np.clip(0.5 + 0.5 * tiles / np.where(limits > 0, limits, 1), 0, 1)
    count, channels, height, width = tiles.shape
    columns = columns or math.ceil(math.sqrt(count))
    rows, gap = math.ceil(count / columns), max(1, width // 30)
    padding = ((0, rows * columns - count), (0, 0), (0, gap), (0, gap))
    grid = np.pad(tiles, padding, constant_values=1).reshape(
        rows, columns, channels, height + gap, -1
    )
    picture = grid.transpose(0, 3, 1, 4, 2).reshape(rows * (height + gap), -1, channels)
    ax.imshow(picture[:-gap, :-gap], cmap="gray", vmin=0, vmax=1)
    ax.set(xticks=[], yticks=[], frame_on=False)
    return ax


def plot_association_field(
    field: xr.Dataset,
    *,
    relative_to: xr.Dataset | None = None,
    norm: Normalize | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw one centre's `association_field` as oriented bars, coloured by magnitude.

    With `relative_to`, the colour is the ratio to that field's magnitude. `norm` sets the colour
    scale, for comparing plots.
    """
    from matplotlib.collections import LineCollection
    from matplotlib.colors import Normalize, TwoSlopeNorm

    require_only(field.magnitude, ["dy", "dx"])
    ax = axes(ax)
    colour, cmap, label = field.magnitude, "Greens", "magnitude"
    if relative_to is not None:
        colour, cmap, label = colour / relative_to.magnitude, "PRGn", "relative magnitude"
        norm = norm or TwoSlopeNorm(1, 0.5, 1.5)
    # The centre is far stronger than its surround, and would use up the scale.
    norm = norm or Normalize(0, float(colour.quantile(0.95)))
    parts = xr.broadcast(angles_of(field, "orientation"), colour, field.dy, field.dx)
    angle, colour, y, x = (part.values.ravel() for part in parts)
    half = 0.4 * np.stack([np.cos(np.radians(angle)), -np.sin(np.radians(angle))], axis=1)
    middle = np.stack([x, y], axis=1)
    ends = list(np.stack([middle - half, middle + half], axis=1))
    ax.add_collection(LineCollection(ends, colors=GREY, linewidths=5, capstyle="round"))
    bars = LineCollection(ends, array=colour, cmap=cmap, norm=norm, linewidths=4, capstyle="round")
    ax.add_collection(bars)
    axis = np.radians(float(angles_of(field, "centre_orientation")))
    ax.axline((0, 0), (np.cos(axis), -np.sin(axis)), color=GREY, ls=":", lw=1, zorder=0)
    reach = x.max() + 0.7
    ax.set(xlim=(-reach, reach), ylim=(reach, -reach), aspect="equal", xlabel="dx", ylabel="dy")
    extend = "max" if relative_to is None else "both"
    ax.figure.colorbar(bars, ax=ax, label=label, extend=extend, shrink=0.8)
    return ax


def plot_ratios(summary: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Bars of `summarize_ratios` along its one dimension. A star marks p < 0.01."""
    require_only(summary["median"], summary["median"].dims[:1])
    ax = axes(ax)
    (dim,) = summary["median"].dims
    labels = [plain(label) for label in summary[dim].values]
    bars = ax.bar(labels, summary["median"] - 1, bottom=1, yerr=summary.mad, color=BLUE, capsize=3)
    ax.bar_label(bars, ["*" if p < 0.01 else "" for p in summary.p.values], padding=3)
    ax.axhline(1, color="black", lw=1)
    ax.use_sticky_edges = False
    ax.margins(y=0.15)
    ax.set(xlabel=plain(dim), ylabel="ratio")
    return ax
