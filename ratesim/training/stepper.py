"""One step of gradient descent, in one process or several."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ratesim.backends import check_dtype
from ratesim.description.model import Model
from ratesim.errors import DivergenceError, RatesimError
from ratesim.training.batches import TrainingBatch
from ratesim.training.module import NetworkModule
from ratesim.training.processes import Processes


class _Module(NetworkModule):
    """Only an update changes its parameters. Normalising them again would move their last bits."""

    def project(self) -> None:
        pass

    def constrain(self) -> None:
        super().project()

    def begin_validation(self, epoch: int) -> None:
        self._calls = epoch << 20  # so that its noise does not depend on where a training resumed


class _Outputs(Mapping[str, Tensor]):
    """A run's outputs, which learn what the loss reads: a new name has the run made again."""

    def __init__(
        self, run: Callable[[list[str] | None], dict[str, Tensor]], wanted: list[str]
    ) -> None:
        self._run, self._wanted = run, wanted
        self._tensors = run(wanted) if wanted else {}

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._tensors:
            self._tensors = self._run([*self._wanted, key])
            if key not in self._tensors:
                raise RatesimError(f"outputs[{key!r}] must name one variable, as in 'E.r'.")
            self._wanted.append(key)
        return self._tensors[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._everything())

    def __len__(self) -> int:
        return len(self._everything())

    def _everything(self) -> dict[str, Tensor]:
        self._tensors |= self._run(None)
        return self._tensors


class _Objective(torch.nn.Module):
    """From a batch to its loss, as one module for DistributedDataParallel to wrap.

    Each process simulates its share of the trials, and the loss sees all of them. So it may be a
    sum, or compare trials, and still be that of one process.
    """

    def __init__(
        self, module: _Module, loss: Callable[..., Any], recompute: int | None, processes: Processes
    ) -> None:
        super().__init__()
        self.module, self._recompute, self._processes = module, recompute, processes
        self._loss = [loss]  # in a list, so that a loss that is a module adds no parameters

    def forward(self, job: Callable[[], tuple[TrainingBatch, int, list[str]]]) -> Tensor:
        batch, seed, wanted = job()  # a function, since the wrapper would copy containers
        trials, is_shared = batch.inputs.trials(), self._processes.count > 1
        share = self._processes.share(trials)
        simulated = share or range(1)  # with no trial of its own, a process still takes part
        inputs = batch.inputs.share(simulated) if is_shared else batch.inputs

        def run(record: list[str] | None) -> dict[str, Tensor]:
            outputs = self.module(
                batch.steps, inputs, record, seed, trials=len(simulated),
                first_trial=simulated.start, recompute=self._recompute,
            )  # fmt: skip
            if not is_shared:
                return outputs
            whole = self._processes.whole
            return {key: whole(own[: len(share)], share, trials) for key, own in outputs.items()}

        value = self._loss[0](_Outputs(run, wanted), *batch.targets)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise RatesimError("The loss must return a tensor of one number, such as x.mean().")
        if not value.requires_grad:
            raise RatesimError(
                "The loss does not depend on anything trainable. Compute it from outputs[...] with "
                "torch's operations."
            )
        return value


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Dropout in a loss is noise too: fixed by the seed, and with no effect on the next batch."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


class Stepper:
    def __init__(
        self,
        network: Model,
        loss: Callable[..., Any],
        *,
        optimizer: Callable[..., Any] | None,
        lr: float,
        clip: float | None,
        recompute: int | None,
        seed: int,
        dtype: Any,
        device: Any,
        compile: bool = False,
    ) -> None:
        self.processes = Processes.join(device)
        self.module = _Module(network, check_dtype(dtype), self.processes.device, compile)
        self._parameters = list(self.module.parameters())
        if not self._parameters:
            raise RatesimError(
                "Nothing in the network is trainable. Give Synapses trainable=True, or a "
                "Population trainable=['tau']."
            )
        self.module.constrain()
        self.device, self._clip, self._seed = self._parameters[0].device, clip, seed
        self.optimizer = (
            optimizer(self._parameters, lr=lr)
            if optimizer
            else torch.optim.Adam(self._parameters, lr, fused=self.device.type in ("cpu", "cuda"))
        )
        self._rates = [group["lr"] for group in self.optimizer.param_groups]
        # What the loss has read so far. It decides the order in which gradients are summed.
        self.wanted: list[str] = []
        self._now_wanted: list[str] = []
        self._objective = _Objective(self.module, loss, recompute, self.processes)
        self._synchronised: torch.nn.Module = self._objective
        if self.processes.count > 1:
            self._synchronised = torch.nn.parallel.DistributedDataParallel(
                self._objective, find_unused_parameters=True
            )

    def scale_rate(self, factor: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor

    def evaluate(self, validate: Callable[[NetworkModule], Any], epoch: int) -> float:
        self.module.begin_validation(epoch)
        with torch.no_grad():
            value = validate(self.module)
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise RatesimError(f"validate must return one number, not {value!r:.80}.") from error

    def loss(self, batch: TrainingBatch, number: int) -> float:
        """The loss that step `number` would have, with no change to anything."""
        seed = self._noise_seed(number)
        with _seeded(seed, self.device):
            return self._objective(lambda: (batch, seed, [])).item()

    def find_gradients(self, batch: TrainingBatch, number: int) -> float:
        """The first half of a step, which may be interrupted anywhere. Returns the loss."""
        if self.processes.count > 1 and not self.processes.agree(batch.checksum(number % 2**32)):
            raise RatesimError(
                f"The processes have different batches at step {number}. Give each the same whole "
                "batches, with no DistributedSampler, and a checkpoint path that all can read."
            )
        seed, self._now_wanted = self._noise_seed(number), list(self.wanted)
        self.optimizer.zero_grad()
        with _seeded(seed, self.device):
            loss = self._synchronised(lambda: (batch, seed, self._now_wanted))
            # The processes' gradients are parts of one sum, which the wrapper would average.
            (loss * self.processes.count if self.processes.count > 1 else loss).backward()
        value = loss.item()
        self._check_finite(value, number)
        if self._clip is not None:
            torch.nn.utils.clip_grad_norm_(self._parameters, self._clip)
        return value

    def update(self) -> None:
        self.optimizer.step()
        self.module.constrain()
        self.wanted = self._now_wanted

    def _noise_seed(self, number: int) -> int:
        return int(
            np.random.SeedSequence([self._seed, number]).generate_state(1, np.uint64)[0] >> 1
        )

    def _check_finite(self, loss: float, number: int) -> None:
        gradients = [p.grad.sum() for p in self._parameters if p.grad is not None]
        if not math.isfinite(loss) or not all(math.isfinite(total) for total in gradients):
            what = "The gradient" if math.isfinite(loss) else "The loss"
            raise DivergenceError(
                f"{what} is not finite at training step {number}. Lower lr, pass clip=, or bound "
                "the trainable parameters."
            )
