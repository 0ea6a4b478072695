"""Assorted seeded simulations, and the part that the `wide_*.py` scripts share.

A workload is named KIND or KIND:OPTION. The option `lesion` cuts one region's output, and
`everything` is ratesim's default recording.
"""

import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
from protocol import serve

LEAK, LESIONED = 0.1, 7

# Each workload's peers. One that is far behind on it is left out.
ASSORTED = {
    "field": "jax numpy",
    "field_periodic": "jax numpy",
    "ring": "jax numpy",
    "kuramoto": "jax numpy",
    "kuramoto_delay": "jax",
    "wc": "jax neurolib",
    "wc:lesion": "jax neurolib",
    "hopf": "jax neurolib",
    "hopf:lesion": "jax neurolib",
    "ou": "jax numpy",
    "decision": "jax numpy",
    "batch": "jax numpy",
    "batch:everything": "jax",
    "modules": "jax",
    "dense1201": "jax numpy",
    "plastic": "jax",
    "rk4": "jax numpy",
    "lesion_map": "jax numpy",
}
# Checked on average, since each simulator draws its own noise or displacement.
NOISY = ("ou", "decision", "adaptation")


def brain(p, rng):
    """80 regions, with their states recorded at every step."""
    p.units, p.steps, p.dt, p.sigma = 80, 20_000, 0.1, 0.01
    w = rng.random((80, 80)) ** 4 * (1 - np.eye(80))
    p.w = (0.6 if p.kind in ("wc", "hopf") else 0.03) * w / w.sum(1).mean()
    p.delay, p.start = rng.integers(1, 201, w.shape), rng.uniform(0, 0.05, 80)
    p.drive, p.omega = rng.uniform(0.6, 1.0, 80), rng.normal(0.06, 0.005, 80)
    p.cut = p.w * (np.arange(80) != LESIONED) if p.option == "lesion" else p.w


def field(p, rng):
    p.side, p.steps, p.dtype = 128, 500, "float32"
    distance = np.hypot(*np.mgrid[-15:16, -15:16])
    p.profile = lambda d: 0.03 * np.exp(-(d**2) / 18) - 0.008 * np.exp(-(d**2) / 72)
    p.kernel, p.drive = p.profile(distance) * (distance <= 15.1), rng.normal(size=(128, 128))
    p.padded = (144, 144) if p.kind == "field" else (128, 128)
    centred = np.roll(np.pad(p.kernel, (0, p.padded[0] - 31)), (-15, -15), (0, 1))
    p.spectrum = np.fft.rfft2(centred).real


def ring(p, rng):
    """ratesim is given the matrix, and the peers its spectrum."""
    p.units, p.steps = 1024, 5000
    angle = np.linspace(0, 2 * np.pi, p.units, endpoint=False)
    p.w = (6 * np.exp(8 * (np.cos(angle[:, None] - angle) - 1)) - 1) / p.units
    p.spectrum, p.drive = np.fft.rfft(p.w[:, 0]).real, rng.normal(size=p.units)


def dense(p, rng, units, steps, trials=(), dtype="float64"):
    p.units, p.steps, p.dtype = units, steps, dtype
    p.w = rng.normal(0, 0.8 / units**0.5, (units, units))
    p.drive = rng.normal(size=(*trials, units))


def ou(p, rng):
    p.units, p.steps = 10_000, 2000


def decision(p, rng):
    p.trials, p.steps, p.drive = 10_000, 1000, np.array([0.52, 0.48])
    p.w = np.array([[2.0, -3.0], [-3.0, 2.0]])


def plastic(p, rng):
    p.units, p.steps, p.dtype = 5000, 300, "float32"
    p.pre = np.sort([rng.choice(5000, 100, replace=False) for _ in range(5000)])
    p.w, p.drive = rng.normal(0, 0.05, (5000, 100)), rng.normal(size=5000)


def modules(p, rng):
    """50 populations of 20 units, each with 4 incoming projections."""
    p.steps, p.pre = 10_000, np.array([rng.choice(50, 4, replace=False) for _ in range(50)])
    p.w, p.drive = rng.normal(0, 0.8 / 80**0.5, (50, 4, 20, 20)), rng.normal(size=(50, 20))


DATA = {f.__name__: f for f in (field, ring, ou, decision, plastic, modules)} | {
    "field_periodic": field,
    "batch": partial(dense, units=1000, steps=300, trials=[64], dtype="float32"),
    "dense1201": partial(dense, units=1201, steps=1000),
    "rk4": partial(dense, units=500, steps=2000),
    "lesion_map": partial(dense, units=200, steps=1000),  # of the mean rate over time and units
    **dict.fromkeys(("wc", "hopf", "kuramoto", "kuramoto_delay"), brain),
}


def mean_square(values):
    return np.mean(np.asarray(values, float) ** 2)


def main(builders, data=DATA):
    """A builder gives a function that simulates, and one from its result to the array to check."""
    kind, _, option = sys.argv[1].partition(":")
    p = SimpleNamespace(kind=kind, option=option, dtype="float64", dt=1, sigma=0)
    data[kind](p, np.random.default_rng(0))
    run, read = builders[kind](p)

    def check(result):
        if not p.sigma:
            return mean_square(read(result))
        p.sigma = 0  # without its noise, a model must agree to rounding
        quiet, read_quiet = builders[kind](p)
        return mean_square(read_quiet(quiet()))

    serve(lambda: run, check=check)
