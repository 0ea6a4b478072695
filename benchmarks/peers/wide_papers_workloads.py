"""Models from papers, with seeded values. Each is named KIND:small or KIND:large."""

import numpy as np


def size(p, small, large):
    return large if p.option == "large" else small


def connectome(rng, units):
    w = rng.random((units, units)) ** 4 * (1 - np.eye(units))
    return w / w.sum(1).mean()


def supralinear(p, rng):
    """A stabilised supralinear ring with uneven weights, settled at each of many contrasts."""
    p.units, contrasts = size(p, (18, 8), (180, 64))
    angle, p.tol, p.dt = np.linspace(0, 2 * np.pi, p.units, endpoint=False), 1e-7, 0.5
    near = np.exp(np.cos(angle[:, None] - angle) - 1) * 4 / p.units
    strength = {"EE": 0.44, "EI": 0.46, "IE": 0.84, "II": 0.36}  # onto, from
    p.w = {key: j * near * rng.uniform(0.5, 1.5, near.shape) for key, j in strength.items()}
    p.drive = np.linspace(1, 20, contrasts)[:, None] * np.exp(2 * (np.cos(angle) - 1))


def montbrio(p, rng):
    """Montbrio-Pazo-Roxin regions on a connectome, under rk4, with every tenth step kept."""
    (p.units, p.steps), p.dt = size(p, (68, 20_000), (600, 1000)), 0.01
    p.w, p.eta = connectome(rng, p.units), rng.uniform(-6, -2, p.units)


def depression(p, rng):
    """Tsodyks-Markram depression, with its own release probability at each synapse."""
    p.units, p.steps = size(p, (40, 20_000), (500, 1000))
    p.w, p.use = rng.random((p.units,) * 2) * 4 / p.units, rng.uniform(0.1, 0.9, (p.units,) * 2)
    p.drive = rng.uniform(0, 1, p.units)


def grid_cells(p, rng):
    """Burak and Fiete's sheet: each cell inhibits a ring that is shifted its preferred way."""
    p.side, p.steps = size(p, (24, 2000), (48, 300))
    y, x = np.indices((p.side, p.side))
    p.ways, p.way = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)]), 2 * (y % 2) + x % 2
    squared = np.minimum(y, p.side - y) ** 2 + np.minimum(x, p.side - x) ** 2
    p.kernel = np.exp(-1.1 * 3 / 64 * squared) - np.exp(-3 / 64 * squared)
    p.velocity = 0.1 * np.sin(np.arange(p.steps)[:, None] / [70, 110])
    p.start = rng.uniform(0, 0.1, y.shape)


def normalisation(p, rng):
    """Dynamic divisive normalisation, swept over its strength for the peak of the mean rate."""
    p.units, p.steps = 50, 1000
    p.strength, p.drive = np.linspace(0.1, 5, size(p, 32, 1000)), rng.uniform(0, 3, p.units)


def bcm(p, rng):
    """The BCM rule with a sliding threshold, and a new pattern at each step."""
    p.inputs, p.units, p.steps = size(p, (64, 1, 50_000), (400, 200, 2000))
    p.w = rng.uniform(0, 2 / p.inputs, (p.units, p.inputs))
    p.patterns, p.rate = rng.random((p.steps, p.inputs)), 0.001 / p.inputs


def jansen_rit(p, rng):
    """Columns with delays, under Heun's method. Their potentials go to a file."""
    (p.units, p.steps), p.dt = size(p, (16, 20_000), (200, 5000)), 0.5
    p.w, p.drive = 10 * connectome(rng, p.units), rng.uniform(0.12, 0.32, p.units)
    p.delay = rng.integers(2, 60, p.w.shape)


def hopfield(p, rng):
    """Graded units that settle from noisy probes."""
    (p.units, probes), p.tol, p.dt = size(p, (100, 10), (1000, 100)), 1e-6, 0.1
    memories = rng.choice([-1.0, 1.0], (p.units // 20, p.units))
    p.w = memories.T @ memories / p.units * (1 - np.eye(p.units))
    p.probes = memories[np.arange(probes) % len(memories)] + rng.normal(size=(probes, p.units))


def softplus(p, rng):
    """A task RNN with many input channels, of which only the readout is recorded."""
    p.units, inputs, trials, p.steps = size(p, (64, 20, 8, 2000), (256, 200, 64, 1000))
    shapes = (p.units, p.units), (p.units, inputs), (4, p.units)
    p.w, p.w_in, p.w_out = (rng.normal(0, shape[1] ** -0.5, shape) for shape in shapes)
    p.u, p.dtype = rng.standard_normal((trials, p.steps, inputs), "float32"), "float32"


def lattice(p, rng):
    """FitzHugh-Nagumo cells with gap junctions to their four neighbours, under Euler's method."""
    (p.side, p.steps), p.dt = size(p, (24, 20_000), (256, 1000)), 0.05
    p.start = rng.normal(size=(p.side, p.side))


def adaptation(p, rng):
    """The Lyapunov exponent of a random network that adapts: stable, so that it can be checked."""
    (p.units, p.steps), p.dt = size(p, (50, 20_000), (500, 3000)), 0.1
    p.w, p.start = rng.normal(0, 0.7 / p.units**0.5, (p.units,) * 2), rng.normal(size=p.units)


MODELS = supralinear, montbrio, depression, grid_cells, normalisation, bcm, jansen_rit, hopfield
DATA = {f.__name__: f for f in (*MODELS, softplus, lattice, adaptation)}
PAPERS = {f"{kind}:{option}": "jax" for kind in DATA for option in ("small", "large")}
