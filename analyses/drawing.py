"""What the plots share: axes, colours and labels. matplotlib is imported on first use."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from ratesim.errors import RatesimError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

RED, BLUE, GREY = "#b2182b", "#2166ac", "0.55"


def axes(ax: Axes | None) -> Axes:
    """The given axes, or those of a new figure."""
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1]


def plain(text: object) -> str:
    """A user's label, protected from being read as mathtext."""
    return str(text).replace("$", r"\$")


def axis_label(name: object, values: xr.DataArray) -> str:
    """A name, followed by the unit if there is one."""
    unit = values.attrs.get("units", "")
    return plain(name if unit in ("", "1", "dimensionless") else f"{name} ({unit})")


def mean_except(values: xr.DataArray, keep: Iterable[object]) -> xr.DataArray:
    """The mean over all dimensions but those in `keep`."""
    others = [dim for dim in values.dims if dim not in list(keep)]
    return values.mean(others, skipna=False, keep_attrs=True)


def require_only(values: xr.DataArray, dims: Iterable[object]) -> None:
    """Refuse to draw what has further dimensions, where their mean would mislead."""
    extra = [dim for dim in values.dims if dim not in list(dims)]
    if extra:
        raise RatesimError(
            f"Select one value of {', '.join(map(str, extra))} before plotting, "
            f"as in result.isel({extra[0]}=-1)."
        )


def signed_image(ax: Axes, image: np.ndarray, label: str, percentile: float = 100) -> None:
    """Draw with zero white, positive red and negative blue, beside a colour bar."""
    sizes = np.abs(image[np.isfinite(image) & (image != 0)])
    limit = float(np.percentile(sizes, percentile)) if sizes.size else 1.0
    drawn = ax.imshow(image, cmap="RdBu_r", vmin=-limit, vmax=limit)
    ax.figure.colorbar(drawn, ax=ax, label=label, extend="both" if percentile < 100 else "neither")
