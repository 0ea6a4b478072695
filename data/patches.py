"""Oriented patches: a target with flankers, and a path among distractors.

A layout is a dataset of ``x``, ``y``, ``orientation`` and ``amplitude`` over ``patch`` and any
batch dimensions. ``x`` is a column and ``y`` a row, counted from 0. An orientation runs along the
stripes, anticlockwise as the image is displayed. Angles are in degrees, unless they state a unit.
"""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import xarray as xr
from scipy.spatial.distance import cdist, pdist

from ratesim.data.arithmetic import plain
from ratesim.errors import RatesimError

_DEGREES = {"units": "degree"}
_LAYOUT = ("x", "y", "orientation", "amplitude")
_PATH_ATTEMPTS = 200
# Random packing with this least distance puts nearest neighbours about one spacing apart.
_LEAST_DISTANCE = 0.9
_DARTS_PER_PLACE = 40


def draw_patches(
    layout: xr.Dataset, shape: Sequence[int], wavelength: float, sigma: float
) -> xr.DataArray:
    """Add up a layout's Gabor patches, as images over (..., y, x) whose background is 0.

    Parameters
    ----------
    layout
        From `flanked_target` or `contour_path`, or your own. A patch whose ``x`` is NaN is absent.
    shape
        (rows, columns).
    wavelength, sigma
        Of the stripes, and the deviation of the round Gaussian envelope, in pixels. The middle
        stripe is bright, and peaks at the patch's ``amplitude``.
    """
    rows, columns = _sheet(shape)
    _require_positive(wavelength=wavelength, sigma=sigma)
    complete = isinstance(layout, xr.Dataset) and all(name in layout for name in _LAYOUT)
    if not complete or "patch" not in layout.dims:
        raise RatesimError(f"A layout is a Dataset of {', '.join(_LAYOUT)} over 'patch'.")
    patches = layout[list(_LAYOUT)].rename(x="column", y="row")
    patches = patches.where(patches.column.notnull(), 0)
    patches["orientation"] = np.radians(_degrees(patches.orientation, "orientation"))
    if not all(np.isfinite(values).all() for values in patches.values()):
        raise RatesimError("A patch that has an x needs a finite x, y, orientation and amplitude.")
    outside = (abs(patches.column - (columns - 1) / 2) > columns / 2) | (
        abs(patches.row - (rows - 1) / 2) > rows / 2
    )
    if outside.any():
        raise RatesimError(f"A patch lies outside the image of {rows} x {columns}. Enlarge it.")

    def draw(*parts: np.ndarray) -> np.ndarray:
        x, y, angle, amplitude = (part[:, None, None] for part in parts)
        dx, dy = np.arange(columns) - x, np.arange(rows)[:, None] - y
        wave = np.cos(2 * np.pi * (dx * np.sin(angle) + dy * np.cos(angle)) / wavelength)
        return np.sum(amplitude * wave * np.exp(-(dx**2 + dy**2) / (2 * sigma**2)), axis=0)

    return xr.apply_ufunc(
        draw,
        *xr.broadcast(*patches.values()),
        input_core_dims=[["patch"]] * 4,
        output_core_dims=[["y", "x"]],
        vectorize=True,
        keep_attrs=False,
    )


