"""What the questions' networks watch: small digits, and movies of photographs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from skimage.transform import downscale_local_mean

from ratesim.analyses.studies.emergent_pc.jobs import BATCH_SIZE, LENGTH
from ratesim.analyses.studies.emergent_pc.trials import Trials
from ratesim.data import LabelledImages, panning_movies, scale_variation, sequence_batches

# The step of a deviant image. From here on the networks have settled, and are measured.
DEVIANT = 5
LATE = slice(DEVIANT, None)
WINDOW = (12, 12)
MOVIE_BATCHES, MOVIE_BATCH_SIZE, TEST_MOVIES = 16, 16, 500
# `sample_photographs` cuts its images from this many photographs, in turn.
PHOTOGRAPHS = 6


@dataclass(frozen=True, eq=False)
class Digits:
    """Sequences of labelled images, in which a step follows the order with `reliability`."""

    train: LabelledImages
    test: LabelledImages
    reliability: float = 1

    @property
    def pixels(self) -> int:
        """The size of an image."""
        return self.train.images[0].size

    @property
    def identity(self) -> list[Any]:
        """All that the training's batches depend on."""
        return [*self.train, self.reliability, BATCH_SIZE, LENGTH]

    def varying(self, factor: float) -> "Digits":
        """The same with `factor` times the variation, about medians that both sets share."""
        images, labels = (np.concatenate(pair) for pair in zip(self.train, self.test, strict=True))
        train, test = np.split(scale_variation(images, labels, factor), [len(self.train.labels)])
        return replace(
            self,
            train=LabelledImages(train, self.train.labels),
            test=LabelledImages(test, self.test.labels),
        )

    def batches(self, shape: tuple[int, ...], seed: int, epoch: int) -> Iterable[np.ndarray]:
        """One epoch, for a population of `shape`."""
        form: dict[str, Any] = {"batch_size": BATCH_SIZE, "length": LENGTH, "units": shape[0]}
        return sequence_batches(
            *self.train, reliability=self.reliability, seed=(seed, epoch), **form
        )

    @cached_property
    def like_training(self) -> Trials:
        """Held-out sequences of this reliability."""
        return Trials(self.train, self.test, reliability=self.reliability)

    @cached_property
    def ordered(self) -> Trials:
        """Held-out sequences that always follow the order."""
        return self.like_training if self.reliability == 1 else Trials(self.train, self.test)

    @cached_property
    def ideal_activity(self) -> float:
        """The late activity per pixel under the best prediction from the last digit's true class.

        That is the median of the training images, each weighted by its chance to come next.
        """
        trials = self.like_training
        classes, kind, counts = np.unique(
            self.train.labels, return_inverse=True, return_counts=True
        )
        follows = np.roll(np.eye(len(classes)), 1, axis=1)
        chances = self.reliability * follows + (1 - self.reliability) / len(classes)
        pixels = self.train.images.reshape(len(kind), -1)
        order = pixels.argsort(axis=0)
        ranked, best = np.take_along_axis(pixels, order, axis=0), []
        for weights in (chances / counts)[:, kind]:
            best.append(
                ranked[(weights[order].cumsum(axis=0) >= 0.5).argmax(axis=0), range(self.pixels)]
            )
        last = np.searchsorted(classes, trials.labels.values[:, DEVIANT - 1 : -1])
        return float(abs(trials.sequences.values[:, LATE] - np.array(best)[last]).mean())


def small_digits(train: LabelledImages, test: LabelledImages) -> Digits:
    """The digits' central box at half the size: 10 x 10 for MNIST, with no unlit rim."""

    def shrunk(part: LabelledImages) -> LabelledImages:
        top, left = (round(side / 7) for side in part.images.shape[1:])
        box = part.images[:, top : -top or None, left : -left or None]
        return LabelledImages(downscale_local_mean(box, (1, 2, 2)), part.labels)

    return Digits(shrunk(train), shrunk(test))


def with_deviant(images: xr.DataArray) -> xr.DataArray:
    """The sequences with one image each from another. So that step shows the same images."""
    deviant = images.copy()
    deviant.values[:, DEVIANT] = np.roll(images.values[:, DEVIANT], 1, axis=0)
    return deviant


@dataclass(frozen=True, eq=False)
class Movies:
    """Pans over grey images. Each seed holds out all the images of another photograph."""

    images: np.ndarray
    reliability: float = 1

    @property
    def identity(self) -> list[Any]:
        """All that the training's batches depend on."""
        return [self.images, self.reliability, MOVIE_BATCHES, MOVIE_BATCH_SIZE, LENGTH]

    def split(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The images to train on, and those to test on."""
        held_out = np.arange(len(self.images)) % PHOTOGRAPHS == seed % PHOTOGRAPHS
        return self.images[~held_out], self.images[held_out]

    def batches(self, shape: tuple[int, ...], seed: int, epoch: int) -> Iterable[np.ndarray]:
        """One epoch, for a population of `shape`."""
        movies = panning_movies(
            self.split(seed)[0],
            MOVIE_BATCHES * MOVIE_BATCH_SIZE,
            WINDOW,
            length=LENGTH,
            reliability=self.reliability,
            channels=shape[0],
            seed=(seed, epoch),
        )
        return np.split(movies.values, MOVIE_BATCHES)

    def steady(self, channels: int, seed: int) -> xr.DataArray:
        """Held-out movies that keep their direction."""
        images = self.split(seed)[1]
        return panning_movies(images, TEST_MOVIES, WINDOW, length=LENGTH, channels=channels)
