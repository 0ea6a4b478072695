"""Where a training stands in its data."""

from dataclasses import dataclass, field

from torch import Tensor

from ratesim.errors import RatesimError
from ratesim.training.batches import TrainingBatch
from ratesim.training.learner import Learner
from ratesim.training.randomness import States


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

    def add(self, epoch: int, first: States, batch: TrainingBatch, learner: Learner) -> None:
        """Note a batch, just before the update that it leads to."""
        if not self.marks or self.marks[-1].epoch != epoch:
            self.marks = [*self.marks[-1:], EpochMark(epoch, first)]
            self.earlier = learner.snapshot()
        if (checksum := self.marks[-1].checksum) is not None:
            self.marks[-1].checksum = batch.checksum(checksum)
