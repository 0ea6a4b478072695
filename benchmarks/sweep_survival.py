"""Kill a worker in the middle of a 10,000-point sweep, and compare the result with one process.

python benchmarks/sweep_survival.py
"""

import argparse
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import xarray as xr

import ratesim as rs
from ratesim import ms

DURATION = 100 * ms
CELL = "dr/dt = (-r + relu(I + drive)) / tau + 0.05 * xi / sqrt(tau) \n I : 1 \n drive : 1"
CURRENT = "I_post = w * r_pre : 1 (summed)"


def network():
    E = rs.Population(8, CELL, name="E", params={"tau": 20 * ms})
    I = rs.Population(2, CELL, name="I", params={"tau": 10 * ms})
    synapses = [
        rs.Synapses(pre, post, CURRENT, w=rs.connect.random(p=0.8, weight=weight))
        for pre, post, weight in [(E, E, 0.1), (E, I, 0.2), (I, E, -0.5)]
    ]
    return rs.Network(E, I, *synapses, dt=0.5 * ms, seed=1)


def mean_rate(rec):
    return rec["E"].r.mean(["time", "unit"])


def kill_a_worker(parts, after, killed):
    """The sweep's workers are this process's only children."""
    while len(list(parts.glob("*.nc"))) < after:
        time.sleep(0.05)
    psutil.Process().children()[0].kill()
    killed.append(len(list(parts.glob("*.nc"))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=100, help="the sweep has side x side points")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--vectorized", action="store_true", help="reduce many points at once")
    arguments = parser.parse_args()
    levels = np.linspace(0, 2, arguments.side)
    inputs = {f"{name}.drive": xr.DataArray(levels, {f"to_{name}": levels}) for name in "EI"}
    options = {"inputs": inputs, "record": ["E.r"], "progress": False}
    net, killed = network(), []

    with tempfile.TemporaryDirectory() as folder:
        watch = Path(folder, "sweep.nc.parts"), 10, killed
        threading.Thread(target=kill_a_worker, args=watch, daemon=True).start()
        started = time.perf_counter()
        path = Path(folder, "sweep.nc")
        result = rs.sweep(
            net,
            DURATION,
            reduce=mean_rate,
            vectorized=arguments.vectorized,
            workers=arguments.workers,
            to=path,
            **options,
        )
        seconds = time.perf_counter() - started
    started = time.perf_counter()
    expected = mean_rate(net.run(DURATION, **options))
    alone = time.perf_counter() - started
    error = np.abs(result.values - expected.values).max()

    print(f"{result.size:,} points on {arguments.workers} workers ({os.cpu_count()} cores)")
    print(f"a worker was killed after {killed[0]} parts" if killed else "NO worker was killed")
    print(f"missing points: {int(result.isnull().sum())}")
    print(f"largest difference from one process: {error:.1e}")
    print(f"sweep: {seconds:.1f} s; the same batch in one run: {alone:.1f} s")
    return 0 if killed and error < 1e-12 else 1


if __name__ == "__main__":
    sys.exit(main())
