"""One FISTA iteration of SDPC at the STL-10 size, against hand-written torch.

    python benchmarks/sdpc.py [--images 16] [--iterations 60] [--repeats 5]

Both sides run the same iterations in float32, from silence, on the same photographs, with the
shipped dictionaries and the same number of threads. torch uses direct convolutions, four an
iteration, in whichever memory layout is faster. ratesim's time is that of a whole `run` call
after compiling, so it includes setting up and labelling the result.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import xarray as xr
from torch.nn.functional import conv2d, conv_transpose2d

from ratesim.analyses.studies.sdpc import pretrained
from ratesim.backends import available_threads
from ratesim.data import preprocess, sample_photographs
from ratesim.models import sdpc


def with_ratesim(layers: Sequence[sdpc.Layer], images: np.ndarray) -> Callable[[int], np.ndarray]:
    net = sdpc.network(layers, images.shape[1:])
    inputs = {"error1.target": xr.DataArray(images, dims=("trial", "channel", "y", "x"))}

    def run(iterations: int, **options: object) -> np.ndarray:
        options |= {"dtype": "float32", "progress": False}
        rec = net.run(iterations, inputs=inputs, record=[], **options)
        return rec["final/layer1"].g_next.values

    return run


@torch.inference_mode()
def with_torch(
    layers: Sequence[sdpc.Layer],
    images: np.ndarray,
    layout: torch.memory_format,
    iterations: int,
    device: str = "cpu",
) -> np.ndarray:
    lower, upper = layers
    x, d1, d2 = (
        torch.tensor(array, dtype=torch.float32, device=device).contiguous(memory_format=layout)
        for array in (images, lower.atoms, upper.atoms)
    )

    def total(values: torch.Tensor) -> torch.Tensor:
        return values.sum((1, 2, 3), keepdim=True)

    g = [torch.zeros_like(conv2d(x, d1, stride=lower.stride))]
    g.append(torch.zeros_like(conv2d(g[0], d2)))
    moves, last_forces = list(g), list(g)
    streaks, etas = [x.new_zeros(())] * 2, [x.new_zeros(())] * 2
    for t in range(iterations):
        e1 = x - conv_transpose2d(g[0], d1, stride=lower.stride)
        e2 = lower.gain * g[0] - conv_transpose2d(g[1], d2)
        forces = [
            conv2d(e1, d1, stride=lower.stride) - e2 / lower.gain - lower.sparseness,
            conv2d(e2, d2) - upper.sparseness,
        ]
        for n, (force, move) in enumerate(zip(forces, moves, strict=True)):
            change, moved = force - last_forces[n], total(move * move)
            streaks[n] = torch.where(total(move * force) > 0, streaks[n] + 1, 0)
            momentum = streaks[n] / (streaks[n] + 3)
            fitting = 0.5 * moved / total(move * change).abs()
            grown = ((1.01 + 2 / (t + 1)) * etas[n]).clamp(max=1)
            etas[n] = torch.where(moved > 0, torch.minimum(fitting, grown), 0.02)
            following = (g[n] + momentum * move + etas[n] * (force + momentum * change)).relu_()
            moves[n], g[n] = following - g[n], following
        last_forces = forces
    return g[0].cpu().numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=16)
    parser.add_argument("--iterations", type=int, default=60)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    layers = pretrained()
    images = preprocess(np.resize(sample_photographs(), (options.images, 3, 96, 96)))
    torch.set_num_threads(available_threads())
    runners = {
        "ratesim": with_ratesim(layers, images),
        "torch, channels first": partial(with_torch, layers, images, torch.contiguous_format),
        "torch, channels last": partial(with_torch, layers, images, torch.channels_last),
    }
    print(
        f"{len(images)} images, {options.iterations} iterations, {torch.get_num_threads()} threads"
    )
    seconds, results = {name: [] for name in runners}, {}
    for _ in range(options.repeats):  # in turns, so that all meet the same machine
        for name, run in runners.items():
            start = time.perf_counter()
            results[name] = run(options.iterations)
            seconds[name].append(time.perf_counter() - start)
    times = {name: 1000 * min(s) / options.iterations / len(images) for name, s in seconds.items()}
    for name in runners:
        error = np.linalg.norm(results[name] - results["ratesim"]) / np.linalg.norm(results[name])
        print(f"{name:22} {times[name]:6.2f} ms an image and iteration, differs by {error:.1e}")
    ours = times.pop("ratesim")
    print(f"ratesim is {min(times.values()) / ours:.1f} times as fast as the faster torch")


if __name__ == "__main__":
    main()
