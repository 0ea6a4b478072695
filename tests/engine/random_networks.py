"""Seeded networks that mix the engine's features."""

import numpy as np
import scipy.sparse
import xarray as xr

import ratesim as rs

TRANSFERS = ["tanh({})", "relu({})", "sigmoid({})", "softplus({})", "clip({}, -1, 2)", "sin({})"]
EXTRAS = [
    "0",
    "0.1 * sin(t + i / N)",
    "0.2 * mean(r) - 0.1 * max(a)",
    "0.3 * prev(out)",
    "where(r > 0.2, a, -a / 2)",
    "0.1 * level",
]
SUMMANDS = [
    "w * r_pre",
    "gain * w * tanh(a_pre) / (1 + r_post**2)",
    "w * prev(out_pre) * cos(r_post)",
    "w * sin(r_pre - r_post)",
    "abs(w) * (a_pre - r_post) * (i_pre < 5)",
    "-w * r_pre * level_pre",
]


def random_network(seed, sizes=(3, 7, 12, 41), sparse=0.5):
    """The network, and options for `run`."""
    rng = np.random.default_rng(seed)
    method = ["euler", "heun", "rk4", "exponential_euler"][seed % 4]
    noisy = method in ("euler", "heun") and rng.random() < 0.6
    populations = [_population(f"P{n}", rng, noisy, sizes) for n in range(rng.integers(1, 3))]
    synapses = [_synapses(f"S{n}", populations, rng, sparse) for n in range(rng.integers(1, 4))]
    first = synapses[0]
    if rng.random() < 0.5:
        line = f"I_post = {rng.choice(SUMMANDS)} (summed)"
        options = {"w": first.T, "name": "back", "params": {"gain": -0.5}}
        options["effect"] = _effect(first.pre, line)
        synapses.append(rs.Synapses(first.post, first.pre, line, **options))
    network = rs.Network(*populations, *synapses, dt=0.1, method=method, seed=seed)

    size, inputs = populations[0].size, {}
    if rng.random() < 0.6:
        drive = rng.normal(size=(rng.choice([2, 9]), 12, size))
        inputs["P0.drive"] = xr.DataArray(drive, dims=("trial", "time", "unit"))
    if rng.random() < 0.4:
        inputs["S0.gain"] = xr.DataArray([0.5, -1.0], coords={"g": [0, 1]})
    if rng.random() < 0.4:
        mask = xr.DataArray(rng.random((2, size)) < 0.4, {"time": [0.2, 0.7]}, ("time", "unit"))
        network = network.lesion("P0", mask)
    if rng.random() < 0.3:
        network = network.lesion("S0", xr.DataArray([False, True], coords={"cut": [0, 1]}))
    record = [*network.objects, "S0.exc_sent", "S0.inh_sent", "S0.w"]
    return network, {"inputs": inputs, "record": record}


def _effect(post, line):
    """A sine has no one effect, so its projections are given one."""
    cells = post.population if isinstance(post, rs.Subgroup) else post
    return (1 if line.startswith("I") else -1) if "out = sin(" in cells.equations else None


def _population(name, rng, noisy, sizes):
    transfer = rng.choice(TRANSFERS).format(f"I - J + drive + {rng.choice(EXTRAS)}")
    equations = f"""
        dr/dt = (-r + out) / tau {"+ 0.2 * (1 + r) * xi" if noisy else ""}
        da/dt = (r - a) / 3
        out = {transfer}
        level = sum(a) / N + 1 : 1 (shared)
        I : 1
        J : 1
        drive : 1
    """
    size = int(rng.choice(sizes))
    cells = rs.Population(size, equations, name=name, params={"tau": rng.uniform(1, 2, size)})
    cells.r, cells.a, cells.drive = rng.normal(0, 0.5, (3, size))
    return cells


def _synapses(name, populations, rng, sparse):
    pre, post = (populations[n] for n in rng.integers(len(populations), size=2))
    pre, post = (g[int(g.size > 1) :] if rng.random() < 0.3 else g for g in (pre, post))
    w = rng.normal(size=(post.size, pre.size)) / np.sqrt(pre.size)
    if rng.random() < sparse:
        w = scipy.sparse.csr_array(w * (rng.random(w.shape) < 0.5))
    lines = [f"{rng.choice(['I', 'J'])}_post = {rng.choice(SUMMANDS)} (summed)"]
    options = {}
    if rng.random() < 0.35:
        lines += ["dw/dt = 0.2 * trace * r_post - 0.1 * w", "dtrace/dt = r_pre - trace"]
        options = [{}, {"bounds": (-9, 9)}, {"normalize": "l2"}][rng.integers(3)]
    delay = [None, None, 0.3, rng.integers(0, 5, w.shape) / 10][rng.integers(4)]
    params, options["effect"] = {"gain": 0.7}, _effect(post, lines[0])
    return rs.Synapses(
        pre, post, "\n".join(lines), w=w, name=name, params=params, delay=delay, **options
    )