def flanked_target(
    x: Any,
    y: Any,
    orientation: Any,
    spacing: Any,
    *,
    bend: Any = 0.0,
    turn: Any = 0.0,
    bearing: Any = 0.0,
    target: Any = 1.0,
    flankers: Any = 1.0,
) -> xr.Dataset:
    """The layout of a target, patch 0, between two flankers (Kapadia et al. 1995).

    Any argument may be a DataArray, whose dimensions make a batch.

    Parameters
    ----------
    x, y, orientation
        Of the target.
    spacing
        From the target to each flanker, in pixels. By default all three are co-linear.
    bend
        Puts the three on a circle, which turns by this angle from each patch to the next.
    turn
        Turns each flanker in its place. At 90 they are orthogonal to the target.
    bearing
        Moves the flankers round the target, without turning them. At 90 they lie beside it.
    target, flankers
        Their amplitudes. 0 leaves them out.
    """
    plain_numbers = {"x": x, "y": y, "spacing": spacing, "target": target, "flankers": flankers}
    angles = {"orientation": orientation, "bend": bend, "turn": turn, "bearing": bearing}
    x, y, spacing, target, flankers = (_numbers(v, name) for name, v in plain_numbers.items())
    orientation, bend, turn, bearing = (_numbers(_degrees(v, n), n) for n, v in angles.items())
    _require_positive(spacing=float(spacing.min()))
    side = xr.DataArray([0, -1, 1], dims="patch")
    chord = np.radians(orientation + bearing + side * bend / 2)
    return _layout(
        x + side * spacing * np.cos(chord),
        y - side * spacing * np.sin(chord),
        orientation + side * bend + abs(side) * turn,
        xr.where(side == 0, target, flankers),
    )


def contour_path(
    shape: Sequence[int],
    spacing: float,
    *,
    length: int = 5,
    bend: Any = 0.0,
    jitter: Any = 0.0,
    amplitude: float = 1.0,
    margin: float = 3.0,
    trials: int = 1,
    seed: int = 0,
) -> xr.Dataset:
    """Layouts of a path among distractors (Field, Hayes and Hess 1993), and of its control.

    Parameters
    ----------
    shape
        (rows, columns) of the image, which distractors of random orientation fill.
    spacing
        Between neighbours on the path, in pixels. No two patches are closer than 0.9 of it.
    length
        The number of patches on the path. They come first, and are marked by ``on_path``.
    bend
        The path turns by this angle from each patch to the next, left or right at random.
    jitter
        Each of its patches is turned off the path by this angle, left or right at random.
    margin
        Patches keep this many pixels from the border.
    trials, seed
        A trial depends only on its number and the seed. Its positions do not depend on `jitter`.

    Returns
    -------
    A layout over (path, trial, patch), padded with NaN. At ``path="absent"`` the path's patches
    have exchanged orientations with as many distractors. So both images hold the same positions and
    the same orientations, and differ only in how those are paired.
    """
    room = np.array(_sheet(shape)[::-1]) - 1 - 2 * margin
    bend, jitter = (_one_angle(bend, "bend"), _one_angle(jitter, "jitter"))
    _require_positive(spacing=spacing)
    for name, count, least in (("length", length, 2), ("trials", trials, 1), ("seed", seed, 0)):
        if not isinstance(count, Integral) or count < least:
            raise RatesimError(f"`{name}` must be a whole number of {least} or more, not {count}.")
    if not (margin >= 0 and np.isfinite(amplitude)):
        raise RatesimError("`margin` must be 0 or more, and `amplitude` finite.")
    drawn = []
    for trial in range(trials):
        rng = np.random.default_rng([seed, trial])
        path, along = _path(rng, room, spacing, length, bend)
        places = _with_distractors(rng, path, room, spacing)
        if len(places) < 2 * length:
            raise RatesimError(
                f"An image of {tuple(shape)} has no room for {length} distractors beside the path. "
                "Enlarge it, or lower `spacing` or `length`."
            )
        present = rng.uniform(-90, 90, len(places))
        present[:length] = along + jitter * rng.choice([-1, 1], length)
        others = rng.choice(np.arange(length, len(places)), length, replace=False)
        absent = present.copy()
        absent[:length], absent[others] = present[others], present[:length]
        drawn.append([*(places + margin).T, present, absent])
    table = np.full((4, trials, max(len(one[0]) for one in drawn)), np.nan)
    for trial, one in enumerate(drawn):
        table[:, trial, : len(one[0])] = one
    x, y = (xr.DataArray(part, dims=("trial", "patch")) for part in table[:2])
    angles = xr.DataArray(table[2:], {"path": ["present", "absent"]}, ("path", "trial", "patch"))
    layout = _layout(x, y, angles, amplitude + 0 * x).transpose("path", "trial", "patch")
    return layout.assign_coords(on_path=("patch", np.arange(x.sizes["patch"]) < length))


