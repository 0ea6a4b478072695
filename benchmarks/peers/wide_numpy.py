"""The workloads on which a NumPy loop competes: `python wide_numpy.py WORKLOAD`."""

import numpy as np
import scipy.fft
from wide_workloads import LEAK, main


def ou(p):
    rng, r = np.random.default_rng(0), np.zeros(p.units)
    for _ in range(p.steps):
        r = (1 - LEAK) * r + 0.3 * rng.standard_normal(p.units)
    return r


def decision(p):
    rng, r = np.random.default_rng(0), np.zeros((2, p.trials))
    for _ in range(p.steps):
        rate = 1 / (1 + np.exp(-(p.w @ r + p.drive[:, None])))
        r += LEAK * (rate - r) + 0.02 * rng.standard_normal(r.shape)
    return r


def kuramoto(p):
    noise = p.sigma * p.dt**0.5 * np.random.default_rng(0).standard_normal((p.steps, p.units))
    x, kept = p.start, np.empty((p.steps, p.units))
    for k, draws in enumerate(noise):
        kept[k], sin, cos = x, np.sin(x), np.cos(x)
        x = x + p.dt * (p.omega + cos * (p.cut @ sin) - sin * (p.cut @ cos)) + draws
    return kept[1:]


def batch(p):
    w, drive = p.w.T.astype(p.dtype), p.drive.astype(p.dtype)
    r = np.zeros_like(drive)
    for _ in range(p.steps):
        r += LEAK * (np.tanh(r @ w + drive) - r)
    return r


def field(p):
    size, spectrum, drive = p.padded, p.spectrum.astype(p.dtype), p.drive.astype(p.dtype)
    r = np.zeros_like(drive)
    for _ in range(p.steps):
        total = scipy.fft.irfft2(scipy.fft.rfft2(r, size) * spectrum, size)
        r += LEAK * (np.tanh(total[: p.side, : p.side] + drive) - r)
    return r


def rk4(p):
    def slope(r):
        return LEAK * (np.tanh(p.w @ r + p.drive) - r)

    r = np.zeros(p.units)
    for _ in range(p.steps):
        a = slope(r)
        b = slope(r + a / 2)
        c = slope(r + b / 2)
        r = r + (a + 2 * b + 2 * c + slope(r + c)) / 6
    return r


def ring(p):
    r = np.zeros(p.units)
    for _ in range(p.steps):
        r += LEAK * (np.tanh(np.fft.irfft(np.fft.rfft(r) * p.spectrum) + p.drive) - r)
    return r


def dense1201(p):
    r = np.zeros(p.units)
    for _ in range(p.steps):
        r += LEAK * (np.tanh(p.w @ r + p.drive) - r)
    return r


def lesion_map(p):
    """All lesions as one batch, after the intact network. Only the running sum is kept."""
    spared = 1 - np.eye(p.units + 1, p.units, -1)
    r, total = np.zeros_like(spared), np.zeros(len(spared))
    sent, change = np.empty_like(r), np.empty_like(r)  # fresh arrays of this size are slow
    for _ in range(p.steps):
        total += r.sum(1)
        np.matmul(np.multiply(r, spared, out=sent), p.w.T, out=change)
        change += p.drive
        np.tanh(change, out=change)
        change -= r
        change *= LEAK
        r += change
    return (total[1:] - total[0]) / (p.steps * p.units)


def build(p):
    return lambda: LOOPS[p.kind](p), lambda result: result


LOOPS = {f.__name__: f for f in (ou, decision, kuramoto, batch, field, rk4, ring, dense1201)}
LOOPS |= {"field_periodic": field, "lesion_map": lesion_map}

if __name__ == "__main__":
    main(dict.fromkeys(LOOPS, build))
