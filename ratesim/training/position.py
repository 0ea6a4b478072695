"""Where a training stands in its data, and how it gets back there."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from torch import Tensor

from ratesim.errors import RatesimError
from ratesim.training.batches import TrainingBatch
from ratesim.training.history import LossHistory
from ratesim.training.randomness import Randomness, States
from ratesim.training.stepper import Stepper

Draw = Callable[[int], Iterator[TrainingBatch]]


class NotRepeatable(RatesimError):
    """A resumed training would not be the uninterrupted one."""


@dataclass
class EpochMark:
    epoch: int
    first: States  # before its first batch was drawn
    checksum: int | None = 0  # of its batches so far; none if they came from different calls


@dataclass
class Position:
    """The last two epochs, so that a whole one can be drawn again and compared on resuming."""

    marks: list[EpochMark] = field(default_factory=list)
    now: States = field(default_factory=dict)
    # The parameters before the last epoch's first step, to compute that step's loss again.
    earlier: dict[str, Tensor] = field(default_factory=dict)

    def add(self, epoch: int, first: States, batch: TrainingBatch, stepper: Stepper) -> None:
        """Note a batch, just before the update that it leads to."""
        if not self.marks or self.marks[-1].epoch != epoch:
            self.marks = [*self.marks[-1:], EpochMark(epoch, first)]
            self.earlier = {n: p.detach().clone() for n, p in stepper.module.named_parameters()}
        if (checksum := self.marks[-1].checksum) is not None:
            self.marks[-1].checksum = batch.checksum(checksum)

    def regain(
        self,
        draw: Draw,
        history: LossHistory,
        stepper: Stepper,
        randomness: Randomness,
        exact: bool,
    ) -> Iterator[TrainingBatch] | None:
        """Draw the batches up to here again. Returns the rest of the epoch, if one is under way."""
        done = history.batches_in(history.epoch)
        rest, problem = None, None
        for mark in self.marks:
            if mark.epoch < history.epoch - 1 or mark.checksum is None:
                continue
            randomness.write(mark.first)
            batches, checksum, count = draw(mark.epoch), 0, 0
            for count, batch in enumerate(islice(batches, history.batches_in(mark.epoch)), 1):
                if count == 1 and mark is self.marks[-1]:
                    same_loss = self._has_same_loss(batch, history, stepper)
                checksum = batch.checksum(checksum)
            if mark.epoch == history.epoch:
                rest = batches
            elif next(batches, None) is not None:
                count += 1
            if (count, checksum) != (history.batches_in(mark.epoch), mark.checksum):
                problem = f"batches gives other data for epoch {mark.epoch} than it did before"
            elif mark is self.marks[-1] and not same_loss:
                problem = "the loss gives another value than it did for the same data and weights"
            if problem and exact:
                raise NotRepeatable(problem)
        if done and rest is None:
            rest = islice(draw(history.epoch), done, None)
        if problem or not self.marks:
            self.marks, self.earlier = [EpochMark(history.epoch, {}, None)] if done else [], {}
        randomness.write(self.now)
        return rest

    def _has_same_loss(self, batch: TrainingBatch, history: LossHistory, stepper: Stepper) -> bool:
        number = len(history.losses) - history.batches_in(self.marks[-1].epoch)
        parameters = dict(stepper.module.named_parameters())
        present = {name: parameter.detach().clone() for name, parameter in parameters.items()}
        for name, parameter in parameters.items():
            parameter.data.copy_(self.earlier[name])
        loss = stepper.loss(batch, number)
        for name, parameter in parameters.items():
            parameter.data.copy_(present[name])
        rounding = 1e-4 if parameter.element_size() == 4 else 1e-9  # another machine's
        return math.isclose(loss, history.losses[number], rel_tol=rounding)
