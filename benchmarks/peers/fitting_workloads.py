"""The seeded workloads of training. Each is one Adam update of a mean square, in float32.

An RNN is  h += LEAK * (-h + W tanh(h) + U u + b) + noise * normal,  y = V tanh(h).
A GRU and an LSTM are torch's, with one bias for each gate, and y = V h.
A convolutional RNN is that RNN with a 3 x 3 kernel for W, and with u added to each channel's input.
A brain is Wilson-Cowan regions with a delay at each connection.
An RNN may have a mask, the factors m @ n.T for W, or a threshold above which h is reset to 0.
A PredNet is the gallery's: two convolutional LSTMs, joined by max pooling and upsampling.
BOLD is reduced Wong-Wang regions with Balloon-Windkessel vessels, as means over 500 steps of 2 ms.
"""

import sys
from types import SimpleNamespace

import numpy as np

LEAK, RATE, INPUTS, OUTPUTS = 0.1, 1e-3, 8, 4
WARM = 4  # updates; the last one's loss is checked

# kind, units, batch, steps, updates in a timed block, options
TUNED = {
    "rnn64": ("rnn", 64, 32, 100, 40, {}),
    "rnn64_noise": ("rnn", 64, 32, 100, 40, {"noise": 0.05}),
    "rnn32_long": ("rnn", 32, 1, 1000, 12, {}),
    "rnn256": ("rnn", 256, 64, 100, 5, {}),
    "rnn256_noise": ("rnn", 256, 64, 100, 5, {"noise": 0.05}),
    "dale512": ("rnn", 512, 128, 50, 4, {"dale": True}),
    "sparse2000": ("rnn", 2000, 16, 50, 2, {"density": 0.05}),
    "brain": ("brain", 80, 1, 2000, 1, {}),
    "brain_weights": ("brain", 80, 1, 2000, 1, {"learns_weights": True}),
}
FURTHER = {
    "rnn10_short": ("rnn", 10, 8, 20, 100, {}),
    "rnn150": ("rnn", 150, 20, 230, 8, {}),
    "rnn1000_single": ("rnn", 1000, 1, 200, 4, {}),
    "hollow200": ("rnn", 200, 32, 100, 8, {"density": 1.0}),  # no self-connections
    "gru100": ("gru", 100, 32, 100, 8, {}),
    "lstm128": ("lstm", 128, 64, 100, 4, {}),
    "conv16": ("conv", 16, 8, 20, 4, {"side": 24}),
}
FEATURES = {
    "rank128": ("rnn", 128, 32, 100, 12, {"rank": 2}),
    "rank4000": ("rnn", 4000, 16, 50, 2, {"rank": 4}),
    "mask64": ("rnn", 64, 32, 100, 20, {"density": 0.3}),
    "mask512": ("rnn", 512, 64, 50, 2, {"density": 0.3}),
    "reset64": ("rnn", 64, 32, 100, 20, {"threshold": 0.5}),
    "reset512": ("rnn", 512, 64, 50, 2, {"threshold": 0.5}),
    "prednet8": ("prednet", 4, 8, 8, 8, {"side": 8}),
    "prednet32": ("prednet", 16, 4, 10, 1, {"side": 32}),
    "bold6": ("bold", 6, 4, 10_000, 2, {}),
    "bold80": ("bold", 80, 4, 10_000, 1, {}),
}
WORKLOADS = TUNED | FURTHER | FEATURES
WINDOW = 500
GATES = {"gru": "rzn", "lstm": "ifgo"}


def chosen():
    """The workload that the command line names."""
    kind, units, batch, steps, block, options = WORKLOADS[sys.argv[1]]
    p = SimpleNamespace(kind=kind, units=units, batch=batch, steps=steps, block=block)
    vars(p).update(noise=0, sign=None, mask=None, learns_weights=False, rank=0, threshold=None)
    vars(p).update(options)
    rng = np.random.default_rng(0)
    kinds = {"brain": _brain, "conv": _convolutional, "prednet": _prednet, "bold": _bold}
    kinds.get(kind, _recurrent)(p, rng)
    for key, value in vars(p).items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            setattr(p, key, value.astype("f4"))
    return p


def _recurrent(p, rng):
    rows, density = p.units * len(GATES.get(p.kind, "h")), getattr(p, "density", 1)
    p.w = rng.normal(0, (p.units * density) ** -0.5, (rows, p.rank or p.units))
    p.w_in, p.bias = rng.normal(0, INPUTS**-0.5, (rows, INPUTS)), np.zeros(rows)
    p.w_out = rng.normal(0, p.units**-0.5, (OUTPUTS, p.units))
    if hasattr(p, "dale"):
        p.sign = np.where(np.arange(p.units) < 0.8 * p.units, 1.0, -1.0)
        p.w, p.w_out = (abs(w) * np.where(p.sign > 0, 0.5, -2) for w in (p.w, p.w_out))
    if hasattr(p, "density"):
        p.mask = (rng.random(p.w.shape) < density) & ~np.eye(p.units, dtype=bool)
        p.w *= p.mask
    if p.rank:
        p.m, p.n = rng.normal(size=(p.units, p.rank)), p.w / p.units**0.5
    p.u = rng.normal(size=(p.batch, p.steps, INPUTS))
    p.target = np.tanh(0.1 * p.u[..., :OUTPUTS].cumsum(1))


def _convolutional(p, rng):
    p.w = rng.normal(0, (9 * p.units) ** -0.5, (p.units, p.units, 3, 3))
    p.u = rng.normal(size=(p.batch, p.steps, p.units, p.side, p.side))
    p.target = np.tanh(0.1 * p.u.cumsum(1))


def _brain(p, rng):
    w = rng.random((p.units, p.units)) ** 4 * (1 - np.eye(p.units))
    p.w, p.delay = w / w.sum(1).mean(), rng.integers(1, 201, w.shape)
    p.drive, p.target = rng.uniform(0.2, 0.5, p.units), rng.uniform(0.02, 0.1, p.units)
    p.dt, p.gain, p.start = 0.1, 0.6, 0.05


def _prednet(p, rng):
    """Each kernel is named for the maps that it reads, and for those that it adds to."""
    n, p.kernels = p.units, {}
    sizes = {"under0": 1, "over0": 1, "p0": 1, "gates0": 4 * n, "gates1": 4 * n}
    pairs = [("down", "gates0"), ("under0", "up"), ("over0", "up"), ("r0", "p0"), ("r1", "p1")]
    pairs += [(f"{source}{k}", f"gates{k}") for source in ("under", "over", "r") for k in (0, 1)]
    for source, target in pairs:
        shape = sizes.get(target, n), sizes.get(source, n), 3, 3
        p.kernels[f"{source}_{target}"] = rng.normal(0, 0.3 / shape[1] ** 0.5, shape).astype("f4")
    p.u, p.target = rng.random((p.batch, p.steps, 1, p.side, p.side)), 0.0


def _bold(p, rng):
    w = rng.random((p.units, p.units)) ** 4 * (1 - np.eye(p.units))
    p.w, p.gain = w / w.sum(1).mean(), 0.1
    p.u = rng.uniform(0.3, 0.33, (p.batch, p.units))
    p.target = rng.uniform(0, 0.02, (p.batch, p.steps // WINDOW, p.units))
