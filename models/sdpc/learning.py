"""Local dictionary learning: each atom follows the correlation of its units with their error."""

import os
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from tqdm.auto import tqdm

import ratesim as rs
from ratesim.models.sdpc.circuit import network
from ratesim.models.sdpc.inference import MAP_DIMS
from ratesim.models.sdpc.layers import Layer, unit_norm
from ratesim.storage import StopSignals, atomic, fingerprint, format1
from ratesim.units import magnitude_in, registry

_CHECKPOINT_EVERY = 20
_PATIENCE = 5  # batches that an atom may stay silent before it is seeded afresh
_CENTRING = 0.1  # the window's loss at a kernel's edge, for each radian turned
_MEASURES = ("error", "active", "silent")


def learn(
    layers: Sequence[Layer],
    images: ArrayLike,
    *,
    steps: int,
    crop: int | None = None,
    batch_size: int = 16,
    turn: ArrayLike = (0.2, 0.01),
    feedback: float = 1.0,
    iterations: int = 30,
    seed: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    backend: str = "numba",
    device: Any = None,
    progress: bool = True,
) -> tuple[list[Layer], xr.Dataset]:
    """Learn the atoms of all `layers` together.

    Each step infers the activity for a batch, and turns every atom by a fixed angle towards its
    Hebbian term, so that rare atoms learn as fast as common ones. A faint window keeps atoms
    centred in their kernels, and one that stays silent restarts from a patch of the error.

    Parameters
    ----------
    layers
        The starting point, which is left as it is. See `Layer.random`.
    images
        Preprocessed, as (image, channel, y, x).
    steps, batch_size
        The number of batches, and their size.
    crop
        Learn from random squares of this side with faded borders, rather than from whole images.
    turn
        The angle (in radians, or a quantity) at the first and the last step, between which it falls
        geometrically: one such pair, or one for each layer.
    feedback, iterations
        The strength of feedback, and the number of FISTA iterations for each batch.
    checkpoint
        A file that holds the progress. If it exists, learning resumes from it, with the same
        result as if never interrupted. One from other images or settings is an error.
    backend, device
        Where the activity is inferred, as in `Network.run`.

    Returns
    -------
    layers
        With the learnt atoms.
    history
        Over (step, layer): the mean squared ``error``, the share of units that are ``active``,
        and the share of atoms that were ``silent`` in the whole batch.
    """
    pixels = np.ascontiguousarray(images, dtype=np.float32)
    if pixels.ndim != 4 or not len(pixels) or not np.isfinite(pixels).all():
        raise rs.RatesimError(
            f"Learning needs finite images as (image, channel, y, x); the shape is {pixels.shape}."
        )
    if crop is not None and crop > min(pixels.shape[2:]):
        raise rs.RatesimError(f"A crop of {crop} does not fit images of {pixels.shape[2:]}.")
    if min(steps, batch_size, iterations) < 1:
        raise rs.RatesimError("`steps`, `batch_size` and `iterations` must be at least 1.")
    turn = magnitude_in(turn, registry.radian, "`turn`")
    if np.shape(turn) not in ((2,), (len(layers), 2)) or not np.all(np.greater(turn, 0)):
        raise rs.RatesimError("`turn` is a pair of positive angles, or one pair for each layer.")
    first_turns, last_turns = np.broadcast_to(turn, (len(layers), 2)).T
    angles = np.geomspace(first_turns, last_turns, steps)
    shape = pixels.shape[1:] if crop is None else (pixels.shape[1], crop, crop)
    net = network(layers, shape, feedback=feedback)
    # Only a kernel's edge reaches a crop's edge, so sharp crops would pull the atoms off centre.
    taper = 1 - np.linspace(-1, 1, crop, dtype=np.float32) ** 4 if crop else np.ones(1)
    fade = np.outer(taper, taper)

    numbers = range(1, len(layers) + 1)
    given = [pixels, angles, shape, batch_size, feedback, iterations, seed]
    given += [value for layer in layers for value in vars(layer).values()]
    state = {
        "fingerprint": np.array(
            fingerprint([str(seed), *(np.asarray(v, np.float32) for v in given)])
        ),
        "history": np.empty((0, len(layers), len(_MEASURES))),
    }
    for n, layer in zip(numbers, layers, strict=True):
        state |= {f"atoms{n}": unit_norm(layer.atoms), f"idle{n}": np.zeros(len(layer.atoms))}
    if checkpoint is not None:
        state = _resume(Path(checkpoint), state, given)

    def take(step: int) -> None:
        rng = np.random.default_rng([seed, step])
        for n in numbers:
            net[f"error{n}_to_layer{n}"].w = state[f"atoms{n}"]
        batch = _patches(pixels, shape[1:], batch_size, rng) * fade
        rec = net.run(
            iterations,
            inputs={"error1.target": xr.DataArray(batch, dims=("trial", *MAP_DIMS))},
            record=[],
            backend=backend,
            device=device,
            dtype="float32",
            progress=False,
        )
        measures = []
        for n, angle in zip(numbers, angles[step], strict=True):
            error, activity = rec[f"final/error{n}"].e.values, rec[f"final/layer{n}"].g.values
            hebbian = np.asarray(net[f"error{n}_to_layer{n}"].correlate(error, activity))
            atoms = _turned(state[f"atoms{n}"], hebbian, angle)
            silent = ~activity.any(axis=(0, 2, 3))
            idle = np.where(silent, state[f"idle{n}"] + 1, 0)
            for atom in np.flatnonzero(idle >= _PATIENCE):
                atoms[atom] += _strong_patch(error, atoms.shape[2:], rng)
            state.update({f"atoms{n}": unit_norm(atoms), f"idle{n}": idle % _PATIENCE})
            measures.append([np.mean(error**2), np.mean(activity > 0), silent.mean()])
        state["history"] = np.concatenate([state["history"], [measures]])

    done, hidden = len(state["history"]), None if progress else True
    with StopSignals(hold=checkpoint is not None) as signals:
        for step in tqdm(range(done, steps), "learning", steps, initial=done, disable=hidden):
            take(step)
            is_stopping, is_due = bool(signals.waiting), (step + 1) % _CHECKPOINT_EVERY == 0
            if checkpoint is not None and (is_stopping or is_due or step + 1 == steps):
                _save(Path(checkpoint), state)
            if is_stopping:
                signals.deliver()

    history = xr.Dataset(
        {name: (("step", "layer"), state["history"][..., i]) for i, name in enumerate(_MEASURES)},
        coords={"step": np.arange(steps), "layer": numbers},
    )
    return [replace(layers[n - 1], atoms=state[f"atoms{n}"]) for n in numbers], history


