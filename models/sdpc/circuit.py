"""The populations and synapses of Sparse Deep Predictive Coding."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import ratesim as rs
from ratesim.models.sdpc.layers import Layer, map_shapes

ERROR_UNITS = """
    e = target - prediction
    target : 1          # the image, or the activity of the layer below
    prediction : 1
"""

# `force` is minus the gradient of the layer's loss. At the optimum it is zero for an active unit,
# and not positive for a silent one.
TOP_LAYER = """
    force = feedforward - sparseness
"""
LOWER_LAYER = """
    force = feedforward + feedback - k * g - sparseness
    feedback : 1
"""
EVERY_LAYER = """
    feedforward : 1
    residual = where(g > 0, abs(force), relu(force))
"""

# The force is affine in g, so that at FISTA's extrapolated point follows from the last two.
# Only g, which is sparse, then passes through the synapses.
FISTA = """
    g = prev(g_next)
    move = prev(next_move)
    change = force - prev(force)
    moved = sum(move * move) : 1 (shared)
    # Momentum builds up while the moves go downhill, and restarts when one does not.
    streak = where(sum(move * force) > 0, prev(streak) + 1, 0) : 1 (shared)
    momentum = streak / (streak + 3) : 1 (shared)
    # The step follows the curvature along the last move, which few active units keep low.
    fitting = 0.5 * moved / maximum(abs(sum(move * change)), 1e-30) : 1 (shared)
    grown = minimum((1.01 + 2 / (t + 1)) * prev(eta), max_step) : 1 (shared)
    eta = where(moved > 0, minimum(fitting, grown), max_step / 50) : 1 (shared)
    g_next = relu(g + momentum * move + eta * (force + momentum * change))
    next_move = g_next - g
"""

RATE = """
    du/dt = (-u + g + sparseness + force) / tau : 1
    g = relu(u - sparseness)
"""


def network(
    layers: Sequence[Layer],
    image_shape: Sequence[int],
    *,
    feedback: float = 1.0,
    dynamics: str = "fista",
    tau: Any = 10 * rs.ms,
    dt: Any = None,
) -> rs.Network:
    """Build a Sparse Deep Predictive Coding network (Boutin et al., arXiv:1902.07651).

    Layer n is the population ``layer<n>``, with activity ``g`` and the parameters ``sparseness``,
    and below the top ``k`` and ``gain``. The population ``error<n>`` holds ``e``, what layer n
    leaves unexplained of its input. The image is ``error1.target``.

    Parameters
    ----------
    layers
        From the bottom up.
    image_shape
        (channel, y, x).
    feedback
        The strength k of the feedback onto every layer but the top one.
    dynamics
        ``"fista"`` takes accelerated discrete steps. ``"rate"`` is a continuous-time network of
        leaky units with potential ``u``. Both have the same fixed point.
    tau, dt
        The rate network's time constant and step. By default the step is a stable one for these
        dictionaries and this `feedback`.
    """
    if dynamics not in ("fista", "rate"):
        raise rs.RatesimError(f"`dynamics` is 'fista' or 'rate', not {dynamics!r}.")
    if not feedback >= 0:
        raise rs.RatesimError(f"`feedback` must be 0 or more, not {feedback}.")
    if dynamics == "fista" and dt is not None:
        raise rs.RatesimError("FISTA counts iterations, so it takes no `dt`. Use dynamics='rate'.")
    shapes = map_shapes(layers, image_shape)
    objects: list[Any] = []
    below = None
    for n, layer in enumerate(layers, 1):
        params: dict[str, Any] = {"sparseness": layer.sparseness}
        if n < len(layers):
            params |= {"k": feedback, "gain": gain_map(layer, shapes[n])}
        if dynamics == "fista":
            params["max_step"] = 1 / np.sum(layer.atoms**2, axis=(1, 2, 3)).max()
        else:
            params["tau"] = tau
        equations = (
            (LOWER_LAYER if n < len(layers) else TOP_LAYER)
            + EVERY_LAYER
            + (FISTA if dynamics == "fista" else RATE)
        )
        error = rs.Population(shapes[n - 1], ERROR_UNITS, name=f"error{n}")
        units = rs.Population(shapes[n], equations, name=f"layer{n}", params=params)
        dictionary = rs.connect.conv2d(layer.atoms, stride=layer.stride)
        up = _synapses(error, units, "feedforward_post = w * e_pre", dictionary)
        down = _synapses(units, error, "prediction_post = w * g_pre", up.T, effect=-1)
        objects += [error, units, up, down]
        if below is not None:
            copy = rs.connect.one_to_one(weight=1.0)
            objects += [
                _synapses(below, error, "target_post = w * gain_pre * g_pre", copy),
                _synapses(units, below, "feedback_post = w * g_pre * k_post / gain_post", up.T),
            ]
        below = units
    if dynamics == "fista":
        return rs.Network(*objects, dt=1)
    return rs.Network(*objects, dt=tau * _stable_fraction(layers, feedback) if dt is None else dt)


def gain_map(layer: Layer, shape: Sequence[int]) -> Any:
    """A layer's gain as a parameter of its population."""
    if np.ndim(layer.gain) == 0:
        return layer.gain
    return np.broadcast_to(np.reshape(layer.gain, (-1, 1, 1)), shape)


def _synapses(
    pre: rs.Population, post: rs.Population, line: str, w: Any, effect: int = 1
) -> rs.Synapses:
    return rs.Synapses(pre, post, f"{line} : 1 (summed)", w=w, effect=effect)


def _stable_fraction(layers: Sequence[Layer], feedback: float) -> float:
    """A round dt / tau below half of Euler's limit; the other half is for the layers' coupling."""
    limit = 1 / max(1, feedback + max(map(_largest_eigenvalue, layers)))
    decade = 10.0 ** math.floor(math.log10(limit))
    return max(digit * decade for digit in (1, 2, 5) if digit == 1 or digit * decade <= limit)


def _largest_eigenvalue(layer: Layer) -> float:
    """That of D D' on an unbounded map, where each spatial frequency is a small matrix."""
    stride, size = layer.stride, 2 * max(layer.atoms.shape[2:])
    phases = [layer.atoms[..., y::stride, x::stride] for y, x in np.ndindex(stride, stride)]
    spectra = np.concatenate([np.fft.rfft2(p, (size, size)) for p in phases if p.size], axis=1)
    return float(np.linalg.matrix_norm(spectra.transpose(2, 3, 0, 1), ord=2).max() ** 2)
