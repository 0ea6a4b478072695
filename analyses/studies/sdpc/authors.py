"""The protocol of the authors' notebook: their dictionaries, preprocessing and inference.

It serves only to compare their figures with ours. Their dictionaries state no licence, so they are
read from the user's file and never bundled.
"""

import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from scipy import fft, ndimage

import ratesim as rs
from ratesim.data import fade_border, z_score
from ratesim.models import sdpc
from ratesim.models.sdpc.circuit import ERROR_UNITS, gain_map
from ratesim.models.sdpc.inference import MAP_DIMS
from ratesim.models.sdpc.layers import map_shapes

IMAGES = 1200
BATCH_SIZE = 40
TEST_SPARSENESS = 0.3
LEFT_OUT = [1, 5, 12, 14, 15, 17, 28, 30, 35, 37, 45, 47, 61]
_SHAPES = {"D1": (64, 3, 8, 8), "D2": (128, 64, 8, 8), "v": (64,)}
_STEPS = (1 / 37.3, 1 / 505)  # over the largest eigenvalues of their dictionaries
_SMALL_CHANGE = 0.005
_FEWEST_STEPS, _MOST_STEPS = 5, 1000

# Textbook FISTA: a fixed step from the extrapolated point z, and momentum that never restarts.
_FISTA = """
    g = prev(g_next)
    z = prev(z_next)
    g_next = relu(z + step * (feedforward + feedback - k * z - sparseness))
    pace = 1 + prev(gained) : 1 (shared)
    gained = (sqrt(1 + 4 * pace**2) - 1) / 2 : 1 (shared)
    z_next = g_next + (pace - 1) / (gained + 1) * (g_next - g)
    feedforward : 1
    feedback = k * expected / gain
    expected : 1
    dloss/dt = k * sum((z - expected / gain)**2) - loss : 1 (shared)
"""
# With Euler's step of 1, `loss` holds the last iteration's value, and is read at no cost.
_ERRORS = ERROR_UNITS + "dloss/dt = sum(e * e) - loss : 1 (shared)"


def load(path: str | os.PathLike[str]) -> list[sdpc.Layer]:
    """Their STL-10 layers, at the sparseness of training, from a ``.npz`` of D1, D2 and v."""
    wanted = ", ".join(f"{name} of shape {shape}" for name, shape in _SHAPES.items())
    try:
        with Path(path).expanduser().open("rb") as file, np.lib.npyio.NpzFile(file) as saved:
            arrays = {name: saved[name] for name in _SHAPES}
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise rs.RatesimError(
            f"--authors needs a .npz file with {wanted}. Cannot read '{path}': {error}"
        ) from error
    for name, array in arrays.items():
        if array.shape != _SHAPES[name]:
            raise rs.RatesimError(f"--authors needs {wanted}, but {name} has {array.shape}.")
    return [sdpc.Layer(arrays["D1"], 0.4, 2, arrays["v"]), sdpc.Layer(arrays["D2"], 1.6)]


def preprocess(raw: np.ndarray) -> np.ndarray:
    """As `ratesim.data.preprocess`, with their whitening and their contrast normalisation."""
    height, width = raw.shape[-2:]
    # A centred grid on an unshifted spectrum, which favours diagonals.
    f = np.hypot(np.linspace(-0.5, 0.5, height)[:, None], np.linspace(-0.5, 0.5, width))
    gain = (f * np.exp(-((f / 0.5) ** 4)))[:, : width // 2 + 1]
    white = fft.irfft2(fft.rfft2(raw.astype(float)) * gain, (height, width))

    def local(values: np.ndarray) -> np.ndarray:
        # Their window sums to 1 over all pairs of colours, so it gives a third of the local mean.
        grey = values.mean(axis=1, keepdims=True) / 3
        return ndimage.gaussian_filter(grey, 2, mode="constant", radius=4, axes=(-2, -1))

    centred = white - local(white)
    deviation = np.sqrt(local(centred**2))
    floor = deviation.mean((1, 2, 3), keepdims=True) + np.finfo(float).tiny
    return fade_border(z_score(centred / np.maximum(deviation, floor))).astype(np.float32)


def network(layers: Sequence[sdpc.Layer], image_shape: Sequence[int], k: float) -> rs.Network:
    """One or two layers under their FISTA, in which layer 2 sees layer 1's new point."""
    shapes = map_shapes(layers, image_shape)
    objects: list[Any] = []
    below = None
    for n, layer in enumerate(layers, 1):
        params = {"sparseness": layer.sparseness, "step": _STEPS[n - 1]}
        params |= {"k": k if n == 1 else 0, "gain": gain_map(layer, shapes[n])}
        error = rs.Population(shapes[n - 1], _ERRORS, name=f"error{n}")
        units = rs.Population(shapes[n], _FISTA, name=f"layer{n}", params=params)
        atoms = rs.connect.conv2d(layer.atoms, stride=layer.stride)
        up = _synapses(error, units, "feedforward_post = w * e_pre", atoms)
        objects += [error, units, up, _synapses(units, error, "prediction_post = w * z_pre", up.T)]
        if below is not None:
            copy = rs.connect.one_to_one(weight=1.0)
            objects += [
                _synapses(below, error, "target_post = w * gain_pre * z_next_pre", copy),
                _synapses(units, below, "expected_post = w * z_pre", up.T),
            ]
        below = units
    return rs.Network(*objects, dt=1, method="euler")


def infer(
    net: rs.Network, images: np.ndarray, steps: int | None = None, **on: Any
) -> tuple[np.ndarray, np.ndarray, int]:
    """Layer 1's z and g, and the iterations taken: `steps`, or as many as their rule gives.

    The rule stops a batch once each layer's squared errors change by under 0.5% in an iteration.
    """
    target = xr.DataArray(images, dims=("trial", *MAP_DIMS))
    sim = net.simulator(inputs={"error1.target": target}, dtype="float32", progress=False, **on)
    if steps is None:
        steps, before = 0, np.full(2, np.nan)
        while steps < _MOST_STEPS:
            sim.step()
            steps += 1
            lower = sim["error1.loss"] + sim["layer1.loss"]
            now = np.array([lower.sum(dtype=float), sim["error2.loss"].sum(dtype=float)])
            if steps >= _FEWEST_STEPS and (abs(now - before) <= _SMALL_CHANGE * before).all():
                break
            before = now
    else:
        sim.step(steps)
    return sim["layer1.z"], sim["layer1.g"], steps


def _synapses(pre: rs.Population, post: rs.Population, line: str, w: Any) -> rs.Synapses:
    return rs.Synapses(pre, post, f"{line} : 1 (summed)", w=w)
