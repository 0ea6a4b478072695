"""The seeded workloads that every simulator runs.

Model: forward Euler on  tau dr/dt = -r + f(W r + I),  W indexed [post, pre], time in ms.
  delay: step n reads r[n - d_ij], d_ij in 1..200; r is 0 up to and including n = 0.
  ei:    f = relu; the excitatory and inhibitory inputs are recorded at every step.
  oja:   500 input units x (same equation, no W) drive 500 units r, and
         W += dt * ETA * (r x^T - r^2 W). Some simulators use the new rates in it, some the old.
"""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import scipy.sparse as sp

DT, TAU, ETA, MAX_DELAY, GAIN = 0.1, 10.0, 1e-3, 200, 0.8
CACHE = Path(__file__).resolve().parents[2] / "build" / "bench"
SIZES = {  # name: (units, steps)
    "small": (2, 1_000_000),
    "dense1k": (1000, 5000),
    "dense4k": (4000, 500),
    "sparse": (20_000, 500),
    "delay": (80, 100_000),
    "sweep": (16, 10_000),
    "ei": (1000, 5000),
    "oja": (500, 2000),
}


def make(name, dtype="float64"):
    n, steps = SIZES[name]
    rng = np.random.default_rng(0)
    w = SimpleNamespace(name=name, n=n, steps=steps, dtype=np.dtype(dtype))
    w.I, w.r0 = rng.normal(0, 0.5, n), rng.uniform(0, 0.5, n)
    if name == "small":  # an E-I pair on a limit cycle
        w.W, w.I = np.array([[2.5, -2.5], [2.5, -0.1]]), np.array([0.1, -0.1])
    elif name == "sparse":
        k = n // 100
        cols = np.concatenate([np.sort(rng.choice(n, k, replace=False)) for _ in range(n)])
        data = rng.normal(0, GAIN / np.sqrt(k), n * k)
        w.W = sp.csr_matrix((data, cols, np.arange(n + 1) * k), shape=(n, n))
    else:
        w.W = rng.normal(0, GAIN / np.sqrt(n), (n, n))
    if name == "delay":
        w.delays, w.r0 = rng.integers(1, MAX_DELAY + 1, (n, n)), np.zeros(n)
    if name == "sweep":
        w.W /= np.abs(np.linalg.eigvals(w.W)).max()
        w.gains = np.linspace(0.05, 0.9, 1024)
    if name == "oja":
        w.Ix, w.x0 = rng.normal(0, 0.5, n), rng.uniform(0, 0.5, n)
    for key, value in list(vars(w).items()):
        if isinstance(value, (np.ndarray, sp.csr_matrix)) and value.dtype.kind == "f":
            setattr(w, key, value.astype(dtype))
    return w


def as_one_network(w, settings=None):
    """The sweep as one block-diagonal network, for peers without a batch axis."""
    gains = w.gains[:settings]
    W = sp.kron(sp.diags(gains), w.W, format="csr")
    return SimpleNamespace(
        **{
            **vars(w),
            "W": W,
            "n": W.shape[0],
            "I": np.tile(w.I, len(gains)),
            "r0": np.tile(w.r0, len(gains)),
        }
    )
