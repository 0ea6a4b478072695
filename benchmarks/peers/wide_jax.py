"""Assorted simulations as jitted JAX scans: `python wide_jax.py WORKLOAD`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid
from wide_workloads import LEAK, main

jax.config.update("jax_enable_x64", True)
KEY = jax.random.key(0)


def jitted(p, simulate, *arrays, read=lambda result: result):
    simulate, arrays = jax.jit(simulate), [jnp.asarray(a, p.dtype) for a in arrays]
    return lambda: jax.block_until_ready(simulate(KEY, *arrays)), read


def iterate(p, step, start):
    return jax.lax.fori_loop(0, p.steps, lambda k, state: step(state), start)


def leaky(r, total):
    return r + LEAK * (-r + jnp.tanh(total))


def delayed_scan(p, step, start, sent, noise):
    """`step(state, seen, noise)` sees `sent(state)` of each sender, as it was a delay ago."""
    depth, first = int(p.delay.max()), sent(start)
    behind = ((depth - p.delay) * p.units + np.arange(p.units)).astype("i4")

    def advance(carry, sample):
        (state, past), (k, draws) = carry, sample
        window = jax.lax.dynamic_slice_in_dim(past, k * p.units, depth * p.units)
        new = step(state, window.at[behind].get(mode="promise_in_bounds"), draws)
        past = jax.lax.dynamic_update_slice_in_dim(past, sent(new), (k + depth + 1) * p.units, 0)
        return (new, past), state[:2]

    past = jnp.tile(first, depth + p.steps + 1)
    return jax.lax.scan(advance, (start, past), (jnp.arange(p.steps, dtype="i4"), noise))[1]


def brain(p):
    def simulate(key, w):
        strength = w.sum(1)

        def step(state, seen, draws):
            x, y, u, v = state
            total = (w * seen).sum(1)
            if p.kind == "wc":
                dx = (
                    -x + (1 - x) * sigmoid(1.5 * (16 * x - 12 * y + total + p.drive - 3)) + u
                ) / 2.5
                dy = (-y + (1 - y) * sigmoid(1.5 * (15 * x - 3 * y - 3)) + v) / 3.75
            else:
                growth = 0.25 - x**2 - y**2
                dx = growth * x - 0.2 * y + total - strength * x + u
                dy = growth * y + 0.2 * x + v
            decay = 1 - p.dt / 5
            return x + p.dt * dx, y + p.dt * dy, decay * u + draws[0], decay * v + draws[1]

        noise = p.sigma * p.dt**0.5 * jax.random.normal(key, (p.steps, 2, p.units))
        zeros = jnp.zeros(p.units)
        return delayed_scan(p, step, (p.start, zeros, zeros, zeros), lambda s: s[0], noise)

    return jitted(p, simulate, p.cut, read=lambda result: result[0][1:])


def kuramoto(p):
    """sin(a - b) is expanded, so that a step takes no sine at each synapse."""

    def simulate(key, w):
        def sent(state):
            return jax.lax.complex(jnp.cos(state[0]), jnp.sin(state[0]))

        def step(state, seen, draws):
            (x,) = state
            if seen.ndim == 1:
                total = jnp.cos(x) * (w @ seen.imag) - jnp.sin(x) * (w @ seen.real)
            else:
                total = jnp.cos(x) * (w * seen.imag).sum(1) - jnp.sin(x) * (w * seen.real).sum(1)
            return (x + p.dt * (p.omega + total) + draws,)

        noise = p.sigma * p.dt**0.5 * jax.random.normal(key, (p.steps, p.units))
        start = (jnp.asarray(p.start),)
        if p.kind == "kuramoto_delay":
            return delayed_scan(p, step, start, sent, noise)
        return jax.lax.scan(lambda s, draws: (step(s, sent(s), draws), s), start, noise)[1]

    return jitted(p, simulate, p.cut, read=lambda result: result[0][1:])


def noisy(p, drift, sigma, shape):
    def simulate(key):
        def step(r, key):
            return r + drift(r) + sigma * jax.random.normal(key, shape, p.dtype), None

        return jax.lax.scan(step, jnp.zeros(shape, p.dtype), jax.random.split(key, p.steps))[0]

    return jitted(p, simulate)


def ou(p):
    return noisy(p, lambda r: -LEAK * r, 0.3, (p.units,))


def decision(p):
    def drift(r):
        total = p.w[:, :1] * r[0] + p.w[:, 1:] * r[1] + p.drive[:, None]
        return LEAK * (-r + sigmoid(total))

    return noisy(p, drift, 0.02, (2, p.trials))


def batch(p):
    def simulate(key, w, drive):
        def step(r, _):
            total, kept = r @ w, None
            if p.option == "everything":
                gross = abs(r) @ abs(w)
                kept = r, total, (total + gross) / 2, (total - gross) / 2
            return leaky(r, total + drive), kept

        return jax.lax.scan(step, jnp.zeros_like(drive), length=p.steps)

    return jitted(p, simulate, p.w.T, p.drive, read=lambda result: result[0])


def field(p):
    size = p.padded

    def simulate(key, spectrum, drive):
        def step(r):
            total = jnp.fft.irfft2(jnp.fft.rfft2(r, size) * spectrum, size)
            return leaky(r, total[: p.side, : p.side] + drive)

        return iterate(p, step, jnp.zeros_like(drive))

    return jitted(p, simulate, p.spectrum, p.drive)


def plastic(p):
    def simulate(key, w, drive):
        def step(state):
            r, w = state
            pre, post = r.at[p.pre.astype("i4")].get(mode="promise_in_bounds"), r[:, None]
            return leaky(r, (w * pre).sum(1) + drive), w + 0.0001 * post * (pre - post * w)

        return iterate(p, step, (jnp.zeros_like(drive), w))

    return jitted(p, simulate, p.w, p.drive, read=lambda result: result[0])


def rk4(p):
    def simulate(key, w, drive):
        def slope(r):
            return LEAK * (-r + jnp.tanh(w @ r + drive))

        def step(r):
            a = slope(r)
            b = slope(r + a / 2)
            c = slope(r + b / 2)
            return r + (a + 2 * b + 2 * c + slope(r + c)) / 6

        return iterate(p, step, jnp.zeros_like(drive))

    return jitted(p, simulate, p.w, p.drive)


def modules(p):
    def simulate(key, w, drive):
        def step(r):
            return leaky(r, (w * r[p.pre].reshape(50, 80, 1)).sum(1) + drive)

        return iterate(p, step, jnp.zeros_like(drive))

    return jitted(p, simulate, p.w.transpose(0, 1, 3, 2).reshape(50, 80, 20), p.drive)


def ring(p):
    def simulate(key, spectrum, drive):
        def step(r):
            return leaky(r, jnp.fft.irfft(jnp.fft.rfft(r) * spectrum) + drive)

        return iterate(p, step, jnp.zeros_like(drive))

    return jitted(p, simulate, p.spectrum, p.drive)


def dense1201(p):
    def simulate(key, w, drive):
        return iterate(p, lambda r: leaky(r, w @ r + drive), jnp.zeros_like(drive))

    return jitted(p, simulate, p.w, p.drive)


def lesion_map(p):
    """All lesions as one batch, after the intact network. Only the running sum is kept."""

    def simulate(key, w, drive, spared):
        def step(state):
            r, total = state
            return leaky(r, (r * spared) @ w + drive), total + r

        means = iterate(p, step, (jnp.zeros_like(spared),) * 2)[1].mean(1) / p.steps
        return means[1:] - means[0]

    return jitted(p, simulate, p.w.T, p.drive, 1 - np.eye(p.units + 1, p.units, -1))


BUILDERS = {f.__name__: f for f in (kuramoto, ou, decision, batch, field, plastic, rk4, modules)}
BUILDERS |= {f.__name__: f for f in (ring, dense1201, lesion_map)}
BUILDERS |= {"wc": brain, "hopf": brain, "kuramoto_delay": kuramoto, "field_periodic": field}

if __name__ == "__main__":
    main(BUILDERS)
