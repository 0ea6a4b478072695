"""Predictable sequences of labelled images (de Groot 2020, section 3.4)."""

from collections.abc import Iterator, Sequence
from numbers import Integral

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from ratesim import RatesimError

Seed = int | Sequence[int]


def sequence_indices(
    labels: ArrayLike, *, length: int = 9, shuffled: bool = False, seed: Seed = 0
) -> np.ndarray:
    """One epoch of sequences, as indices into `labels`.

    A sequence starts at a random class and steps through the classes in sorted order, from the
    last back to the first. Images are drawn without replacement, and the epoch ends with the last
    whole sequence before a class runs out.

    Parameters
    ----------
    labels
        The class of each image: numbers or names.
    length
        Steps in a sequence.
    shuffled
        Draw the class of every step independently, so that nothing can be predicted.
    seed
        A number or several, such as ``(run, epoch)``.

    Returns
    -------
    Integers of shape (trial, time).
    """
    _check_count("length", length)
    labels = np.asarray(labels)
    if labels.ndim != 1 or not labels.size:
        raise RatesimError(f"labels needs one class for each image, but has shape {labels.shape}.")
    if np.any(labels != labels):
        raise RatesimError("labels holds NaN. Leave out the images that have no class.")
    classes, class_of_image = np.unique(labels, return_inverse=True)
    rng = np.random.default_rng(seed)
    shape = (len(labels) // length, length if shuffled else 1)
    wanted = (rng.integers(len(classes), size=shape) + np.arange(length)) % len(classes)

    indices = np.full(wanted.size, -1)
    for number in range(len(classes)):
        places = np.flatnonzero(wanted == number)
        drawn = rng.permutation(np.flatnonzero(class_of_image == number))[: len(places)]
        indices[places[: len(drawn)]] = drawn
    sequences = indices.reshape(-1, length)
    sequences = sequences[np.logical_and.accumulate((sequences >= 0).all(axis=1))]
    if not len(sequences):
        counts = np.bincount(class_of_image)
        raise RatesimError(
            f"There are too few images for a sequence of {length}: "
            f"class '{classes[counts.argmin()]}' has {counts.min()}."
        )
    return sequences


def image_sequences(
    images: ArrayLike,
    labels: ArrayLike,
    *,
    length: int = 9,
    units: int | None = None,
    shuffled: bool = False,
    seed: Seed = 0,
) -> xr.DataArray:
    """One epoch of sequences, ready to be an input of ``net.run``.

    Parameters
    ----------
    images
        (image, ...) of any size. Each is flattened, and its values are kept as they are.
    labels, length, shuffled, seed
        As for `sequence_indices`.
    units
        Pad each image with zeros to this many values.

    Returns
    -------
    (trial, time, unit), with each image's class as the coordinate ``label``.
    """
    indices = sequence_indices(labels, length=length, shuffled=shuffled, seed=seed)
    frames = _gather(_flatten(images, labels, units), indices, units)
    coords = {"label": (("trial", "time"), np.asarray(labels)[indices])}
    return xr.DataArray(frames, dims=("trial", "time", "unit"), coords=coords)


def sequence_batches(
    images: ArrayLike,
    labels: ArrayLike,
    *,
    batch_size: int = 32,
    length: int = 9,
    units: int | None = None,
    shuffled: bool = False,
    seed: Seed = 0,
) -> Iterator[np.ndarray]:
    """The sequences of `image_sequences` in batches for training, made as they are needed.

    Each batch has shape (`batch_size`, time, unit). An incomplete last one is dropped.
    """
    _check_count("batch_size", batch_size)
    indices = sequence_indices(labels, length=length, shuffled=shuffled, seed=seed)
    flat = _flatten(images, labels, units)
    count = len(indices) // batch_size
    if not count:
        raise RatesimError(
            f"The images give {len(indices)} sequences, too few for one batch of {batch_size}."
        )
    return (_gather(flat, batch, units) for batch in np.split(indices[: count * batch_size], count))


def _check_count(name: str, value: int) -> None:
    if not isinstance(value, Integral) or value < 1:
        raise RatesimError(f"{name} must be a whole number of at least 1, not {value!r}.")


def _flatten(images: ArrayLike, labels: ArrayLike, units: int | None) -> np.ndarray:
    try:
        stack = np.atleast_1d(images)
    except ValueError as error:
        raise RatesimError("The images differ in size. Resize them to one shape.") from error
    if len(stack) != np.size(labels):
        raise RatesimError(f"There are {len(stack)} images, but {np.size(labels)} labels.")
    flat = stack.reshape(len(stack), -1)
    if units is not None and units < flat.shape[1]:
        raise RatesimError(f"An image has {flat.shape[1]} values, too many for {units} units.")
    return flat


def _gather(flat: np.ndarray, indices: np.ndarray, units: int | None) -> np.ndarray:
    padding = 0 if units is None else units - flat.shape[1]
    frames = flat[indices]
    return np.pad(frames, ((0, 0), (0, 0), (0, padding))) if padding else frames
