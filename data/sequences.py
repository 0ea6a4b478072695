"""Predictable sequences of labelled images (de Groot 2020, section 3.4)."""

from collections.abc import Iterator, Sequence
from numbers import Integral, Real

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from ratesim import RatesimError

Seed = int | Sequence[int]


def sequence_indices(
    labels: ArrayLike,
    *,
    length: int = 9,
    shuffled: bool = False,
    reliability: float = 1,
    seed: Seed = 0,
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
    reliability
        The probability that a step follows the order. Otherwise its class is drawn from all
        classes alike, and the order goes on from there. 0 is the same as `shuffled`.
    seed
        A number or several, such as ``(run, epoch)``.

    Returns
    -------
    Integers of shape (trial, time).
    """
    check_count("length", length)
    if shuffled and reliability not in (0, 1):
        raise RatesimError(f"shuffled=True is a reliability of 0, not {reliability}. Give one.")
    classes, class_of_image = _classes(labels)
    rng = np.random.default_rng(seed)
    shape = (len(class_of_image) // length, length)
    offsets = lasting_choices(rng, len(classes), shape, 0 if shuffled else reliability)
    wanted = (offsets + np.arange(length)) % len(classes)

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
    reliability: float = 1,
    seed: Seed = 0,
) -> xr.DataArray:
    """One epoch of sequences, ready to be an input of ``net.run``.

    Parameters
    ----------
    images
        (image, ...) of any size. Each is flattened, and its values are kept as they are.
    labels, length, shuffled, reliability, seed
        As for `sequence_indices`.
    units
        Pad each image with zeros to this many values.

    Returns
    -------
    (trial, time, unit), with each image's class as the coordinate ``label``.
    """
    indices = sequence_indices(
        labels, length=length, shuffled=shuffled, reliability=reliability, seed=seed
    )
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
    reliability: float = 1,
    seed: Seed = 0,
) -> Iterator[np.ndarray]:
    """The sequences of `image_sequences` in batches for training, made as they are needed.

    Each batch has shape (`batch_size`, time, unit). An incomplete last one is dropped.
    """
    check_count("batch_size", batch_size)
    indices = sequence_indices(
        labels, length=length, shuffled=shuffled, reliability=reliability, seed=seed
    )
    flat = _flatten(images, labels, units)
    count = len(indices) // batch_size
    if not count:
        raise RatesimError(
            f"The images give {len(indices)} sequences, too few for one batch of {batch_size}."
        )
    return (_gather(flat, batch, units) for batch in np.split(indices[: count * batch_size], count))


def scale_variation(images: ArrayLike, labels: ArrayLike, factor: float) -> np.ndarray:
    """The images with `factor` times their difference from the median image of their class.

    At 0 all images of a class are the same, and at 1 they are as given. The medians stay.
    """
    if not isinstance(factor, Real) or not 0 <= float(factor) < np.inf:
        raise RatesimError(f"factor must be a finite number of at least 0, not {factor!r}.")
    classes, class_of_image = _classes(labels)
    flat = _flatten(images, labels, None)
    flat = flat.astype(np.result_type(flat, np.float32))
    medians = np.array([np.median(flat[class_of_image == k], axis=0) for k in range(len(classes))])
    scaled = factor * flat + (1 - factor) * medians[class_of_image]
    return scaled.astype(flat.dtype).reshape(np.shape(images))


def lasting_choices(
    rng: np.random.Generator, options: int, shape: tuple[int, int], reliability: float
) -> np.ndarray:
    """Choices over (trial, time), each kept with probability `reliability` or else drawn anew."""
    if not isinstance(reliability, Real) or not 0 <= float(reliability) <= 1:
        raise RatesimError(f"reliability is a probability from 0 to 1, not {reliability!r}.")
    if reliability == 1:
        return np.broadcast_to(rng.integers(options, size=(shape[0], 1)), shape)
    choices = rng.integers(options, size=shape)
    if reliability == 0:
        return choices
    drawn_at = np.where(rng.random(shape) < reliability, 0, np.arange(shape[1]))
    return np.take_along_axis(choices, np.maximum.accumulate(drawn_at, axis=1), axis=1)


def _classes(labels: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    labels = np.asarray(labels)
    if labels.ndim != 1 or not labels.size:
        raise RatesimError(f"labels needs one class for each image, but has shape {labels.shape}.")
    if np.any(labels != labels):
        raise RatesimError("labels holds NaN. Leave out the images that have no class.")
    return np.unique(labels, return_inverse=True)


def check_count(name: str, value: int) -> None:
    """Refuse what is not a positive whole number."""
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
