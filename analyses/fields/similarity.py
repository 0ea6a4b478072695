"""How much of a clean image survives in a noisy or reconstructed one."""

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from ratesim import RatesimError

_IMAGE_DIMS = ["channel", "y", "x"]
_WINDOW = 7


def add_noise(images: ArrayLike, deviations: ArrayLike, *, seed: int = 0) -> xr.DataArray:
    """Add Gaussian noise of each deviation to (trial, channel, y, x) images.

    The result has a leading dimension ``noise``. Every deviation scales the same draw, so that
    a curve over ``noise`` is smooth.
    """
    clean = _labelled(images)
    levels = np.atleast_1d(deviations)
    draw = np.random.default_rng(seed).standard_normal(clean.shape, dtype=np.float32)
    scale = xr.DataArray(levels.astype(np.float32), coords={"noise": levels})
    return scale * clean.copy(data=draw) + clean


def ssim(clean: ArrayLike, other: ArrayLike) -> xr.DataArray:
    """The structural similarity of each pair of images: 1 if they match, near 0 if unrelated.

    Images are (trial, channel, y, x) and signed, as after whitening. Each is first divided by its
    largest absolute value, so a reconstruction is not penalised for being faint. DataArrays may
    have further dimensions, which are matched by name and kept.
    """
    from skimage.metrics import structural_similarity

    def compare(first: np.ndarray, second: np.ndarray) -> float:
        first, second = (image / (np.abs(image).max() or 1) for image in (first, second))
        return structural_similarity(first, second, win_size=_WINDOW, data_range=2, channel_axis=0)

    pair = _labelled(clean), _labelled(other)
    sizes = [dict(images.sizes) for images in pair]
    if any(sizes[0][dim] != sizes[1][dim] for dim in sizes[0].keys() & sizes[1].keys()):
        raise RatesimError(f"The images differ in size: {sizes[0]} against {sizes[1]}.")
    if min(sizes[0]["y"], sizes[0]["x"]) < _WINDOW:
        raise RatesimError(f"SSIM needs images of at least {_WINDOW} pixels a side.")
    scores = xr.apply_ufunc(compare, *pair, input_core_dims=[_IMAGE_DIMS] * 2, vectorize=True)
    return scores.rename("ssim")


def _labelled(images: ArrayLike) -> xr.DataArray:
    if isinstance(images, xr.DataArray) and set(_IMAGE_DIMS) <= set(images.dims):
        return images
    array = np.asarray(images)
    if array.ndim not in (3, 4):
        raise RatesimError(
            f"Images need the axes (trial, channel, y, x), but these have shape {array.shape}."
        )
    return xr.DataArray(array, dims=["trial", *_IMAGE_DIMS][-array.ndim :])
