"""Simulation, Bathtub training and SDPC on a GPU, against hand-written eager torch.

python benchmarks/gpu.py [--device cuda]
"""

import argparse
import time
from functools import partial

import numpy as np
import sdpc as sdpc_benchmark
import torch
import training

import ratesim as rs
from ratesim.analyses.studies.sdpc import pretrained


def simulation(device, size=200, steps=2000):
    rng = np.random.default_rng(0)
    w, drive = rng.normal(0, 0.8 / size**0.5, (size, size)), rng.normal(size=size)
    cells = rs.Population(size, "dr/dt = (tanh(u + I) - r) / 10 \n u \n I", name="P")
    cells.I = drive
    net = rs.Network(cells, rs.Synapses(cells, cells, "u_post = w * r_pre (summed)", w=w), dt=0.1)

    def by_hand():
        weights, bias = (torch.tensor(a, dtype=torch.float32, device=device) for a in (w, drive))
        r = torch.zeros_like(bias)
        for _ in range(steps):
            r += 0.01 * (torch.tanh(weights @ r + bias) - r)
        return r.cpu().numpy()

    def with_ratesim(**options):
        options |= {"backend": "torch", "device": device, "dtype": "float32", "progress": False}
        return net.run(steps / 10, record=[], **options)["final/P"].r.values

    return by_hand, with_ratesim


def sparse_coding(device, iterations=49):
    layers = pretrained()
    images = rs.data.preprocess(np.resize(rs.data.sample_photographs(), (4, 3, 96, 96)))
    by_hand = partial(
        sdpc_benchmark.with_torch, layers, images, torch.contiguous_format, iterations, device
    )
    return by_hand, partial(
        sdpc_benchmark.with_ratesim(layers, images), iterations, backend="torch", device=device
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", choices=["simulation", "training", "sdpc"])
    arguments = parser.parse_args()
    tasks = {
        "simulation": simulation,
        "training": lambda d: training.runners(d).values(),
        "sdpc": sparse_coding,
    }
    for task in [arguments.only] if arguments.only else tasks:
        by_hand, ours = tasks[task](arguments.device)
        baseline = None
        for name, run in (
            ("hand-written", by_hand),
            ("ratesim", ours),
            ("compile=True", partial(ours, compile=True)),
        ):
            seconds = []
            for _ in range(3):  # each ends by copying its result to the host
                started, result = time.perf_counter(), run()
                seconds.append(time.perf_counter() - started)
            baseline = baseline or (min(seconds), result)
            error = np.linalg.norm(result - baseline[1]) / np.linalg.norm(baseline[1])
            print(
                f"{task:10} {name:12} {min(seconds):7.3f} s, "
                f"{baseline[0] / min(seconds):5.2f} times as fast, differs by {error:.0e}",
                flush=True,
            )


if __name__ == "__main__":
    main()
