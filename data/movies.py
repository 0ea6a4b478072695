"""Movies made by moving a window over still images."""

import numpy as np
import xarray as xr
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from ratesim import RatesimError
from ratesim.data.sequences import Seed, check_count, lasting_choices

DIRECTIONS = np.array([(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1) if dy or dx])


def panning_movies(
    images: ArrayLike,
    count: int,
    shape: tuple[int, int] = (16, 16),
    *,
    length: int = 9,
    speed: int = 1,
    reliability: float = 1,
    channels: int | None = None,
    seed: Seed = 0,
) -> xr.DataArray:
    """Movies of a window that pans over a random image, in one of eight directions.

    The window moves by whole pixels and stays inside the image, so no value is interpolated.

    Parameters
    ----------
    images
        (image, channel, y, x), as from `sample_photographs` or `load_images`.
    count, shape, length
        The number of movies, the window's height and width, and the frames in each movie.
    speed
        Pixels a step, along each axis on which the window moves.
    reliability
        The probability that a step keeps the direction. Otherwise it is drawn from all eight.
    channels
        Pad each frame with zeros to this many channels.
    seed
        A number or several, such as ``(run, epoch)``.

    Returns
    -------
    (trial, time, channel, y, x). The coordinate ``image`` is the source's index, and ``top`` and
    ``left`` are the window's place in it.
    """
    pictures = _pictures(images)
    if np.shape(shape) != (2,):
        raise RatesimError(f"shape is the window's (height, width), not {shape!r}.")
    colours = pictures.shape[1]
    channels = colours if channels is None else channels
    counts = {"count": count, "length": length, "speed": speed, "channels": channels}
    for name, value in {**counts, "The height": shape[0], "The width": shape[1]}.items():
        check_count(name, value)
    if channels < colours:
        raise RatesimError(f"The images have {colours} channels, too many for channels={channels}.")
    room, travel = np.subtract(pictures.shape[2:], shape), speed * (length - 1)
    if room.min() < travel:
        raise RatesimError(
            f"A window of {tuple(shape)} that travels {travel} pixels does not fit in images of "
            f"{pictures.shape[2:]}. Lower shape, length or speed."
        )

    rng = np.random.default_rng(seed)
    moves = speed * DIRECTIONS[lasting_choices(rng, len(DIRECTIONS), (count, length), reliability)]
    path = moves.cumsum(axis=1)
    path += rng.integers(-path.min(axis=1), room - path.max(axis=1), endpoint=True)[:, None]
    top, left, chosen = path[..., 0], path[..., 1], rng.integers(len(pictures), size=count)
    windows = sliding_window_view(pictures, tuple(shape), axis=(2, 3))
    frames = np.zeros((count, length, channels, *shape), pictures.dtype)
    frames[:, :, :colours] = windows[chosen[:, None], :, top, left]
    steps = ("trial", "time")
    coords = {"image": ("trial", chosen), "top": (steps, top), "left": (steps, left)}
    return xr.DataArray(frames, dims=(*steps, "channel", "y", "x"), coords=coords)


def _pictures(images: ArrayLike) -> np.ndarray:
    try:
        pictures = np.asarray(images)
    except ValueError as error:
        raise RatesimError("The images differ in size. Resize them to one shape.") from error
    if pictures.ndim != 4 or not pictures.size:
        raise RatesimError(
            f"Images need the axes (image, channel, y, x), but these have shape {pictures.shape}. "
            "For grey images, pass images[:, None]."
        )
    return pictures
