"""The orientation of receptive fields, from Gabor fits."""

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import least_squares

from ratesim import RatesimError
from ratesim.analyses.fields.angles import DEGREES, as_orientation

_SPECTRUM_SIZE = 64
_FITTED = ("orientation", "frequency", "length", "width", "x0", "y0")


def fit_gabors(
    atoms: ArrayLike, *, min_r2: float = 0.6, min_selectivity: float = 0.5
) -> xr.Dataset:
    """Fit a Gabor function to each receptive field, and say which are oriented.

    Parameters
    ----------
    atoms
        Shape (atom, y, x) or (atom, colour, y, x). The colours of an atom share one spatial
        pattern, each with its own amplitude.
    min_r2, min_selectivity
        An atom is oriented if it reaches both.

    Returns
    -------
    A dataset over ``channel``, one for each atom:

    ``orientation``
        Of the stripes, in degrees from -90 to 90, anticlockwise from horizontal as displayed.
    ``direction``
        Across the stripes, 90 degrees further: the angle that `ratesim.data.grating` takes.
    ``frequency``, ``length``, ``width``, ``x0``, ``y0``
        Cycles a pixel; the envelope's deviations along and across the stripes; its centre.
    ``r2``
        The share of the atom's energy that the fit explains.
    ``selectivity``
        From 0 for a blob or a plaid to 1 for a grating: the length of the power spectrum's mean
        direction, on doubled angles. A blob is a good Gabor function, so ``r2`` is not enough.
    ``oriented``
        ``fits.orientation.where(fits.oriented)`` is what `interaction_maps` takes.
    """
    if isinstance(atoms, xr.DataArray) and {"y", "x"} <= set(atoms.dims):
        atoms = atoms.transpose(..., "y", "x")
    fields = np.asarray(atoms, dtype=np.float64)
    if fields.ndim == 3:
        fields = fields[:, None]
    if fields.ndim != 4 or not len(fields) or min(fields.shape[2:]) < 3:
        raise RatesimError(
            "Atoms need the shape (atom, y, x) or (atom, colour, y, x), and at least 3 pixels a "
            f"side. These have shape {np.shape(atoms)}."
        )
    if not np.isfinite(fields).all():
        raise RatesimError("The atoms hold NaN or infinite values.")
    columns = np.transpose([_fit(field) for field in fields])
    names = (*_FITTED, "r2", "selectivity")
    fits = xr.Dataset(
        {name: ("channel", column) for name, column in zip(names, columns, strict=True)},
        coords={"channel": np.arange(len(fields))},
    )
    fits["oriented"] = (fits.r2 >= min_r2) & (fits.selectivity >= min_selectivity)
    fits["direction"] = as_orientation(fits.orientation + 90).assign_attrs(DEGREES)
    fits.orientation.attrs.update(DEGREES)
    return fits


def _fit(field: NDArray[np.float64]) -> list[float]:
    if not field.any():
        return [np.nan] * len(_FITTED) + [0.0, 0.0]
    height, width = field.shape[1:]
    _, strengths, patterns = np.linalg.svd(field.reshape(len(field), -1), full_matrices=False)
    pattern = patterns[0]
    y, x = np.indices((height, width)).reshape(2, -1)

    def misfit(parameters: NDArray[np.float64]) -> NDArray[np.float64]:
        angle, frequency, long, wide, x0, y0 = parameters
        along = (x - x0) * np.cos(angle) - (y - y0) * np.sin(angle)
        across = (x - x0) * np.sin(angle) + (y - y0) * np.cos(angle)
        wave = np.exp(
            2j * np.pi * frequency * across - ((along / long) ** 2 + (across / wide) ** 2) / 2
        )
        # Amplitude and phase enter linearly, so they are solved for rather than searched.
        basis = np.stack([wave.real, wave.imag], axis=1)
        return basis @ np.linalg.lstsq(basis, pattern, rcond=1e-8)[0] - pattern

    peak_angle, peak_frequency, mean_direction = _spectrum(pattern.reshape(height, width))
    side = max(height, width)
    bounds = (
        [-np.inf, 0, 0.3, 0.3, -1, -1],
        [np.inf, 0.75, 4 * side, 4 * side, width, height],
    )
    envelope = (side / 4, side / 5, pattern**2 @ x, pattern**2 @ y)
    starts = (
        (angle, peak_frequency, *envelope) for angle in (peak_angle, np.angle(mean_direction) / 2)
    )
    attempts = (least_squares(misfit, s, bounds=bounds, ftol=1e-5, max_nfev=60) for s in starts)
    best = min(attempts, key=lambda attempt: attempt.cost)
    r2 = (1 - 2 * best.cost) * strengths[0] ** 2 / np.sum(strengths**2)
    return [as_orientation(np.degrees(best.x[0])), *best.x[1:], r2, abs(mean_direction)]


def _spectrum(pattern: NDArray[np.float64]) -> tuple[float, float, complex]:
    """The strongest grating's angle and frequency, and the mean of the doubled angles."""
    size = max(_SPECTRUM_SIZE, *pattern.shape)
    power = np.abs(np.fft.fft2(pattern, (size, size))) ** 2
    fy, fx = np.meshgrid(np.fft.fftfreq(size), np.fft.fftfreq(size), indexing="ij")
    angle, frequency = np.arctan2(fx, fy), np.hypot(fx, fy)
    power[0, 0] = 0
    peak = np.unravel_index(power.argmax(), power.shape)
    return angle[peak], frequency[peak], np.sum(power * np.exp(2j * angle)) / power.sum()
