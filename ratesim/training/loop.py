"""The ready-made training loop."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import xarray as xr

from ratesim.description.model import AnyModel, Model, check_seed
from ratesim.errors import RatesimError
from ratesim.storage.files import PathLike, as_path
from ratesim.storage.format1 import as_begun

if TYPE_CHECKING:
    from ratesim.training.module import NetworkModule

CHECKPOINT_SECONDS = 20.0

_SCHEDULES: dict[str | None, Callable[[float], float]] = {
    None: lambda done: 1.0,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def train(
    network: AnyModel,
    batches: Iterable[Any] | Callable[[int], Iterable[Any]],
    loss: Callable[..., Any],
    *,
    modules: Any = (),
    epochs: int = 1,
    steps: int | None = None,
    lr: float = 1e-3,
    schedule: str | Callable[[float], float] | None = None,
    optimizer: Callable[..., Any] | None = None,
    clip: float | None = None,
    recompute: int | None = None,
    every: int | None = None,
    average: bool = False,
    validate: Callable[["NetworkModule"], Any] | None = None,
    checkpoint: PathLike | None = None,
    exact: bool = True,
    generators: Any = (),
    dtype: Any = "float32",
    device: Any = None,
    compile: bool | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> tuple[AnyModel, xr.Dataset]:
    """Train by gradient descent, and return the trained network and the history.

    Under `torchrun`, each process simulates its share of every batch's trials, and
    DistributedDataParallel joins the gradients. The result is that of one process.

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
    modules
        Torch modules or parameters to train and checkpoint too: a readout that `loss` calls, or an
        encoder that `batches` calls. They are changed in place, and moved to `dtype` and `device`.
    steps
        The steps of a trial. By default, the inputs' length in time.
    lr, schedule
        The learning rate, and its factor as a function of the share of epochs done: "cosine", or
        your own. A value with a unit learns relative to its size: see `NetworkModule.scales`.
    optimizer
        Called as ``optimizer(parameters, lr=lr)``. By default Adam.
    clip
        The largest norm of the gradient.
    recompute
        Saves memory on long trials: see `NetworkModule.forward`.
    every, average
        The loss gets one sample in so many steps, or with `average` their mean.
    validate
        Given the module after each epoch, without gradients. Its number goes into the history.
    checkpoint
        A file that is kept up to date, and from which the same call resumes to exactly the
        uninterrupted result.
    exact
        Whether resuming raises if the data, the loss or a setting is not what it was. If false,
        training goes on from the saved weights and optimiser state all the same.
    generators
        Your own random generators, to keep in the checkpoint beside the global ones and a
        DataLoader's. Without this, resuming brings them back by drawing the earlier batches again.
    compile
        As for `Network.run`.
    seed
        Fixes the noise, which is drawn afresh for each batch. By default the network's.

    Returns
    -------
    The trained network, which runs on any backend, and a dataset of `loss` over `step` and
    `validation` over `epoch`.
    """
    from ratesim.training.checkpoints import Checkpoint
    from ratesim.training.epochs import Training
    from ratesim.training.stepper import Stepper

    _check_arguments(network, batches, loss, epochs, {"lr": lr, "clip": clip})
    if not callable(schedule) and schedule not in list(_SCHEDULES):
        raise RatesimError(f"schedule must be 'cosine', a function or None, not {schedule!r}.")
    factor = schedule if callable(schedule) else _SCHEDULES[schedule]
    factors = [float(factor(epoch / epochs)) for epoch in range(epochs)]
    network = network if checkpoint is None else as_begun(network, as_path(checkpoint))
    seed = network.noise_seed if seed is None else check_seed(seed)
    lr, clip = float(lr), None if clip is None else float(clip)
    options = {"recompute": recompute, "every": every, "average": average}
    stepper = Stepper(
        network, loss, modules=modules, optimizer=optimizer, lr=lr, clip=clip, options=options,
        seed=seed, dtype=dtype, device=device, compile=compile,
    )  # fmt: skip
    store = None
    if checkpoint is not None:
        settings = {"lr": lr, "seed": seed, "clip": clip}
        settings |= {"epochs": int(epochs)} if schedule else {}
        settings |= {"every": int(every), "average": bool(average)} if every else {}
        store = Checkpoint(checkpoint, network, stepper, settings, factors)
    training = Training(stepper, batches, steps, validate, generators, store, CHECKPOINT_SECONDS)
    with stepper.learner.in_mode(training=True):
        history = training.run(factors, exact, progress)
    ran = {"kernels": stepper.module.kernels} if stepper.module.kernels else {}
    return stepper.module.to_network(), history.to_dataset().assign_attrs(ran)


def _check_arguments(
    network: Any, batches: Any, loss: Any, epochs: Any, sizes: Mapping[str, Any]
) -> None:
    if not isinstance(network, Model) or not callable(loss):
        raise RatesimError("train takes a Network, its batches and a loss function, in that order.")
    if not isinstance(epochs, Integral) or int(epochs) < 1:
        raise RatesimError(f"epochs must be a positive integer, not {epochs!r}.")
    for name, size in sizes.items():
        if (size is not None or name == "lr") and not (isinstance(size, Real) and float(size) >= 0):
            raise RatesimError(f"{name} must be a positive number, not {size!r}.")
    is_listed = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if (
        isinstance(batches, Mapping)
        or not (is_listed or callable(batches))
        or (isinstance(batches, Iterator) and int(epochs) > 1)
    ):
        raise RatesimError(
            "batches must be a list of batches, or a function from the epoch's number to them. A "
            "generator can serve for one epoch only."
        )
