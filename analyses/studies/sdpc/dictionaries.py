"""The study's two architectures, how they are trained, and the shipped result."""

from dataclasses import dataclass
from importlib.resources import as_file, files
from typing import Any

import numpy as np
import xarray as xr

from ratesim import RatesimError
from ratesim.analyses.studies.report import Report
from ratesim.analyses.studies.sdpc.resuming import checkpoint_path
from ratesim.models import sdpc

GAIN = 1.25
STEPS = 500


@dataclass(frozen=True)
class Architecture:
    """The paper's sizes, and the side of the crops for layer 1 alone and for both layers."""

    kernel: int
    stride: int
    sparseness: tuple[float, float]
    crops: tuple[int, int]

    def untrained(self, colours: int, seed: int) -> list[sdpc.Layer]:
        """Both layers, with random atoms."""
        square = (self.kernel, self.kernel)
        lower, upper = self.sparseness
        return [
            sdpc.Layer.random((64, colours, *square), lower, self.stride, GAIN, seed=2 * seed),
            sdpc.Layer.random((128, 64, *square), upper, seed=2 * seed + 1),
        ]


ARCHITECTURES = {
    "natural": Architecture(kernel=8, stride=2, sparseness=(0.4, 1.6), crops=(32, 56)),
    "faces": Architecture(kernel=9, stride=3, sparseness=(0.3, 1.6), crops=(39, 81)),
}


def pretrained(name: str = "natural") -> list[sdpc.Layer]:
    """Two layers that come with ratesim.

    Parameters
    ----------
    name
        ``"natural"`` for colour images, trained on STL-10, or ``"faces"`` for grey ones, trained
        on the ORL faces. Both expect images from `ratesim.data.preprocess`.
    """
    if name not in ARCHITECTURES:
        raise RatesimError(f"There are no dictionaries {name!r}. Choose 'natural' or 'faces'.")
    with as_file(files(__package__) / "trained" / f"{name}.npz") as path:
        return sdpc.load_layers(path)


def train(
    report: Report, name: str, images: np.ndarray, steps: int, seed: int, **on: Any
) -> tuple[list[sdpc.Layer], xr.Dataset]:
    """Learn layer 1 alone and then both layers, for `steps` batches each, or resume doing so."""
    design = ARCHITECTURES[name]
    first, second = design.untrained(images.shape[1], seed)
    (first,), alone = sdpc.learn(
        [first],
        images,
        steps=steps,
        crop=design.crops[0],
        turn=(0.2, 0.01),
        seed=2 * seed,
        checkpoint=checkpoint_path(report, name + "-{}-layer1.npz", images, steps, seed),
        **on,
    )
    layers, together = sdpc.learn(
        [first, second],
        images,
        steps=steps,
        crop=design.crops[1],
        batch_size=12,
        turn=[(0.02, 0.005), (0.2, 0.03)],
        seed=2 * seed + 1,
        checkpoint=checkpoint_path(report, name + "-{}-both.npz", images, steps, seed),
        **on,
    )
    # The study goes on from the file, so that its results are those of what can be shipped.
    path = report.path(f"dictionaries/{name}.npz")
    sdpc.save_layers(path, layers, dtype="float16")
    together = together.assign_coords(step=together.step + steps)
    return sdpc.load_layers(path), xr.concat([alone, together], "step", join="outer")
