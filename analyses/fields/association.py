"""Association fields: the orientation and strength of interaction maps, zone by zone.

Angles turn anticlockwise as an image is displayed, where ``dy`` points down.
"""

import numpy as np
import xarray as xr
from scipy.stats import wilcoxon

from ratesim import RatesimError
from ratesim.analyses.fields.angles import DEGREES, angles_of, as_orientation

_PLANE = ("dy", "dx")


def association_field(maps: xr.Dataset, *, angles: str = "doubled") -> xr.Dataset:
    """Reduce interaction maps to one orientation and one magnitude at each position.

    Parameters
    ----------
    maps
        From `interaction_maps`, or their `field_vectors`. Further dimensions, such as a
        parameter's, are kept.
    angles
        How the magnitude sums over channels. ``"doubled"`` is right for orientations, for which
        -90 and 90 degrees are the same. ``"single"`` is what Boutin et al. used: it depends on
        where the range of angles is cut, and grows with any activity, tuned or not.

    Returns
    -------
    ``orientation``, ``magnitude`` and ``shuffled_orientation``, over (centre, dy, dx).
    """
    if angles not in ("doubled", "single"):
        raise RatesimError(f"`angles` is 'doubled' or 'single', not {angles!r}.")

    vectors = maps if "component" in maps.dims else field_vectors(maps)
    x, y = (vectors.sel(component=name, drop=True) for name in ("cos", "sin"))

    def orientation(name: str) -> xr.DataArray:
        doubled = xr.apply_ufunc(np.arctan2, y[name], x[name])
        return (doubled * 90 / np.pi).assign_attrs(DEGREES)

    return xr.Dataset(
        {
            "orientation": orientation("doubled"),
            "magnitude": xr.apply_ufunc(np.hypot, x[angles], y[angles]),
            "shuffled_orientation": orientation("shuffled"),
        }
    )


def field_vectors(maps: xr.Dataset) -> xr.Dataset:
    """The mean over channels of interaction maps, each channel as a vector at its orientation.

    The vectors are linear in the maps, and much smaller. So those of equal blocks of images can be
    kept, and averaged or resampled before `association_field` reads them.

    Returns
    -------
    ``single``, ``doubled`` and ``shuffled`` (on doubled angles), over (component, centre, dy, dx).
    """

    def mean(modulation: xr.DataArray, multiple: int) -> xr.DataArray:
        angles = multiple * np.radians(angles_of(maps, "channel_orientation").values)
        directions = xr.DataArray(
            [np.cos(angles), np.sin(angles)],
            {"component": ["cos", "sin"]},
            ("component", "channel"),
        )
        channels = modulation.count("channel")
        return xr.dot(directions, modulation.fillna(0), dim="channel") / channels.where(
            channels > 0
        )

    return xr.Dataset(
        {
            "single": mean(maps.modulation, 1),
            "doubled": mean(maps.modulation, 2),
            "shuffled": mean(maps.shuffled, 2),
        }
    )


def zones(field: xr.Dataset | xr.DataArray, *, cut: float = 0.625, core: int = 1) -> xr.DataArray:
    """Masks over (zone, centre, dy, dx) of the zones ``"end"``, ``"side"`` and ``"centre"``.

    Parameters
    ----------
    field
        Anything with the coordinates of an interaction map.
    cut
        The end-zone is where the sine of the angle to the centre's axis is at most this.
    core
        The side-zone is the rest, less the positions within `core` rows and columns of the centre.
    """
    reach = np.maximum(abs(field.dy), abs(field.dx))
    off_axis = abs(np.sin(np.radians(_bearing(field) - angles_of(field, "centre_orientation"))))
    # The margin keeps a position that lies exactly on the cut from depending on rounding.
    along = off_axis <= cut + 1e-9
    masks = xr.broadcast(along & (reach > 0), ~along & (reach > core), reach == 0)
    stacked = xr.concat(masks, "zone", coords="minimal", compat="override")
    return stacked.assign_coords(zone=["end", "side", "centre"]).transpose("zone", ..., *_PLANE)