def _patches(
    maps: np.ndarray, size: Sequence[int], count: int, rng: np.random.Generator
) -> np.ndarray:
    windows = np.lib.stride_tricks.sliding_window_view(maps, tuple(size), axis=(2, 3))
    image, row, column = (rng.integers(windows.shape[axis], size=count) for axis in (0, 2, 3))
    return windows[image, :, row, column]


def _turned(atoms: np.ndarray, hebbian: np.ndarray, angle: float) -> np.ndarray:
    tangent = hebbian - atoms * np.sum(hebbian * atoms, axis=(1, 2, 3), keepdims=True)
    turned = np.cos(angle) * atoms + np.sin(angle) * unit_norm(tangent)
    return turned * np.exp(-_CENTRING * angle * _squared_radius(atoms.shape[2:]))


def _squared_radius(kernel: Sequence[int]) -> np.ndarray:
    y, x = (np.linspace(-1, 1, side) for side in kernel)
    return y[:, None] ** 2 + x**2


def _strong_patch(error: np.ndarray, kernel: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    """The strongest of some random patches of the error, faded towards its edge."""
    faded = _patches(error, kernel, 16, rng) * np.exp(-_squared_radius(kernel))
    return faded[np.sum(faded**2, axis=(1, 2, 3)).argmax()]


def _resume(path: Path, fresh: dict[str, np.ndarray], given: list[Any]) -> dict[str, np.ndarray]:
    if not path.exists():
        # Find out now, not after the first steps, whether the file can be written.
        _save(path, fresh)
        return fresh
    advice = "Name another file, or delete this one to start again."
    try:
        with path.open("rb") as file, np.load(file) as saved:
            found = saved["fingerprint"]
            if found != fresh["fingerprint"] and found != format1.digest(*given, dtype=np.float32):
                raise rs.RatesimError(
                    f"The checkpoint '{path}' comes from other images, layers or settings. {advice}"
                )
            return dict(saved)
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise rs.RatesimError(f"'{path}' is not a checkpoint of SDPC. {advice}") from error


def _save(path: Path, state: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **state)
