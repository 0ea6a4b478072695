"""The ready-made training loop."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from numbers import Integral
from typing import TYPE_CHECKING, Any

import xarray as xr

from ratesim.description.model import check_seed
from ratesim.errors import RatesimError
from ratesim.files import PathLike
from ratesim.network import Network
from ratesim.running.simulation import progress_bar
from ratesim.training.history import History

if TYPE_CHECKING:
    from ratesim.training.module import NetworkModule

CHECKPOINT_SECONDS = 20.0

_SCHEDULES: dict[str | None, Callable[[float], float]] = {
    None: lambda done: 1.0,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def train(
    network: Network,
    batches: Iterable[Any] | Callable[[int], Iterable[Any]],
    loss: Callable[..., Any],
    *,
    epochs: int = 1,
    steps: int | None = None,
    lr: float = 1e-3,
    schedule: str | Callable[[float], float] | None = None,
    optimizer: Callable[..., Any] | None = None,
    clip: float | None = None,
    recompute: int | None = None,
    validate: Callable[["NetworkModule"], Any] | None = None,
    checkpoint: PathLike | None = None,
    dtype: Any = "float32",
    device: Any = None,
    seed: int | None = None,
    progress: bool = True,
) -> tuple[Network, xr.Dataset]:
    """Train by gradient descent, and return the trained network and the history.

    Under `torchrun`, once `torch.distributed` is initialised, each process takes its share of every
    batch's trials, and DistributedDataParallel averages the gradients.

    Parameters
    ----------
    network
        It is not changed. Its `trainable` weights and parameters are what is learned.
    batches
        A sequence of batches, or a function from the epoch's number to them. A batch is a dict of
        inputs such as ``{"E.drive": array(trial, time, unit)}``, or a pair of that and targets.
    loss
        ``loss(outputs)`` or ``loss(outputs, targets)`` gives a scalar tensor. ``outputs["E.r"]`` is
        (trial, time, unit), and only what the loss reads is computed.
    steps
        The steps of a trial. By default, the inputs' length in time.
    lr, schedule
        The learning rate, and its factor as a function of the share of epochs done: "cosine", or
        your own.
    optimizer
        Called as ``optimizer(parameters, lr=lr)``. By default Adam.
    clip
        The largest norm of the gradient.
    recompute
        Saves memory on long trials: see `NetworkModule.forward`.
    validate
        Given the module after each epoch, without gradients. Its number goes into the history.
    checkpoint
        A file that is kept up to date, and from which the same call resumes. The result is that of
        an uninterrupted call if `batches` gives the same data for the same epoch.
    seed
        Fixes the noise, which is drawn afresh for each batch. By default the network's.

    Returns
    -------
    The trained network, which runs on any backend, and a dataset of `loss` over `step` and
    `validation` over `epoch`.
    """
    from ratesim.training.checkpoints import Checkpoint
    from ratesim.training.stepper import Stepper

    if not isinstance(epochs, Integral) or epochs < 1:
        raise RatesimError(f"epochs must be a positive integer, not {epochs!r}.")
    if isinstance(batches, Mapping) or (isinstance(batches, Iterator) and epochs > 1):
        raise RatesimError(
            "batches must be a list of batches, or a function from the epoch's number to them. A "
            "generator can serve for one epoch only."
        )
    if not callable(schedule) and schedule not in _SCHEDULES:
        raise RatesimError(f"schedule must be 'cosine', a function or None, not {schedule!r}.")
    factor = schedule if callable(schedule) else _SCHEDULES[schedule]
    seed = network.seed if seed is None else check_seed(seed)
    stepper = Stepper(network.to_torch(dtype, device), loss, optimizer, lr, steps, clip, recompute)
    history, store = History(), None
    if checkpoint is not None:
        store = Checkpoint(checkpoint, network, stepper, {"lr": lr, "seed": seed, "clip": clip}
                           | ({"epochs": epochs} if schedule else {}))  # fmt: skip
        history = store.restore()
        if history.epoch > epochs:
            raise RatesimError(
                f"'{checkpoint}' already holds {history.epoch} epochs, over {epochs}."
            )

    saved_at = time.monotonic()
    total = epochs * len(batches) if isinstance(batches, Sized) else None
    with progress_bar(
        total, "batch", progress and stepper.is_leader, initial=len(history.losses)
    ) as bar:
        for epoch in range(history.epoch, epochs):
            stepper.set_rate(lr * factor(epoch / epochs))
            done = history.batches_in(epoch)
            for position, batch in enumerate(batches(epoch) if callable(batches) else batches):
                if position < done:
                    continue
                history.add(stepper.step(batch, seed, len(history.losses)), epoch)
                bar.set_postfix_str(
                    f"epoch {epoch + 1}/{epochs}, loss {history.losses[-1]:.4g}", False
                )
                bar.update()
                if store and time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                    store.save(history)
                    saved_at = time.monotonic()
            if not history.batches_in(epoch):
                raise RatesimError(f"batches gave no batch in epoch {epoch}.")
            history.end_epoch(stepper.evaluate(validate) if validate else None)
            bar.total = bar.total or epochs * history.batches_in(epoch)
    if store:
        store.save(history)
    return stepper.module.to_network(), history.to_dataset()