def zone_means(values: xr.DataArray, *, cut: float = 0.625, core: int = 1) -> xr.DataArray:
    """The mean of `values`, such as a field's magnitude, in each of the `zones`."""
    return values.where(zones(values, cut=cut, core=core)).mean(_PLANE)


def alignment(field: xr.Dataset, *, cut: float = 0.5, core: int = 0) -> xr.Dataset:
    """How co-linear and how co-circular an association field is, in the end- and side-zone.

    A co-linear field has the centre's orientation everywhere. A co-circular one follows the
    circles that are tangent to the centre's axis. `cut` and `core` are those of `zones`.

    Returns
    -------
    A dataset over ``geometry`` (``"colinear"``, ``"cocircular"``), ``zone`` and ``centre``:

    ``deviation``
        The mean angle between the field and that geometry, from 0 to 90 degrees.
    ``chance``
        The same for the maps of shuffled activity. Position and centre mean nothing there, so
        all of their orientations are pooled, which leaves little sampling noise.
    ``index``
        ``chance / deviation``: 1 for no alignment, and larger for more.
    """
    axis = angles_of(field, "centre_orientation")
    ideal = xr.concat(
        xr.broadcast(axis, 2 * _bearing(field) - axis),
        "geometry",
        coords="minimal",
        compat="override",
    ).assign_coords(geometry=["colinear", "cocircular"])
    surround = angles_of(field, "shuffled_orientation").where((field.dy != 0) | (field.dx != 0))
    chance = xr.apply_ufunc(
        _mean_angle_to,
        surround,
        ideal,
        input_core_dims=[["centre", *_PLANE], ideal.dims],
        output_core_dims=[ideal.dims],
        vectorize=True,
    )
    deviation = abs(as_orientation(angles_of(field, "orientation") - ideal))
    masks = zones(field, cut=cut, core=core)
    result = xr.Dataset({"deviation": deviation, "chance": chance}).where(masks).mean(_PLANE)
    result["index"] = result.chance / result.deviation
    return result.sel(zone=["end", "side"])


def axis_profile(values: xr.DataArray) -> xr.DataArray:
    """`values` along each centre's axis, interpolated at each whole ``distance``."""
    distance = xr.DataArray(values.dx.values, coords={"distance": values.dx.values})
    axis = np.radians(angles_of(values, "centre_orientation"))
    across = (1 - abs(values.dx - distance * np.cos(axis))).clip(min=0)
    down = (1 - abs(values.dy + distance * np.sin(axis))).clip(min=0)
    return xr.dot(values, across, down, dim=_PLANE)


def summarize_ratios(ratios: xr.DataArray, dim: str = "centre") -> xr.Dataset:
    """The ``median`` and median absolute deviation (``mad``) over `dim`, ignoring NaN.

    ``p`` is from a two-sided Wilcoxon signed-rank test against 1.
    """

    def p_value(sample: np.ndarray) -> float:
        changes = sample[np.isfinite(sample) & (sample != 1)] - 1
        return wilcoxon(changes).pvalue if changes.size else 1.0

    median = ratios.median(dim)
    p = xr.apply_ufunc(p_value, ratios, input_core_dims=[[dim]], vectorize=True)
    return xr.Dataset({"median": median, "mad": abs(ratios - median).median(dim), "p": p})


def _bearing(field: xr.Dataset | xr.DataArray) -> xr.DataArray:
    return xr.apply_ufunc(np.arctan2, -field.dy, field.dx) * 180 / np.pi


def _mean_angle_to(sample: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The mean angle between a sample of orientations and each target, by interpolation."""
    grid = np.arange(-90, 90)
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        return np.full(targets.shape, np.nan)
    means = [np.abs(as_orientation(sample - angle)).mean() for angle in grid]
    return np.interp(targets, grid, means, period=180)
