"""Small trainings that tests run both in their own process and, as a script, in others."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import ratesim as rs

STEPS, UNITS = 3, 4


def network(noise=True):
    """Noisy, bounded and normalised, so that every kind of state matters."""
    drift = "dr/dt = (-r + tanh(I + x)) / tau" + (" + 0.1 * xi" if noise else "")
    cells = rs.Population(
        UNITS, f"{drift} \n I : 1 \n x : 1", name="P", params={"tau": 2.0},
        trainable={"tau": (1.0, None)},
    )  # fmt: skip
    cells.r = np.linspace(-1, 1, UNITS)
    w = np.random.default_rng(0).normal(size=(UNITS, UNITS))
    line = "I_post = w * r_pre : 1 (summed)"
    loop = rs.Synapses(cells, cells, line, w=w, trainable=True, normalize="l2")
    return rs.Network(cells, loop, dt=1, seed=3)


def samples(count=11):
    rng = np.random.default_rng(1)
    return rng.normal(size=(count, STEPS, UNITS)), rng.normal(size=(count, UNITS))


def listed(sizes=(4, 4, 3)):
    x, y = samples(sum(sizes))
    cuts = np.cumsum(sizes)[:-1]
    return [({"P.x": a}, b) for a, b in zip(np.split(x, cuts), np.split(y, cuts), strict=True)]


def loader(**options):
    pairs = [({"P.x": x}, y) for x, y in zip(*samples(), strict=True)]
    return DataLoader(pairs, batch_size=4, shuffle=True, **options)


def mean_loss(outputs, targets):
    return ((outputs["P.r"][:, -1] - targets) ** 2).mean() + 0.1 * outputs["P_to_P.exc"].mean()


def coupled_loss(outputs, targets):
    """No mean over trials: a sum, a statistic of the whole batch, and dropout."""
    error = torch.nn.functional.dropout(outputs["P.r"][:, -1] - targets, 0.2)
    return (error**2).sum() + (outputs["P.r"].mean() - 1) ** 2


def at_call(number, action, function=mean_loss):
    """The function, which first calls `action` when it is called for the `number`-th time."""
    calls = []

    def wrapped(*arguments):
        calls.append(None)
        if len(calls) == number:
            action()
        return function(*arguments)

    return wrapped


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def outcome(net, history):
    return np.concatenate([net["P_to_P"].w.ravel(), [net["P"].tau], history.to_array().values.flat])


def train(batches, loss=mean_loss, noise=True, **options):
    options = {"epochs": 3, "lr": 0.05, "progress": False} | options
    return outcome(*rs.train(network(noise), batches, loss, **options))


def as_in_release(loss=mean_loss, **options):
    """Version 0.1.0 ran this to its end, and again with Ctrl-C at call 11 of the loss."""
    cell = "dr/dt = (-r + tanh(I + x)) / tau + 0.1 * xi / sqrt(tau) \n I : 1 \n x : 1"
    cells = rs.Population(UNITS, cell, name="P", params={"tau": 20 * rs.ms}, trainable=["tau"])
    loop = rs.Synapses(cells, cells, "I_post = w * r_pre : 1 (summed)", w=0.1, trainable=True)
    rng, (x, y) = np.random.default_rng(0), samples()
    trained, history = rs.train(
        rs.Network(cells, loop, dt=2 * rs.ms, method="euler", seed=2**40),
        lambda epoch: (({"P.x": x * rng.normal()}, y) for _ in range(3)), loss, epochs=6, lr=0.05,
        validate=lambda module: sum(module(3)["P.r"].sum() for _ in range(2)), dtype="float64",
        clip=0.02, **options,
    )  # fmt: skip
    weights, tau = trained["P_to_P"].w.ravel(), trained["P"].tau.m_as(rs.ms)
    return np.concatenate([weights, [tau], history.loss, history.validation])


def with_modules(wrap=lambda loss: loss, **options):
    """An encoder and a readout with running means and dropout, and a gain that both use."""
    encoder = nn.Sequential(nn.Linear(UNITS, UNITS), nn.BatchNorm1d(STEPS), nn.Dropout(0.1))
    readout = nn.Sequential(nn.BatchNorm1d(UNITS), nn.Dropout(0.1), nn.Linear(UNITS, UNITS))
    gain = nn.Parameter(torch.tensor(1.0))

    def batches(epoch):
        for inputs, y in listed((4, 5, 2)):
            yield {"P.x": gain * encoder(torch.tensor(inputs["P.x"]))}, y

    def loss(outputs, y):
        return (gain * readout(outputs["P.r"][:, -1]) - y).square().mean()

    def validate(module):
        ((inputs, y), *_) = batches(0)
        return loss(module(STEPS, inputs), torch.tensor(y))

    options |= {
        "validate": validate,
        "dtype": "float64",
        "optimizer": partial(torch.optim.SGD, momentum=0.5),
    }
    result = train(batches, wrap(loss), modules=[encoder, readout, gain], **options)
    tensors = [*encoder.state_dict().values(), *readout.state_dict().values(), gain.detach()]
    return np.concatenate([result, *(tensor.ravel() for tensor in tensors)])


SHARED = {
    "with modules": with_modules,
    "plain": lambda: train(listed((4, 4)), noise=False, dtype="float64"),
    "noisy and uneven": lambda: train(listed((5, 3, 1)), dtype="float64", clip=0.5, recompute=2),
    "coupled": lambda: train(
        listed((5, 2)), coupled_loss, dtype="float64", optimizer=torch.optim.SGD
    ),
    "shuffled": lambda: train(loader(), dtype="float64"),
}


def under_torchrun(folder):
    rank, results = int(os.environ["RANK"]), {}
    for name, case in SHARED.items():
        torch.manual_seed(rank)  # as different as unseeded processes are
        results[name] = case()
    options = {"dtype": "float64", "checkpoint": folder / "shared.nc"}
    try:
        torch.manual_seed(rank)
        train(loader(), at_call(5, press_ctrl_c), **options)
    except KeyboardInterrupt:
        torch.distributed.barrier()
        results["resumed"] = train(loader(), **options)
    try:
        train(listed()[rank:])
    except rs.RatesimError as error:
        results["refusal"] = str(error)
    np.savez(folder / f"rank{rank}.npz", **results)


def until_ended(how, path):
    """Train on a shuffling loader until step 5, which ends in the given way."""
    import resource

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    if how != "SIGTERM":
        rs.training.loop.CHECKPOINT_SECONDS = 0
    end = fill_disk if how == "full" else lambda: signal.raise_signal(getattr(signal, how))
    torch.manual_seed(0)
    train(loader(), at_call(5, end), checkpoint=path)


if __name__ == "__main__":
    if sys.argv[1] == "torchrun":
        under_torchrun(Path(sys.argv[2]))
    else:
        until_ended(*sys.argv[1:])
