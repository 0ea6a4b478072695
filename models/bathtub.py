"""The Bathtub, a recurrent population with no built-in roles (de Groot 2020), and its variants."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

import ratesim as rs

EQUATIONS = """
    a = x + p : 1      # presynaptic activity
    h = relu(a) : 1    # rate
    x : 1              # the image
    p : 1              # recurrent feedback
"""
FEEDBACK = "p_post = w * prev(h_pre) : 1 (summed)"


def bathtub(units: int = 784, *, sign: ArrayLike | None = None, seed: int = 0) -> rs.Network:
    """An untrained Bathtub, in discrete time: ``h(t) = relu(x(t) + W h(t - 1))``.

    Parameters
    ----------
    units
        One for each pixel, plus any extra units. Those get no input: pad the images with zeros,
        as ``ratesim.data.image_sequences(..., units=units)`` does.
    sign
        Dale's law: +1 or -1 for each unit, which then only excites or only inhibits. The weights
        of the commoner kind start smaller, so that the two kinds cancel on average.
    seed
        Fixes the weights, which start uniform in +-1/sqrt(units).

    Returns
    -------
    The population ``tub`` (``x``, ``p``, ``a``, ``h``) and the trainable synapses ``tub_to_tub``.
    """
    tub = rs.Population(units, EQUATIONS, name="tub", sign=sign)
    loop = learning_synapses(tub, tub, FEEDBACK, np.random.default_rng(seed))
    return rs.Network(tub, loop, dt=1, seed=seed)


def hierarchical_bathtub(sizes: Sequence[int] = (784, 64, 64), *, seed: int = 0) -> rs.Network:
    """A chain of untrained Bathtubs, each connected to itself and both ways to its neighbours.

    Every projection takes one step, and nothing but the input tells up from down.

    Parameters
    ----------
    sizes
        The units of each area, from the lowest.
    seed
        Fixes the weights, which start uniform in +-1/sqrt(units of all areas), as in `bathtub`.

    Returns
    -------
    The populations ``area1``, ``area2``, ..., and trainable synapses such as ``area2_to_area1``.
    Give the image to ``area1.x``.
    """
    if np.ndim(sizes) != 1 or not len(sizes):
        raise rs.RatesimError(f"sizes lists the units of each area, as (784, 64), not {sizes!r}.")
    areas = [rs.Population(size, EQUATIONS, name=f"area{k + 1}") for k, size in enumerate(sizes)]
    rng = np.random.default_rng(seed)
    synapses = [
        learning_synapses(pre, post, FEEDBACK, rng, units=sum(sizes))
        for k, post in enumerate(areas)
        for pre in areas[max(k - 1, 0) : k + 2]
    ]
    return rs.Network(*areas, *synapses, dt=1, seed=seed)


def convolutional_bathtub(
    shape: tuple[int, int, int] = (8, 16, 16), kernel: int = 3, *, seed: int = 0
) -> rs.Network:
    """An untrained Bathtub whose feedback is a convolution, with zeros beyond the edges.

    Parameters
    ----------
    shape
        (channel, y, x). Channels beyond the image's get no input: pad the frames with zeros, as
        ``ratesim.data.panning_movies(..., channels=)`` does.
    kernel
        The side of the kernel, an odd number.
    seed
        Fixes the weights, which start uniform in +-1/sqrt(a unit's number of synapses).

    Returns
    -------
    The population ``tub`` and the trainable synapses ``tub_to_tub``. In a recording the image is
    ``x_``, since ``x`` is a dimension.
    """
    if np.shape(shape) != (3,):
        raise rs.RatesimError(f"shape is (channel, y, x), such as (8, 16, 16), not {shape!r}.")
    if not isinstance(kernel, Integral) or kernel < 1 or kernel % 2 == 0:
        raise rs.RatesimError(f"kernel must be odd and positive, to have a centre, not {kernel!r}.")
    tub = rs.Population(tuple(shape), EQUATIONS, name="tub")
    weights = np.random.default_rng(seed).uniform(-1, 1, (shape[0], shape[0], kernel, kernel))
    wiring = rs.connect.conv2d(weights / np.sqrt(weights[0].size), padding="same")
    loop = rs.Synapses(tub, tub, FEEDBACK, w=wiring, trainable=True)
    return rs.Network(tub, loop, dt=1, seed=seed)


def learning_synapses(
    pre: rs.Population,
    post: rs.Population,
    equation: str,
    rng: np.random.Generator,
    name: str | None = None,
    units: int | None = None,
) -> rs.Synapses:
    """All-to-all trainable synapses, uniform in +-1/sqrt(`units`, by default post's)."""
    weights = rng.uniform(-1, 1, (post.size, pre.size)) / np.sqrt(units or post.size)
    if pre.sign is not None:
        signs = np.broadcast_to(pre.sign, pre.size)
        _, kind, counts = np.unique(signs, return_inverse=True, return_counts=True)
        weights = abs(weights) * signs * counts.min() / counts[kind]
    return rs.Synapses(pre, post, equation, w=weights, name=name, trainable=True)
