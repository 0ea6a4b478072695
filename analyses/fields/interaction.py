"""Interaction maps: what is active around the places where an oriented unit is most active."""

from collections.abc import Iterable
from functools import reduce

import numpy as np
import xarray as xr
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from ratesim import RatesimError
from ratesim.analyses.fields.angles import DEGREES, as_orientation, in_degrees
from ratesim.analyses.labelled import along

_UNIT_DIMS = ("channel", "y", "x")
_MAP_DIMS = ("centre", "channel", "dy", "dx")

Activity = np.ndarray | xr.DataArray


def interaction_maps(
    activity: Activity | Iterable[Activity],
    orientations: ArrayLike,
    *,
    radius: int = 4,
    peaks: int = 10,
    seed: int = 0,
    signed: bool = False,
) -> xr.Dataset:
    """Average the activity around each channel's most active positions.

    Parameters
    ----------
    activity
        Non-negative, as (image, channel, y, x), or any number of such batches. A generator is
        read one batch at a time, so memory does not grow with the number of images.
    orientations
        Of each channel's stripes, anticlockwise from horizontal. They are in degrees, unless they
        state a unit. NaN leaves a channel out.
    radius
        The map reaches this many positions from its centre.
    peaks
        How many positions to take in each image. They lie at least `radius` from the border,
        and silent ones never count.
    seed
        For the shuffled reference.
    signed
        Accept negative values. A channel whose mean is not positive counts as silent.

    Returns
    -------
    A dataset. ``centre`` and ``channel`` both run over the channels that were kept.

    ``modulation`` (centre, channel, dy, dx)
        The channel's activity near the centre's peaks, over its mean in that image, minus 1.
        An image counts only if both channels are active in it; with no such image it is NaN.
    ``shuffled``
        The same, after the positions of each image have been shuffled.
    ``images``, ``shuffled_images`` (centre, channel)
        How many images counted.
    """
    angles = _checked_orientations(orientations, activity)
    if radius < 1 or peaks < 1:
        raise RatesimError(f"`radius` and `peaks` must be at least 1, not {radius} and {peaks}.")
    kept = np.flatnonzero(~np.isnan(angles))
    side = 2 * radius + 1
    totals = np.zeros((2, len(kept), len(kept), side, side))
    counts = np.zeros((2, len(kept), len(kept)), dtype=np.int64)
    rng = np.random.default_rng(seed)
    seen = 0
    for batch in [activity] if isinstance(activity, Activity) else activity:
        for image in _as_activity(batch, len(angles), radius, signed)[:, kept]:
            seen += 1
            mean = image.mean(axis=(1, 2), dtype=np.float64)
            order = rng.permutation(image[0].size)
            shuffled = image.reshape(len(kept), -1)[:, order].reshape(image.shape)
            for total, count, version in zip(totals, counts, (image, shuffled), strict=True):
                rows, columns, weights = _peaks(version, radius, peaks)
                windows = sliding_window_view(
                    version.transpose(1, 2, 0).copy(), (side, side), (0, 1)
                )
                near = np.einsum("cp,cpkyx->ckyx", weights, windows[rows, columns])
                total += near / np.where(mean > 0, mean, np.inf)[:, None, None]
                count += weights.any(axis=1, keepdims=True) & (mean > 0)
    if not seen:
        raise RatesimError("There are no images to make interaction maps from.")
    modulation = totals / np.where(counts > 0, counts, np.nan)[..., None, None] - 1
    return xr.Dataset(
        {
            "modulation": (_MAP_DIMS, modulation[0]),
            "shuffled": (_MAP_DIMS, modulation[1]),
            "images": (_MAP_DIMS[:2], counts[0]),
            "shuffled_images": (_MAP_DIMS[:2], counts[1]),
        },
        coords={
            **_centre_coords(angles, radius),
            "channel": kept,
            "channel_orientation": ("channel", angles[kept], DEGREES),
        },
    )


def merge_maps(parts: Iterable[xr.Dataset]) -> xr.Dataset:
    """Pool interaction maps that were made from different images."""

    def merge(first: xr.Dataset, second: xr.Dataset) -> xr.Dataset:
        first, second = xr.align(first, second, join="exact")
        merged = first.copy()
        for mean, count in (("modulation", "images"), ("shuffled", "shuffled_images")):
            merged[count] = first[count] + second[count]
            total = sum(part[mean].fillna(0) * part[count] for part in (first, second))
            merged[mean] = total / merged[count].where(merged[count] > 0)
        return merged

    return reduce(merge, parts)


