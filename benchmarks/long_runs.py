"""Measure the claims of docs/long-runs.md.

python benchmarks/long_runs.py memory|cost|kills|million [--folder DIR]
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import xarray as xr

import ratesim as rs
from ratesim import ms

SPAWN = multiprocessing.get_context("spawn")


def network(size, degree, noise="", **options):
    cell = f"dr/dt = (-r + tanh(I + sin(i))) / (10*ms) {noise} \n I : 1"
    cells = rs.Population(size, cell, name="P")
    wiring = rs.connect.fixed_in_degree(degree, weight=-0.5 / degree)
    synapses = rs.Synapses(cells, cells, "I_post = w * r_pre (summed)", w=wiring, **options)
    return rs.Network(cells, synapses, dt=0.1 * ms)


def peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def timed(work, *arguments, **options):
    started = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - started


def memory(folder):
    path = folder / "large.nc"
    rec = network(10_000, 5).run(3200 * ms, to=path, progress=False)
    print(f"{path.stat().st_size / 1e9:.1f} GB recorded, at a peak of {peak_gigabytes():.2f} GB")
    print(f"The last sample is finite: {bool(np.isfinite(rec['P'].r[-1]).all())}")


def cost(folder):
    block = np.ones(1 << 19).tobytes()

    def write_plainly(size):
        with (folder / "plain").open("wb") as file:
            for _ in range(size // len(block)):
                file.write(block)

    for degree in (5, 200):
        net, path, rows = network(2000, degree), folder / "run.nc", []
        net.run(1 * ms, to=path, overwrite=True).close()
        for _ in range(3):
            path.unlink()
            streamed = timed(lambda: net.run(1000 * ms, to=path, progress=False).close())  # noqa: B023
            plain = timed(write_plainly, size := path.stat().st_size)
            (folder / "plain").unlink()
            rows.append((timed(net.run, 1000 * ms, progress=False), plain, streamed))
        in_memory, plain, streamed = np.min(rows, axis=0)
        print(
            f"{degree} synapses a unit, {size / 1e6:.0f} MB: in memory {in_memory:.2f} s, plain "
            f"write {plain:.2f} s, streamed {streamed:.2f} s = {streamed / in_memory:.2f} times "
            f"the run, {streamed / plain:.2f} times the write"
        )


def noisy_run(**options):
    net = network(200, 20, "+ 0.1 * xi / sqrt(10*ms)", delay=1 * ms)
    return net.run(10_000 * ms, record=["P.r"], every=1 * ms, progress=False, **options)


def kills(folder):
    whole, rng, identical, torn = noisy_run(), np.random.default_rng(0), 0, 0
    rs.running.simulation.CHUNK_SECONDS = 0.003  # so that many kills land in a write
    for number in range(20):
        path, wait = folder / f"{number}.nc", rng.uniform(0, 0.3)
        options = {"to": path, "checkpoint_seconds": 0}
        child = multiprocessing.get_context("fork").Process(target=noisy_run, kwargs=options)
        child.start()
        while not path.exists():
            time.sleep(0.001)
        time.sleep(wait)
        child.kill()
        child.join()
        torn += Path(f"{path}.journal").exists()
        with rs.open_recording(path) as partial:
            step, kept = partial["final"].attrs["step"], partial["P"].r
            assert not partial.attrs["complete"], "the run ended before the kill"
            assert kept.sizes["time"] == -(-step // 10)
            xr.testing.assert_equal(kept, whole["P"].r[: len(kept)])
        with noisy_run(to=path, resume=True) as resumed:
            identical += resumed.equals(whole)
        print(f"killed at step {step}", flush=True)
    print(f"{identical} of 20 resumed runs are identical; {torn} kills fell inside a commit")


def build_and_run(size):
    network(100, 5).run(1 * ms, record=[])
    before, started = peak_gigabytes(), time.perf_counter()
    net = network(size, 100)
    built = time.perf_counter() - started
    ran = timed(net.run, 5 * ms, record=[], progress=False)
    peak = peak_gigabytes()
    times = f"build {built:.1f} s, 50 steps {ran:.1f} s"
    return f"{size:,} units: {times}, peak {peak:.2f} GB ({peak - before:.2f} GB added)"


def million(folder):
    for size in (100_000, 1_000_000):
        with ProcessPoolExecutor(1, SPAWN) as fresh:
            print(fresh.submit(build_and_run, size).result())


if __name__ == "__main__":
    checks = {check.__name__: check for check in (memory, cost, kills, million)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--folder", default=os.curdir, help="on the disk to measure")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        checks[arguments.check](Path(scratch))
