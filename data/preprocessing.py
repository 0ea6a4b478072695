"""Image preprocessing for models of early vision.

Every function takes images whose last three axes are (channel, y, x), treats each image on its
own, and returns floats in the same layout. Borders are mirrored, so that they make no edges.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import fft, ndimage

from ratesim import RatesimError

_IMAGE_AXES = (-3, -2, -1)


def preprocess(images: ArrayLike) -> NDArray[np.float32]:
    """Whiten, normalise local contrast, z-score, and fade the border.

    Parameters
    ----------
    images
        Shape (..., channel, y, x), on any intensity scale. A blank image gives zeros.
    """
    result = fade_border(z_score(normalize_contrast(whiten(images))))
    return result.astype(np.float32)


def whiten(images: ArrayLike, cutoff: float = 0.5) -> NDArray[np.float64]:
    """Filter by ``f * exp(-(f / cutoff)**4)``, with ``f`` in cycles a pixel."""
    pixels = _as_images(images)
    height, width = pixels.shape[-2:]
    # The cosine transform is the Fourier transform of the mirrored image.
    f = np.hypot(np.arange(height)[:, None] / (2 * height), np.arange(width) / (2 * width))
    # The filter ignores offsets. Removing one first keeps a blank image exactly zero.
    spectrum = fft.dctn(pixels - pixels[..., :1, :1], axes=(-2, -1))
    return fft.idctn(spectrum * f * np.exp(-((f / cutoff) ** 4)), axes=(-2, -1))


def normalize_contrast(images: ArrayLike, size: int = 9, sigma: float = 2.0) -> NDArray[np.float64]:
    """Subtract the local mean, then divide by the local deviation.

    Both are taken over all channels, in a Gaussian window of `size` pixels a side and deviation
    `sigma`. The image's mean deviation is the divisor's floor, so flat regions stay flat.
    """

    def local_mean(values: NDArray[np.float64]) -> NDArray[np.float64]:
        grey = values.mean(axis=-3, keepdims=True)
        return ndimage.gaussian_filter(grey, sigma, radius=size // 2, axes=(-2, -1))

    pixels = _as_images(images)
    centred = pixels - local_mean(pixels)
    deviation = np.sqrt(local_mean(centred**2))
    return _divide(centred, np.maximum(deviation, deviation.mean(_IMAGE_AXES, keepdims=True)))


def z_score(images: ArrayLike) -> NDArray[np.float64]:
    """Give each image mean 0 and deviation 1."""
    pixels = _as_images(images)
    centred = pixels - pixels.mean(_IMAGE_AXES, keepdims=True)
    return _divide(centred, centred.std(_IMAGE_AXES, keepdims=True))


def fade_border(images: ArrayLike, power: float = 10) -> NDArray[np.float64]:
    """Multiply by ``(1 - |x|**power) * (1 - |y|**power)``, with x and y from -1 to 1."""
    pixels = _as_images(images)
    rows, columns = (1 - np.abs(np.linspace(-1, 1, n)) ** power for n in pixels.shape[-2:])
    return pixels * rows[:, None] * columns


def has_black_bars(images: ArrayLike, thickness: int = 2, level: float = 0.03) -> NDArray[np.bool_]:
    """Which raw images have a black bar along an edge, as letterboxed photographs do.

    A bar is `thickness` whole rows or columns below `level` times the image's brightest value.
    """
    brightness = _as_images(images).max(axis=-3)
    dark = brightness <= level * brightness.max(axis=(-2, -1), keepdims=True)
    edges = (
        dark[..., :thickness, :],
        dark[..., -thickness:, :],
        dark[..., :thickness],
        dark[..., -thickness:],
    )
    return np.any([edge.all(axis=(-2, -1)) for edge in edges], axis=0)


def _as_images(images: ArrayLike) -> NDArray[np.float64]:
    pixels = np.asarray(images, dtype=np.float64)
    if pixels.ndim < 3:
        raise RatesimError(
            f"Images need the axes (channel, y, x), but these have shape {pixels.shape}. "
            "For one grey image, pass image[None]."
        )
    if pixels.shape[-1] <= 4 < pixels.shape[-3]:
        raise RatesimError(
            f"Images of shape {pixels.shape} seem to have their colours last, but the layout is "
            "(channel, y, x). Pass np.moveaxis(images, -1, -3)."
        )
    if not np.isfinite(pixels).all():
        raise RatesimError("The images hold NaN or infinite pixels. Fill or drop them first.")
    return pixels


def _divide(values: NDArray[np.float64], scale: NDArray[np.float64]) -> NDArray[np.float64]:
    return values / np.where(scale > 0, scale, 1)
