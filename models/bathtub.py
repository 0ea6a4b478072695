"""The Bathtub: one fully recurrent population with no built-in roles (de Groot 2020)."""

import numpy as np

import ratesim as rs

EQUATIONS = """
    a = x + p : 1      # presynaptic activity
    h = relu(a) : 1    # rate
    x : 1              # the image
    p : 1              # recurrent feedback
"""


def bathtub(units: int = 784, *, seed: int = 0) -> rs.Network:
    """An untrained Bathtub, in discrete time: ``h(t) = relu(x(t) + W h(t - 1))``.

    Parameters
    ----------
    units
        One for each pixel, plus any extra units. Those get no input: pad the images with zeros,
        as ``ratesim.data.image_sequences(..., units=units)`` does.
    seed
        Fixes the weights, which start uniform in +-1/sqrt(units).

    Returns
    -------
    The population ``tub`` (``x``, ``p``, ``a``, ``h``) and the trainable synapses ``tub_to_tub``.
    """
    tub = rs.Population(units, EQUATIONS, name="tub")
    feedback = "p_post = w * prev(h_pre) : 1 (summed)"
    loop = learning_synapses(tub, tub, feedback, np.random.default_rng(seed))
    return rs.Network(tub, loop, dt=1, seed=seed)


def learning_synapses(
    pre: rs.Population,
    post: rs.Population,
    equation: str,
    rng: np.random.Generator,
    name: str | None = None,
) -> rs.Synapses:
    """All-to-all trainable synapses, uniform in +-1/sqrt(number of receiving units)."""
    weights = rng.uniform(-1, 1, (post.size, pre.size)) / np.sqrt(post.size)
    return rs.Synapses(pre, post, equation, w=weights, name=name, trainable=True)
