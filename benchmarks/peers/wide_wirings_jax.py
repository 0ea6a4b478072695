"""The kinds of wiring as jitted JAX loops: `python wide_wirings_jax.py WORKLOAD`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import relu
from wide_jax import iterate, jitted
from wide_wirings_workloads import DATA
from wide_workloads import main


def looped(p, total, *weights):
    def simulate(key, start, drive, *weights):
        return iterate(p, lambda r: r + p.dt * (-r + relu(total(r, *weights) + drive)), start)

    return jitted(p, simulate, p.start, p.drive, *weights)


def mask(p):
    return looped(p, lambda r, w: w @ r, p.w * p.mask)


def low_rank(p):
    return looped(p, lambda r, m, n: m @ (n @ r), p.m, p.n.T)


def torus(p):
    """JAX's own convolution is slow for many channels or groups, so those sum shifted maps."""
    (channels, height, width), d = p.shape, p.dilation

    def total(r, kernel):
        padded = jnp.pad(r, ((0, 0), (d, d), (d, d)), "wrap")
        if p.groups == 1 and channels < 8:
            options = {"rhs_dilation": (d, d)}
            return jax.lax.conv_general_dilated(padded[None], kernel, (1, 1), "VALID", **options)[0]
        maps = [padded[:, d * y :, d * x :][:, :height, :width] for y, x in np.ndindex(3, 3)]
        if p.groups == 1:
            return jnp.tensordot(kernel.reshape(channels, -1, 9), jnp.stack(maps, 1))
        return sum(kernel.reshape(-1, 9, 1, 1)[:, n] * seen for n, seen in enumerate(maps))

    return looped(p, total, p.kernel)


def pooling(p):
    channels, height, width = p.shape

    def simulate(key, start, drive):
        def step(state):
            r, pools = state
            windows = r.reshape(channels, height // 2, 2, width // 2, 2)
            largest = windows.max((2, 4), keepdims=True)
            total = jnp.where(windows == largest, pools, 0).reshape(p.shape)
            return r + p.dt * (-r + relu(total + drive)), pools + p.dt * (-pools + largest / 2)

        pools = jnp.zeros((channels, height // 2, 1, width // 2, 1), p.dtype)
        return iterate(p, step, (start, pools))[0]

    return jitted(p, simulate, p.start, p.drive)


BUILDERS = {f.__name__: f for f in (mask, low_rank, pooling)}
BUILDERS |= dict.fromkeys(("torus", "dilated", "depthwise"), torus)

if __name__ == "__main__":
    main(BUILDERS, DATA)