def around_peaks(
    values: Activity,
    activity: Activity,
    orientations: ArrayLike,
    *,
    radius: int = 4,
    peaks: int = 10,
) -> xr.DataArray:
    """Average any quantity, such as a synaptic input, around each channel's own peaks.

    `values` has the shape of `activity`; the other arguments are those of `interaction_maps`.
    The result is (image, centre, dy, dx): the quantity in the centre's own channel, and NaN for
    an image in which that channel is silent.
    """
    angles = _checked_orientations(orientations, activity)
    kept = np.flatnonzero(~np.isnan(angles))
    images, quantities = _as_activity(activity, len(angles), radius), _as_images(values)
    if quantities.shape != images.shape:
        raise RatesimError(
            f"The values have shape {quantities.shape}, but the activity has {images.shape}."
        )
    result = []
    for image, quantity in zip(images[:, kept], quantities[:, kept], strict=True):
        rows, columns, weights = _peaks(image, radius, peaks)
        windows = sliding_window_view(quantity, (2 * radius + 1,) * 2, (1, 2))
        own = windows[np.arange(len(kept))[:, None], rows, columns]
        near = np.einsum("cp,cpyx->cyx", weights, own)
        result.append(np.where(weights[:, None].any(axis=2, keepdims=True), near, np.nan))
    dims = ("image", "centre", "dy", "dx")
    return xr.DataArray(np.array(result), dims=dims, coords=_centre_coords(angles, radius))


def _peaks(image: NDArray, radius: int, peaks: int) -> tuple[NDArray, NDArray, NDArray]:
    """For each channel, the corners of the windows around its peaks, and averaging weights."""
    inner = image[:, radius:-radius, radius:-radius]
    flat = inner.reshape(len(image), -1)
    best = np.argpartition(-flat, min(peaks, flat.shape[1]) - 1, axis=1)[:, :peaks]
    active = np.take_along_axis(flat, best, axis=1) > 0
    weights = active / np.maximum(active.sum(axis=1, keepdims=True), 1)
    rows, columns = np.divmod(best, inner.shape[2])
    return rows, columns, weights.astype(image.dtype)


def _centre_coords(angles: NDArray, radius: int) -> dict:
    kept = np.flatnonzero(~np.isnan(angles))
    offsets = np.arange(-radius, radius + 1)
    return {
        "centre": kept,
        "centre_orientation": ("centre", angles[kept], DEGREES),
        "dy": offsets,
        "dx": offsets,
    }


def _checked_orientations(orientations: ArrayLike, activity: object) -> NDArray[np.float64]:
    first = activity[0] if isinstance(activity, list | tuple) and activity else activity
    orientations = along(orientations, first, "channel", "The orientations")
    angles = np.asarray(in_degrees(orientations, "`orientations`"), dtype=np.float64)
    if angles.ndim != 1 or np.isnan(angles).all() or np.isinf(angles).any():
        raise RatesimError(
            "`orientations` needs one angle for each channel, and not all of them NaN."
        )
    return as_orientation(angles)


def _as_images(values: Activity) -> NDArray:
    if isinstance(values, xr.DataArray) and set(_UNIT_DIMS) <= set(values.dims):
        values = values.transpose(..., *_UNIT_DIMS)
    array = np.asarray(values)
    if array.ndim not in (3, 4):
        raise RatesimError(
            f"Activity needs the axes (image, channel, y, x), but its shape is {array.shape}. "
            "Select one time and one value of any other dimension."
        )
    return array.reshape(-1, *array.shape[-3:]).astype(
        np.result_type(array, np.float32), copy=False
    )


def _as_activity(activity: Activity, channels: int, radius: int, signed: bool = False) -> NDArray:
    images = _as_images(activity)
    if images.shape[1] != channels:
        raise RatesimError(
            f"The activity has {images.shape[1]} channels, but there are {channels} orientations."
        )
    if min(images.shape[2:]) <= 2 * radius:
        raise RatesimError(
            f"Maps of {images.shape[2]} x {images.shape[3]} are too small for radius {radius}."
        )
    if not (np.isfinite(images).all() and (signed or (images >= 0).all())):
        raise RatesimError(
            "Activity must be finite and not negative, since it is divided by its mean. "
            "Pass rates, not potentials."
        )
    return images
