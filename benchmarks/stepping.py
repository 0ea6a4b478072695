"""What a call costs beside its arithmetic: a closed loop, and a short run.

    python benchmarks/stepping.py

The contestants take turns, and each is given its best of many.
"""

import time

import numpy as np
import xarray as xr

import ratesim as rs
from ratesim import ms

STEPS, DT, TAU = 2000, 1.0, 10.0
STATE = "dr/dt = (-r + tanh(I + drive)) / tau \n I : 1 \n drive : 1"
DEFINITION = "dx/dt = (-x + I + drive) / tau \n r = tanh(x) \n I : 1 \n drive : 1"


def network(w, cell=STATE):
    cells = rs.Population(len(w), cell, name="E", params={"tau": TAU * ms})
    loop = rs.Synapses(cells, cells, "I_post = w * r_pre (summed)", w=w)
    return rs.Network(cells, loop, dt=DT * ms)


def closed_loops(w, cell):
    net, goal = network(w, cell), np.linspace(-0.5, 0.5, len(w))

    def simulated():
        sim = net.simulator()
        for _ in range(STEPS):
            sim["E.drive"] = goal - sim["E.r"]
            sim.step()
        return sim["E.r"]

    def by_hand():
        x = np.zeros(len(w))
        if cell is STATE:
            for _ in range(STEPS):
                drive = goal - x
                x = x + DT / TAU * (np.tanh(w @ x + drive) - x)
            return x
        for _ in range(STEPS):
            r = np.tanh(x)
            drive = goal - r
            x = x + DT / TAU * (w @ r + drive - x)
        return np.tanh(x)

    np.testing.assert_allclose(simulated(), by_hand(), atol=1e-10)
    return simulated, by_hand


def short_runs(net, steps, **options):
    duration = steps * net.dt

    def run():
        return net.run(duration, **options)

    def plain(variables):
        return {name: (v.dims, v.values, dict(v.attrs)) for name, v in variables.items()}

    nodes = {
        path: (plain(node.data_vars), plain(node.coords), dict(node.attrs))
        for path, node in run().to_dict().items()
    }

    def tree_alone():
        return xr.DataTree.from_dict({path: xr.Dataset(*parts) for path, parts in nodes.items()})

    assert run().identical(tree_alone())
    return run, tree_alone


def best(contestants, rounds):
    seconds = np.full(len(contestants), np.inf)
    for _ in range(rounds):
        for n, contestant in enumerate(contestants):
            started = time.perf_counter()
            contestant()
            seconds[n] = min(seconds[n], time.perf_counter() - started)
    return seconds


def main():
    def weights(n):
        return np.random.default_rng(0).normal(0, 0.8 / np.sqrt(n), (n, n))

    for label, cell in (("a state", STATE), ("a definition", DEFINITION)):
        for n in (10, 100, 1000):
            own, peer = best(closed_loops(weights(n), cell), 5 if n > 100 else 20) * 1e6 / STEPS
            print(
                f"Closed loop on {n} units, reading {label}: {own:.1f} us a step, "
                f"NumPy {peer:.1f} us, ratio {own / peer:.2f}"
            )
    driven = {"inputs": {"E.drive": np.ones(100)}}
    for label, contestants in {
        "100 units, 10 steps": short_runs(network(weights(100)), 10, **driven),
        "100 units, 100 steps": short_runs(network(weights(100)), 100, **driven),
        "100 units, 1 step, nothing recorded": short_runs(network(weights(100)), 1, record=[]),
        "four populations, 100 steps": short_runs(rs.models.interneuron_circuit(), 100),
    }.items():
        own, peer = best(contestants, 100) * 1e3
        print(f"Short run of {label}: {own:.1f} ms, xarray {peer:.1f} ms, ratio {own / peer:.2f}")


if __name__ == "__main__":
    main()
