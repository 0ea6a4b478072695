"""One step of gradient descent, in one process or several."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
import torch

from ratesim.backends import check_dtype
from ratesim.description.model import Model, derived_seed
from ratesim.errors import DivergenceError, RatesimError
from ratesim.training.batches import TrainingBatch
from ratesim.training.learner import Learner, read_modules
from ratesim.training.module import NetworkModule
from ratesim.training.objective import Objective
from ratesim.training.processes import Processes

_TRAINING, _VALIDATION = range(2)  # keep their seeds apart


class _Module(NetworkModule):
    """Only an update changes its parameters. Normalising them again would move their last bits."""

    seeds: Iterator[int]  # for the calls of `validate` that name none

    def project(self) -> None:
        pass

    def limits(self) -> list[tuple[Callable[[Any], None], torch.Tensor]]:
        """Each limited parameter, after the function that moves it back."""
        return [(t.project, self[key]) for key, t in self._trainables.items() if t.is_limited]

    def forward(
        self, steps: int, inputs: Any = None, record: Any = None, seed: Any = None, **options: Any
    ) -> Any:
        seed = next(self.seeds) if seed is None else seed
        return super().forward(steps, inputs, record, seed, **options)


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
        modules: Any,
        optimizer: Callable[..., Any] | None,
        lr: float,
        clip: float | None,
        options: Mapping[str, Any],
        seed: int,
        dtype: Any,
        device: Any,
        compile: bool | None = None,
    ) -> None:
        self.processes = Processes.join(device)
        self.module = _Module(network, check_dtype(dtype), self.processes.device, compile)
        self.like = next(self.module.buffers())  # has the training's dtype and device
        self.device, self._clip, self._seed = self.like.device, clip, seed
        self._limits = self.module.limits()
        self._constrain()
        # A file of the first release goes on by that release's rules.
        self._is_released, self._network_seed = network.follows_format1, network.seed
        others = read_modules(modules).to(self.device, self.like.dtype)
        scales = {} if self._is_released else self.module.scales()
        by_parameter = {self.module[key]: scale for key, scale in scales.items()}
        self.learner = Learner(self.module, others, by_parameter, optimizer, lr)
        self._has_looked = self._is_released
        # What the loss has read so far. It decides the order in which gradients are summed.
        self.wanted: list[str] = []
        self._now_wanted: list[str] = []
        self._objective = Objective(self.module, others, loss, options, self.processes)
        self._synchronised: Callable[..., torch.Tensor] = self._objective.forward
        if self.processes.count > 1:
            self.processes.copy_leaders(others.buffers())
            self.learner.note_buffers()
            self._synchronised = torch.nn.parallel.DistributedDataParallel(
                self._objective, find_unused_parameters=True, broadcast_buffers=False
            )

    def evaluate(self, validate: Callable[[NetworkModule], Any], epoch: int) -> float:
        self.module.seeds = (self._validation_seed(epoch, call) for call in count())
        with torch.no_grad(), self.learner.in_mode(training=False):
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
        self.learner.forget_gradients()
        with _seeded(seed, self.device):
            loss = self._synchronised(lambda: (batch, seed, self._now_wanted))
            if not self._has_looked:
                self.learner.check_all_are_trained(loss)
                self._has_looked = True
            loss.backward()
        value = loss.item()
        if not (math.isfinite(value) and self.learner.finish_gradients(self._clip)):
            what = "The gradient" if math.isfinite(value) else "The loss"
            raise DivergenceError(
                f"{what} is not finite at training step {number}. Lower lr, pass clip=, or bound "
                "the trainable parameters."
            )
        return value

    def update(self) -> None:
        self.learner.update()
        self._constrain()
        self.wanted = self._now_wanted

    def _constrain(self) -> None:
        for project, parameter in self._limits:
            project(parameter)

    def _noise_seed(self, number: int) -> int:
        if self._seed >= 2**32 and not self._is_released:
            # SeedSequence would read the seed's upper half as a smaller seed's step number.
            return derived_seed(self._seed, _TRAINING, number)
        return int(
            np.random.SeedSequence([self._seed, number]).generate_state(1, np.uint64)[0] >> 1
        )

    def _validation_seed(self, epoch: int, call: int) -> int:
        if self._is_released:
            return (self._network_seed + (epoch << 20) + call) % 2**63
        return derived_seed(self._seed, _VALIDATION, epoch, call)
