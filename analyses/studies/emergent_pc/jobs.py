"""What the study trains: its data, networks, losses and schedules."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

import ratesim as rs
from ratesim.data import LabelledImages, image_sequences, load_mnist, mnist_sample, sequence_batches
from ratesim.data.mnist_cut import cut_sample
from ratesim.models import bathtub, prednet
from ratesim.storage import fingerprint

LENGTH = 9
BATCH_SIZE = 32
EXTRA_UNITS = 64


class Lessons(NamedTuple):
    """What `rs.train` needs of a job: an epoch's batches, the loss, and its other options."""

    batches: Callable[[int], Iterable[dict[str, np.ndarray]]]
    loss: Callable[[Any], Any]
    options: dict[str, Any]


class Trainable(Protocol):
    """One training. It is pickled for a worker."""

    @property
    def name(self) -> str:
        """A file name that tells the jobs of one folder apart."""

    @property
    def folders(self) -> tuple[str, ...]:
        """A name that changes with the data and the settings, and then any that it had before."""

    @property
    def epochs(self) -> int:
        """How long it trains."""

    def untrained(self) -> rs.Network:
        """The network that it starts from."""

    def lessons(self, device: str | None) -> Lessons:
        """Load its data."""


def mean_activity(tensors: Sequence[Any]) -> Any:
    """The thesis's loss: the mean absolute value over trials and units, summed over the steps."""
    return sum(tensor.abs().sum() for tensor in tensors) / sum(t[:, 0].numel() for t in tensors)


@dataclass(frozen=True)
class Architecture:
    """One of the thesis's four networks, and what its loss counts."""

    title: str
    population: str  # the one that receives the image
    counted: tuple[str, ...]


# The slowest first, so that parallel workers finish at about the same time.
MODELS = {
    "lstm": Architecture("LSTM", "error", ("error.a", "rep.r")),
    "bathtub-extra": Architecture("Bathtub", "tub", ("tub.a",)),
    "bathtub": Architecture("Bathtub", "tub", ("tub.a",)),
    "srn": Architecture("SRN", "error", ("error.a", "rep.b")),
}


def untrained(model: str, pixels: int = 784, seed: int = 0) -> rs.Network:
    """The network that a key of `MODELS` names."""
    if model in ("lstm", "srn"):
        return prednet(model, pixels=pixels, units=EXTRA_UNITS, seed=seed)
    return bathtub(pixels + (EXTRA_UNITS if model == "bathtub-extra" else 0), seed=seed)


@dataclass(frozen=True)
class Recipe:
    """Which images to learn from, and how fast."""

    full: bool
    lr: float
    schedule: str | None
    epochs: int = 200
    folder: Path | None = None

    def load(self) -> tuple[LabelledImages, LabelledImages]:
        """The training and the test set."""
        if self.full:
            return load_mnist(self.folder)
        return mnist_sample() if self.folder is None else cut_sample(self.folder)

    def keys(self, train: LabelledImages) -> tuple[str, str]:
        """A name that changes with the recipe and the data, and the one that format 1 gave."""
        recipe, kind = replace(self, folder=None), "full" if self.full else "short"
        old = zlib.crc32(train.labels.data, zlib.crc32(repr(recipe).encode()))
        key = fingerprint([repr(recipe), train.images, train.labels])[:10]
        return f"{kind}-{key}", f"{kind}-{zlib.crc32(train.images.data, old):08x}"

    @cached_property
    def keys_and_pixels(self) -> tuple[tuple[str, str], int]:
        """All that is needed of the training set outside a training, which is not kept."""
        train, _ = self.load()
        return self.keys(train), train.images[0].size

    def __str__(self) -> str:
        decay = f" with {self.schedule} decay" if self.schedule else ""
        return f"{self.epochs} epochs of Adam at a learning rate of {self.lr:g}{decay}"


THESIS = Recipe(full=True, lr=1e-4, schedule=None)
SHORT = Recipe(full=False, lr=1e-3, schedule="cosine")


@dataclass(frozen=True)
class Job:
    """One training on the thesis's digits.

    `objective` is the thesis's "presynaptic" activity, or for a Bathtub its "rates" or its
    synaptic "transmission".
    """

    model: str
    recipe: Recipe
    seed: int = 0
    objective: str = "presynaptic"
    shuffled: bool = False

    @property
    def name(self) -> str:
        """A file name that tells the jobs of one recipe apart."""
        objective = "" if self.objective == "presynaptic" else f"-{self.objective}"
        return f"{self.model}{objective}{'-shuffled' if self.shuffled else ''}-seed{self.seed}"

    @property
    def reads(self) -> tuple[str, ...]:
        """The variables that the loss needs."""
        return {
            "presynaptic": MODELS[self.model].counted,
            "rates": ("tub.h",),
            # What is sent adds up to what is received, and takes a third of the time.
            "transmission": ("tub_to_tub.exc_sent", "tub_to_tub.inh_sent"),
        }[self.objective]

    @property
    def folders(self) -> tuple[str, ...]:
        """The recipe's keys."""
        return self.recipe.keys_and_pixels[0]

    @property
    def epochs(self) -> int:
        """The recipe's epochs."""
        return self.recipe.epochs

    def untrained(self) -> rs.Network:
        """The network that it starts from."""
        return untrained(self.model, self.recipe.keys_and_pixels[1], self.seed)

    def loss(self, outputs: Any) -> Any:
        """The mean absolute value over trials and counted units, summed over the steps."""
        loss = mean_activity([outputs[name] for name in self.reads])
        # exc and inh belong to the same units, and their absolute values add up to exc - inh.
        return 2 * loss if self.objective == "transmission" else loss

    def lessons(self, device: str | None) -> Lessons:
        """The recipe's digits. The thesis's own schedule also follows the test loss."""
        import torch

        train, test = self.recipe.load()
        population = MODELS[self.model].population
        key = f"{population}.x"
        form: dict[str, Any] = {"length": LENGTH, "units": self.untrained()[population].size}
        held_out = torch.tensor(image_sequences(*test, **form).values, device=device)

        def batches(epoch: int) -> Iterable[dict[str, np.ndarray]]:
            drawn = sequence_batches(
                *train,
                batch_size=BATCH_SIZE,
                shuffled=self.shuffled,
                seed=(self.seed, epoch),
                **form,
            )
            return ({key: batch} for batch in drawn)

        def validate(module: Any) -> float:
            with torch.no_grad():
                return float(self.loss(module(LENGTH, {key: held_out}, record=list(self.reads))))

        options = {"lr": self.recipe.lr, "schedule": self.recipe.schedule, "seed": self.seed}
        return Lessons(
            batches, self.loss, {**options, "validate": validate if self.recipe.full else None}
        )