def _path(
    rng: np.random.Generator, room: np.ndarray, spacing: float, length: int, bend: float
) -> tuple[np.ndarray, np.ndarray]:
    """Positions as (x, y) within `room`, and the path's direction at each."""
    for _ in range(_PATH_ATTEMPTS):
        turns = bend * rng.choice([-1, 1], length - 1)
        along = rng.uniform(0, 360) + np.concatenate([[0], np.cumsum(turns)])
        # Half of each turn comes before the step, so that neighbours are co-circular.
        chords = np.radians(along[:-1] + turns / 2)
        steps = spacing * np.stack([np.cos(chords), -np.sin(chords)], axis=1)
        places = np.concatenate([[[0, 0]], np.cumsum(steps, axis=0)])
        spare = room - np.ptp(places, axis=0)
        if (spare >= 0).all() and pdist(places).min() >= _LEAST_DISTANCE * spacing:
            return places - places.min(axis=0) + spare * rng.random(2), along
    raise RatesimError(
        f"A path of {length} patches, {spacing:g} apart and with a bend of {bend:g} degrees, "
        "leaves the image or runs into itself. Enlarge the image, or lower one of those three."
    )


def _with_distractors(
    rng: np.random.Generator, path: np.ndarray, room: np.ndarray, spacing: float
) -> np.ndarray:
    """Random positions, each taken if it is far enough from all before it."""
    places = list(path)
    darts = room * rng.random((int(_DARTS_PER_PLACE * np.prod(room / spacing + 1)), 2))
    darts = darts[cdist(darts, path).min(axis=1) >= _LEAST_DISTANCE * spacing]
    while len(darts):
        places.append(darts[0])
        darts = darts[np.hypot(*(darts - darts[0]).T) >= _LEAST_DISTANCE * spacing]
    return np.array(places)


def _layout(*parts: Any) -> xr.Dataset:
    layout = xr.Dataset(dict(zip(_LAYOUT, xr.broadcast(*parts), strict=True)))
    layout["orientation"] = ((layout.orientation + 90) % 180 - 90).assign_attrs(_DEGREES)
    return layout.transpose(..., "patch")


def _degrees(angles: Any, name: str) -> Any:
    numbers, unit = plain(angles)
    if isinstance(numbers, xr.DataArray):
        numbers = numbers.drop_attrs(deep=False)
    if unit is None:
        return numbers
    if not unit.is_compatible_with("degree"):
        raise RatesimError(f"`{name}` is in {unit}, which is no angle.")
    return numbers * (1.0 * unit).to("degree").magnitude


def _one_angle(angle: Any, name: str) -> float:
    degrees = _degrees(angle, name)
    if np.ndim(degrees) or not np.isfinite(degrees):
        raise RatesimError(f"`{name}` must be one finite angle. Make a layout for each value.")
    return float(degrees)


def _numbers(value: Any, name: str) -> xr.DataArray:
    numbers, unit = plain(value)
    if unit is not None or (np.ndim(numbers) and not isinstance(numbers, xr.DataArray)):
        raise RatesimError(
            f"`{name}` must be a plain number, or a DataArray that names its dimensions."
        )
    if not np.isfinite(numbers).all():
        raise RatesimError(f"`{name}` must be finite.")
    return xr.DataArray(numbers).astype(float)


def _sheet(shape: Sequence[int]) -> tuple[int, int]:
    if np.shape(shape) != (2,) or not all(isinstance(n, Integral) and n > 0 for n in shape):
        raise RatesimError(f"`shape` must be an image's (rows, columns), not {shape}.")
    return shape[0], shape[1]


def _require_positive(**values: float) -> None:
    for name, value in values.items():
        if not (isinstance(value, Real) and 0 < value < np.inf):
            raise RatesimError(f"`{name}` must be one positive number of pixels, not {value}.")
