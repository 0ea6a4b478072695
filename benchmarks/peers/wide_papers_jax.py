"""Models from papers as jitted JAX loops: `python wide_papers_jax.py WORKLOAD`."""

import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import scan
from jax.nn import relu, sigmoid
from wide_jax import iterate, jitted
from wide_papers_workloads import DATA
from wide_workloads import main


def settled(p, slope, start):
    """Until the whole batch is at rest, which is checked every ten steps."""

    def ten_steps(x):
        return jax.lax.fori_loop(0, 10, lambda k, x: x + p.dt * slope(x), x)

    return jax.lax.while_loop(lambda x: abs(slope(x)).max() > p.tol, ten_steps, start)


def supralinear(p):
    def simulate(key, w, drive, tau):
        def slope(r):
            return (-r + 0.04 * relu(drive + r @ w) ** 2.2) / tau

        return settled(p, slope, jnp.zeros_like(drive))[:, : p.units]

    w = np.block([[p.w["EE"], -p.w["EI"]], [p.w["IE"], -p.w["II"]]])
    return jitted(p, simulate, w.T, np.tile(p.drive, 2), np.repeat([20, 10], p.units))


def montbrio(p):
    def simulate(key, w, eta):
        def slope(state):
            r, v = state
            dv = v**2 + eta + 15 * r + w @ r - (np.pi * r) ** 2
            return jnp.stack([1 / np.pi + 2 * r * v, dv])

        def step(k, x):
            a = slope(x)
            b = slope(x + p.dt / 2 * a)
            c = slope(x + p.dt / 2 * b)
            return x + p.dt / 6 * (a + 2 * b + 2 * c + slope(x + p.dt * c))

        def sample(x, _):
            return jax.lax.fori_loop(0, 10, step, x), x[0]

        return scan(sample, jnp.zeros((2, p.units)).at[1].set(-2), length=p.steps // 10)[1]

    return jitted(p, simulate, p.w, p.eta)


def depression(p):
    def simulate(key, w, use, drive):
        def step(state, _):
            r, x = state
            released = use * x * r
            dr = (-r + relu((w * released).sum(1) + drive)) / 10
            return (r + dr, x + (1 - x) / 200 - 0.05 * released), r

        return scan(step, (jnp.zeros_like(drive), jnp.ones_like(w)), length=p.steps)[1]

    return jitted(p, simulate, p.w, p.use, p.drive)


def grid_cells(p):
    """Each rate is moved its preferred way, and one convolution then serves all cells."""

    def simulate(key, spectrum, ways, velocity, start):
        def step(r, v):
            moved = sum(jnp.roll(r * (p.way == k), way, (0, 1)) for k, way in enumerate(p.ways))
            total = jnp.fft.irfft2(jnp.fft.rfft2(moved) * spectrum)
            return r + (-r + relu(total + 1 + (ways * v).sum(2))) / 10, None

        return scan(step, start, velocity)[0]

    return jitted(p, simulate, np.fft.rfft2(p.kernel).real, p.ways[p.way], p.velocity, p.start)


def normalisation(p):
    def simulate(key, strength, drive):
        def step(state):
            r, g, peak = state
            rate = r.mean(1, keepdims=True)
            r, g = r + (-r + drive / (1 + g)) / 20, g + (-g + strength * rate) / 40
            return r, g, jnp.maximum(peak, rate)

        zeros = jnp.zeros((len(strength), p.units))
        return iterate(p, step, (zeros, zeros, zeros[:, :1]))[2]

    return jitted(p, simulate, p.strength[:, None], p.drive)


def bcm(p):
    def simulate(key, w, patterns):
        def step(state, x):
            w, theta = state
            r = relu(w @ x)
            return (w + jnp.outer(p.rate * r * (r - theta), x), theta + (r**2 - theta) / 50), None

        return scan(step, (w, jnp.zeros(p.units)), patterns)[0][0]

    return jitted(p, simulate, p.w, p.patterns)


def jansen_rit(p):
    depth, folder = int(p.delay.max()), tempfile.TemporaryDirectory()
    newest_first = ((p.delay - 1) * p.units + np.arange(p.units)).astype("i4")

    def rate(v):
        return 0.005 * sigmoid(0.56 * (v - 6))

    def simulate(key, w, drive):
        def slope(y, total):
            y0, y1, y2, y3, y4, y5 = y
            dy3 = 0.325 * rate(y1 - y2) - 0.2 * y3 - 0.01 * y0
            dy4 = 0.325 * (total + 108 * rate(135 * y0)) - 0.2 * y4 - 0.01 * y1
            dy5 = 1.1 * 33.75 * rate(33.75 * y0) - 0.1 * y5 - 0.0025 * y2
            return jnp.stack([y3, y4, y5, dy3, dy4, dy5])

        def step(state, _):
            y, past = state
            total = drive + (w * past.at[newest_first].get(mode="promise_in_bounds")).sum(1)
            first, v = slope(y, total), y[1] - y[2]
            y += p.dt / 2 * (first + slope(y + p.dt * first, total))
            return (y, jnp.concatenate([rate(v), past[: -p.units]])), v

        start = jnp.zeros((6, p.units)), jnp.full(depth * p.units, rate(0.0))
        return scan(step, start, length=p.steps)[1]

    in_memory, read = jitted(p, simulate, p.w, p.drive)

    def run():
        np.save(f"{folder.name}/run.npy", result := in_memory())
        return result

    return run, read


def hopfield(p):
    def simulate(key, w, probes):
        return settled(p, lambda u: -u + jnp.tanh(3 * u) @ w, probes)

    return jitted(p, simulate, p.w.T, p.probes)


def softplus(p):
    def simulate(key, w, w_in, w_out, u):
        def step(r, sample):
            return r + 0.2 * (-r + jax.nn.softplus(r @ w + sample @ w_in)), r @ w_out

        return scan(step, jnp.zeros((u.shape[1], p.units), p.dtype), u)[1]

    return jitted(p, simulate, p.w.T, p.w_in.T, p.w_out.T, p.u.swapaxes(0, 1))


def lattice(p):
    def simulate(key, start):
        def step(state):
            v, u = state
            around = sum(jnp.roll(v, shift, axis) for shift in (1, -1) for axis in (0, 1))
            dv = v - v**3 / 3 - u + 0.5 + 0.2 * (around - 4 * v)
            return v + p.dt * dv, u + p.dt * 0.08 * (v + 0.7 - 0.8 * u)

        return iterate(p, step, (start, jnp.zeros_like(start)))[0]

    return jitted(p, simulate, p.start)


def adaptation(p):
    def simulate(key, w, start):
        def advance(state):
            x, a = state
            return state + p.dt * jnp.stack([-x - a + w @ jnp.tanh(x), 0.02 * (0.2 * x - a)])

        def step(pair, _):
            state, moved = jax.jvp(advance, pair[:1], pair[1:])
            length = jnp.linalg.norm(moved)
            return (state, moved / length), jnp.log(length)

        pair = jnp.stack([start, 0 * start]), jax.random.normal(key, (2, p.units))
        return scan(step, pair, length=p.steps + p.steps // 5)[1][-p.steps :].mean() / p.dt

    return jitted(p, simulate, p.w, p.start)


if __name__ == "__main__":
    main({kind: globals()[kind] for kind in DATA}, DATA)
