"""A Bathtub training step against hand-written torch with autograd and default Adam.

python benchmarks/training.py [--device cuda]
"""

import argparse
import time

import numpy as np
import torch

import ratesim as rs

STEPS = 150


def by_hand(weights, batches, device):
    w = torch.tensor(weights, dtype=torch.float32, device=device, requires_grad=True)
    optimizer = torch.optim.Adam([w], lr=1e-3)
    for x in batches:
        h, loss = torch.zeros_like(x[:, 0]), 0
        for t in range(x.shape[1]):
            a = x[:, t] + h @ w.T
            h, loss = torch.relu(a), loss + a.abs().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def with_ratesim(network, batches, device, **options):
    def loss(outputs):
        return outputs["tub.a"].abs().mean() * 9

    inputs = [{"tub.x": x} for x in batches]
    _, history = rs.train(network, inputs, loss, device=device, progress=False, **options)
    return history.loss[-1].item()


def runners(device):
    """Functions that each train from the same start, and return the last loss."""
    network, digits = rs.models.bathtub(), rs.data.mnist_sample()[0]
    images = torch.tensor(digits.images).reshape(-1, 784)
    chosen = torch.randint(len(images), (STEPS, 32, 9), generator=torch.Generator().manual_seed(0))
    batches = list(images[chosen].to(device))
    return {
        "hand-written torch": lambda: by_hand(network["tub_to_tub"].w, batches, device),
        "ratesim": lambda **options: with_ratesim(network, batches, device, **options),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    contenders, best = runners(parser.parse_args().device), {}
    for _ in range(7):  # in turns, so that both meet the same machine
        for name, run in contenders.items():
            started, loss = time.perf_counter(), run()
            best[name] = min(best.get(name, (np.inf,)), (time.perf_counter() - started, loss))
    for name, (seconds, loss) in best.items():
        print(f"{name:20} {1000 * seconds / STEPS:6.2f} ms a step, last loss {loss:.5f}")
    print(f"ratesim is {best['hand-written torch'][0] / best['ratesim'][0]:.2f} times as fast")


if __name__ == "__main__":
    main()
