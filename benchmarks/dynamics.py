"""Fixed points against SciPy's root finder, and Lyapunov exponents against NumPy loops.

OMP_NUM_THREADS=1 python benchmarks/dynamics.py
"""

import time
from unittest import mock

import numpy as np
from scipy import optimize

import ratesim as rs
from ratesim import analyses
from ratesim.analyses.dynamics import search

TURNS = 3
DT = 0.1


def random_network(units, gain):
    rng = np.random.default_rng(0)
    w, x = gain * rng.normal(size=(units, units)) / np.sqrt(units), rng.normal(size=units)
    cells = rs.Population(units, "dx/dt = -x + I \n r = tanh(x) \n I : 1", name="P")
    cells.x = x
    loop = rs.Synapses(cells, cells, "I_post = w * r_pre (summed)", w=w)
    return rs.Network(cells, loop, dt=DT), w, x


def race(title, ours, peer, theirs):
    """Both answers. The best turn leaves out compiling, and in turns both meet the same machine."""
    answers, wall, cpu = [None, None], np.full(2, np.inf), np.full(2, np.inf)
    for _ in range(TURNS):
        for k, run in enumerate((ours, theirs)):
            started = time.perf_counter(), time.process_time()
            answers[k] = run()
            wall[k] = min(wall[k], time.perf_counter() - started[0])
            cpu[k] = min(cpu[k], time.process_time() - started[1])
    print(
        f"{title:44} ratesim {wall[0]:6.3f} s, {peer} {wall[1]:6.3f} s: "
        f"{wall[0] / wall[1]:.2f} of the time ({cpu[0] / cpu[1]:.2f} of the CPU time)"
    )
    return answers


def fixed_points(gain, units=200, samples=64):
    net, w, _ = random_network(units, gain)
    with mock.patch.object(search, "solve", wraps=search.solve) as solver:
        analyses.fixed_points(net, samples=samples)
    starts = np.vstack([call.args[1] for call in solver.call_args_list])

    def motion(x):
        return w @ np.tanh(x) - x

    def with_scipy():
        found = []
        for start in starts:
            x = optimize.root(
                motion, start, jac=lambda x: w * (1 - np.tanh(x) ** 2) - np.eye(units)
            ).x
            if abs(motion(x)).max() < 1e-7 and all(abs(x - y).max() > 1e-4 for y in found):
                found.append(x)
        return found

    title = f"fixed_points, {units} units, gain {gain}, {len(starts)} starts"
    ours, theirs = race(
        title, lambda: analyses.fixed_points(net, samples=samples), "SciPy", with_scipy
    )
    assert ours.sizes["point"]
    assert all(abs(motion(x)).max() < 1e-9 for x in ours.state.values)
    print(f"{'':44} ratesim finds {ours.sizes['point']} points, and SciPy {len(theirs)}")


def lyapunov(title, net, start, step, steps):
    """`step` gives the next state and displacement."""

    def with_numpy():
        x, v, logs = start, np.ones_like(start), np.empty(steps // 5 + steps)
        for k in range(len(logs)):
            x, v = step(x, v)
            length = np.sqrt(v @ v)
            v, logs[k] = v / length, np.log(length)
        return logs[-steps:].reshape(10, -1).mean(1) / net.dt

    ours, blocks = race(
        f"lyapunov_exponent, {title}",
        lambda: analyses.lyapunov_exponent(net, steps * net.dt),
        "NumPy",
        with_numpy,
    )
    error = np.hypot(ours.sem.item(), blocks.std(ddof=1) / np.sqrt(len(blocks)))
    print(f"{'':44} {ours.exponent.item():.4f} and {blocks.mean():.4f}, within {4 * error:.4f}")
    assert abs(ours.exponent - blocks.mean()) < 4 * error


def lyapunov_of_network(units, steps):
    net, w, start = random_network(units, 2.0)

    def step(x, v):
        r = np.tanh(x)
        return x + DT * (w @ r - x), v + DT * (w @ ((1 - r * r) * v) - v)

    lyapunov(f"{units} units", net, start, step, steps)


def lyapunov_of_logistic_map():
    cell = rs.Population(1, "x = 3.9 * prev(x) * (1 - prev(x))", name="P")
    cell.x = 0.3

    def step(x, v):
        return 3.9 * x * (1 - x), 3.9 * (1 - 2 * x) * v

    lyapunov("logistic map", rs.Network(cell, dt=1), np.array([0.3]), step, 20_000)


if __name__ == "__main__":
    fixed_points(0.9)
    fixed_points(1.5)
    lyapunov_of_logistic_map()
    lyapunov_of_network(200, 10_000)
    lyapunov_of_network(1000, 3000)
