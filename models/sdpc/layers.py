"""What defines a layer, apart from the size of the image: its dictionary and three numbers."""

import os
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import ratesim as rs


@dataclass(frozen=True, eq=False)
class Layer:
    """One layer of Sparse Deep Predictive Coding.

    Attributes
    ----------
    atoms
        The dictionary, as (atom, channel of the layer below, y, x). Atoms should have norm 1.
    sparseness
        The cost of activity (lambda), which acts as a threshold.
    stride
        The spacing of the units, in positions of the layer below.
    gain
        Multiplies the activity that the layer above has to explain, which makes up for the
        threshold's shrinkage. One number, or one for each atom.
    """

    atoms: np.ndarray
    sparseness: float
    stride: int = 1
    gain: ArrayLike = 1.0

    def __post_init__(self) -> None:
        atoms, gain = np.array(self.atoms, dtype=float), np.array(self.gain, dtype=float)
        if atoms.ndim != 4 or not atoms.size:
            raise rs.RatesimError(
                f"A layer's atoms need the shape (atom, channel, y, x), not {atoms.shape}."
            )
        if not (np.isfinite(atoms).all() and atoms.any()):
            raise rs.RatesimError("A layer's atoms must be finite, and not all zero.")
        if not self.sparseness >= 0:
            raise rs.RatesimError(f"`sparseness` must be 0 or more, not {self.sparseness}.")
        if not isinstance(self.stride, Integral) or self.stride < 1:
            raise rs.RatesimError(f"`stride` must be a positive integer, not {self.stride}.")
        if gain.shape not in ((), (len(atoms),)) or not (gain > 0).all():
            raise rs.RatesimError(
                f"`gain` must be one positive number, or one for each of the {len(atoms)} atoms."
            )
        object.__setattr__(self, "atoms", atoms)
        object.__setattr__(self, "gain", gain if gain.ndim else float(gain))

    @classmethod
    def random(
        cls,
        shape: tuple[int, int, int, int],
        sparseness: float,
        stride: int = 1,
        gain: ArrayLike = 1.0,
        *,
        seed: int = 0,
    ) -> "Layer":
        """A layer whose atoms, of the given `shape`, are white noise of norm 1."""
        atoms = np.random.default_rng(seed).standard_normal(shape)
        return cls(unit_norm(atoms), sparseness, stride, gain)


def unit_norm(atoms: np.ndarray) -> np.ndarray:
    """Each atom divided by its norm. One that is zero stays so."""
    norms = np.sqrt(np.sum(atoms**2, axis=(1, 2, 3), keepdims=True))
    return atoms / np.where(norms > 0, norms, 1)


def map_shapes(layers: Sequence[Layer], image_shape: Sequence[int]) -> list[tuple[int, ...]]:
    """The (channel, y, x) shape of the image, and then that of each layer's activity."""
    if not layers or not all(isinstance(layer, Layer) for layer in layers):
        raise rs.RatesimError("`layers` must be a list of one or more `sdpc.Layer`.")
    if len(image_shape) != 3:
        raise rs.RatesimError(f"An image's shape is (channel, y, x), not {tuple(image_shape)}.")
    shapes = [tuple(image_shape)]
    for number, layer in enumerate(layers, 1):
        (count, channels, *kernel), (given, *size) = layer.atoms.shape, shapes[-1]
        if channels != given or np.less(size, kernel).any():
            raise rs.RatesimError(
                f"The atoms of layer {number} have the (channel, y, x) shape "
                f"{layer.atoms.shape[1:]}, which does not fit its input of shape {shapes[-1]}."
            )
        spans = zip(size, kernel, strict=True)
        shapes.append((count, *((n - k) // layer.stride + 1 for n, k in spans)))
    return shapes


def save_layers(
    path: str | os.PathLike[str], layers: Sequence[Layer], *, dtype: DTypeLike = "float64"
) -> None:
    """Write layers to a ``.npz`` file, with their atoms as `dtype`."""
    arrays: dict[str, Any] = {}
    for number, layer in enumerate(layers, 1):
        fields = vars(layer) | {"atoms": layer.atoms.astype(dtype)}
        arrays |= {f"{name}{number}": value for name, value in fields.items()}
    with rs.storage.atomic(path) as scratch, scratch.open("wb") as file:
        np.savez_compressed(file, **arrays)


def load_layers(path: str | os.PathLike[str]) -> list[Layer]:
    """Read what `save_layers` wrote."""
    try:
        with open(path, "rb") as file, np.load(file) as saved:
            depth = max(1, sum(name.startswith("atoms") for name in saved))
            return [
                Layer(
                    saved[f"atoms{n}"],
                    float(saved[f"sparseness{n}"]),
                    int(saved[f"stride{n}"]),
                    saved[f"gain{n}"],
                )
                for n in range(1, depth + 1)
            ]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise rs.RatesimError(f"Cannot read SDPC layers from '{path}': {error}") from error
