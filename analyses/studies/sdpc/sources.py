"""Which images the study learns from, and which it measures on."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ratesim import RatesimError, data
from ratesim.data.stl10 import IMAGE_BYTES, find_stl10

FACE_SHAPE = (112, 92)
TRAINING_IMAGES = 2000
_AT_ONCE = 100


@dataclass(frozen=True)
class Source:
    """Raw test images, and preprocessed training images if dictionaries are to be learnt."""

    title: str
    test: np.ndarray
    train: np.ndarray | None = None


def natural_images(folder: Path | None, train: bool, most: int) -> Source:
    """STL-10 if the folder holds it, else the folder's pictures, else the bundled photographs."""
    if folder is None:
        return Source("scikit-image's photographs", data.sample_photographs())
    if not holds_stl10(folder):
        return _from_pictures(folder, (96, 96), False, train)
    learn_from = _preprocessed(_first_images(folder, "train", TRAINING_IMAGES)) if train else None
    return Source("STL-10", _first_images(folder, "test", most), learn_from)


def face_images(folder: Path | None, train: bool) -> Source:
    """The folder's pictures, else the bundled portraits."""
    if folder is None:
        return Source("one portrait from scikit-image", data.sample_portraits())
    return _from_pictures(folder, FACE_SHAPE, True, train)


def holds_stl10(folder: Path) -> bool:
    """Whether either of STL-10's image files is there."""
    return any(find_stl10(folder, split) for split in ("train", "test"))


def _first_images(folder: Path, split: str, most: int) -> np.ndarray:
    """The whole test set would take 0.9 GB."""
    path = find_stl10(folder, split)
    held = path.stat().st_size // IMAGE_BYTES if path else 0
    return data.load_stl10(folder, split, min(most, held))


def _from_pictures(folder: Path, shape: tuple[int, int], grey: bool, train: bool) -> Source:
    """The last fifth is held out, which for a folder per person keeps the people apart."""
    images = data.load_images(folder, shape, grey=grey, count=TRAINING_IMAGES * 5 // 4)
    title = f"the pictures in '{folder.resolve().name}'"
    # Last first, so that the same images are measured with and without training.
    if not train:
        return Source(title, images[::-1])
    if len(images) < 2:
        raise RatesimError(f"Training needs a picture to test on as well, but '{folder}' has one.")
    held_out = max(1, len(images) // 5)
    return Source(title, images[::-1][:held_out], _preprocessed(images[:-held_out]))


def _preprocessed(images: np.ndarray) -> np.ndarray:
    firsts = range(0, len(images), _AT_ONCE)
    return np.concatenate([data.preprocess(images[i : i + _AT_ONCE]) for i in firsts])
