"""Updates as a jitted JAX scan: `python fitting_jax.py WORKLOAD`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from fitting_workloads import LEAK, RATE, WARM, WINDOW, chosen
from jax.nn import relu, sigmoid
from protocol import serve


def by_time(p):
    return p.u.swapaxes(0, 1), p.target.swapaxes(0, 1)


def rnn(p):
    def loss(q, data, key):
        u, target, mask = data
        drive = LEAK * (u @ q["w_in"].T + q["bias"])
        if p.noise:
            drive += p.noise * jax.random.normal(key, drive.shape)
        last = LEAK * (q["m"] if p.rank else q["w"] if mask is None else q["w"] * mask).T

        def step(h, sample):
            r = jnp.tanh(h)
            h = (1 - LEAK) * h + (r @ q["n"] if p.rank else r) @ last + sample
            return jnp.where(h > p.threshold, 0, h) if p.threshold else h, r

        _, rates = jax.lax.scan(step, jnp.zeros((p.batch, p.units)), drive)
        return ((rates @ q["w_out"].T - target) ** 2).mean()

    return [*("mn" if p.rank else "w"), "w_in", "w_out", "bias"], (*by_time(p), p.mask), loss


def gated(p):
    def loss(q, data, key):
        def gru(h, sample):
            (xr, xz, xn), (r, z, n) = (jnp.split(x, 3, 1) for x in (sample, h @ q["w"].T))
            kept = sigmoid(xz + z)
            h = (1 - kept) * jnp.tanh(xn + sigmoid(xr + r) * n) + kept * h
            return h, h

        def lstm(state, sample):
            i, f, g, o = jnp.split(sample + state[0] @ q["w"].T, 4, 1)
            c = sigmoid(f) * state[1] + sigmoid(i) * jnp.tanh(g)
            h = sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        zeros, drive = jnp.zeros((p.batch, p.units)), data[0] @ q["w_in"].T + q["bias"]
        _, rates = jax.lax.scan(
            *((gru, zeros) if p.kind == "gru" else (lstm, (zeros, zeros))), drive
        )
        return ((rates @ q["w_out"].T - data[1]) ** 2).mean()

    return ["w", "w_in", "w_out", "bias"], by_time(p), loss


def conv(p):
    def loss(q, data, key):
        kernel, layout = q["w"].transpose(2, 3, 1, 0), ("NHWC", "HWIO", "NHWC")

        def step(h, sample):
            r = jnp.tanh(h)
            total = jax.lax.conv_general_dilated(r, kernel, (1, 1), "SAME", None, None, layout)
            return h + LEAK * (-h + total + sample), r

        _, rates = jax.lax.scan(step, jnp.zeros_like(data[0][0]), data[0])
        return ((rates - data[1]) ** 2).mean()

    return ["w"], [np.moveaxis(x, 2, -1) for x in by_time(p)], loss


def brain(p):
    depth = int(p.delay.max())
    newest_first = ((p.delay - 1) * p.units + np.arange(p.units)).astype("i4")

    def loss(q, target, key):
        coupling = q["gain"] * q.get("w", p.w)

        def step(state, _):
            e, h, past = state  # shifting the past is quicker here than writing it in place
            total = (coupling * past.at[newest_first].get(mode="promise_in_bounds")).sum(1)
            de = -e + (1 - e) * sigmoid(1.5 * (16 * e - 12 * h + total + q["drive"] - 3))
            dh = -h + (1 - h) * sigmoid(1.5 * (15 * e - 3 * h - 3))
            past = jnp.concatenate([e, past[: -p.units]])
            return (e + p.dt / 2.5 * de, h + p.dt / 3.75 * dh, past), e

        start = jnp.full(p.units, p.start)
        _, rates = jax.lax.scan(step, (start, start, jnp.tile(start, depth)), length=p.steps)
        return ((rates - target) ** 2).mean()

    return ["gain", "drive"] + ["w"] * p.learns_weights, p.target, loss


def prednet(p):
    vars(p).update({name: w.transpose(2, 3, 1, 0) for name, w in p.kernels.items()})
    convolve = partial(jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))

    def loss(q, frames, key):
        def summed(target, **sources):
            w = jnp.concatenate([q[f"{name}_{target}"] for name in sources], 2)
            return convolve(jnp.concatenate([*sources.values()], -1), w, (1, 1), "SAME")

        def lstm(target, c, **sources):
            u, f, g, o = jnp.split(summed(target, **sources), 4, -1)
            c = sigmoid(f + 1) * c + sigmoid(u) * jnp.tanh(g)
            return sigmoid(o) * jnp.tanh(c), c

        def errors(k, a, guess):
            return {f"under{k}": relu(a - relu(guess)), f"over{k}": relu(relu(guess) - a)}

        def step(state, frame):
            r0, c0, e0, r1, c1, e1 = state
            r1, c1 = lstm("gates1", c1, r1=r1, **e1)
            r0, c0 = lstm("gates0", c0, r0=r0, down=r1.repeat(2, 1).repeat(2, 2), **e0)
            e0 = errors(0, frame, summed("p0", r0=r0))
            windows = relu(summed("up", **e0)).reshape(p.batch, half, 2, half, 2, -1)
            e1 = errors(1, windows.max((2, 4)), summed("p1", r1=r1))
            return (r0, c0, e0, r1, c1, e1), e0["under0"]

        half = p.side // 2
        low, high = (jnp.zeros((p.batch, side, side, p.units)) for side in (p.side, half))
        start = low, low, errors(0, low[..., :1], 0.0), high, high, errors(1, high, 0.0)
        return (jax.lax.scan(step, start, frames)[1] ** 2).mean()

    return list(p.kernels), np.moveaxis(p.u.swapaxes(0, 1), 2, -1), loss


def bold(p):
    def loss(q, data, key):
        def step(state, _):
            S, s, f, v, d = state
            x = 270 * (0.235 * S + q["gain"] * (S @ q["w"].T) + data[0]) - 108
            outflow, extraction = jnp.exp(jnp.log(v) / 0.32), 1 - jnp.exp(np.log(0.66) / f)
            slopes = (
                -10 * S + (1 - S) * 0.641 * x / -jnp.expm1(-0.154 * x),
                S - 0.41 * (f - 1) - 0.65 * s,
                s,
                (f - outflow) / 0.98,
                (f * extraction / 0.34 - outflow * d / v) / 0.98,
            )
            signal = 0.02 * (2.38 * (1 - d) + 2 * (1 - d / v) + 0.48 * (1 - v))
            return [y + 0.002 * slope for y, slope in zip(state, slopes, strict=True)], signal

        start = [jnp.full((p.batch, p.units), value, "f4") for value in (0, 0, 1, 1, 1)]
        _, signal = jax.lax.scan(step, start, length=p.steps)
        return ((signal.reshape(-1, WINDOW, p.batch, p.units).mean(1) - data[1]) ** 2).mean()

    return ["gain", "w"], (p.u, p.target.swapaxes(0, 1)), loss


def build(p):
    kinds = {"rnn": rnn, "conv": conv, "brain": brain, "prednet": prednet, "bold": bold}
    names, data, loss = kinds.get(p.kind, gated)(p)
    parameters = {name: jnp.asarray(getattr(p, name), "float32") for name in names}
    adam, data = optax.adam(RATE), jax.tree.map(jnp.asarray, data)
    state = [parameters, adam.init(parameters), jax.random.key(0)]

    @jax.jit
    def step(q, moments, key, data):
        key, draw = jax.random.split(key)
        value, gradient = jax.value_and_grad(loss)(q, data, draw)
        change, moments = adam.update(gradient, moments)
        q = optax.apply_updates(q, change)
        if p.sign is not None:
            q |= {name: jnp.maximum(q[name] * p.sign, 0) * p.sign for name in ("w", "w_out")}
        return value, q, moments, key

    def update():
        value, *state[:] = jax.block_until_ready(step(*state, data))
        return float(value)

    return update


if __name__ == "__main__":
    workload = chosen()
    serve(lambda: build(workload), WARM, workload.block)
