"""How a resumed training gets back to its place in the data, and checks that it is the same."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ratesim.training.batches import TrainingBatch
from ratesim.training.history import LossHistory
from ratesim.training.position import EpochMark, NotRepeatable, Position
from ratesim.training.randomness import Randomness, to_json
from ratesim.training.stepper import Stepper

_ADVICE = (
    " (a random generator of your own must start as it did in the first call, or be named in "
    "generators= in both)"
)
_OTHER_LOSS = (
    "the loss gives another value than it did for the same data and weights (a random generator "
    "of your own that it uses must be named in generators=)"
)


@dataclass
class _Outcome:
    """Of drawing one epoch again."""

    rest: Iterator[TrainingBatch]
    problem: str | None = None
    has_drifted: bool = False  # as it would if a generator were at another place


@dataclass
class Replay:
    draw: Callable[[int], Iterator[TrainingBatch]]
    validate: Callable[..., Any] | None
    stepper: Stepper
    randomness: Randomness
    history: LossHistory

    def regain(self, position: Position, exact: bool) -> Iterator[TrainingBatch] | None:
        """Draw the batches up to here again. Returns the rest of the epoch, if one is under way."""
        if not self.history.losses:
            return None
        learner, epoch = self.stepper.learner, self.history.epoch
        present, done = learner.snapshot(), self.history.batches_in(epoch)
        marks = [m for m in position.marks if m.epoch >= epoch - 1 and m.checksum is not None]
        rest, problem = None, None
        for mark in marks:
            outcome = self._again(mark, position, present)
            if outcome.has_drifted and mark is marks[0] and 0 < mark.epoch < epoch:
                # That attempt has moved the user's own generators as far as epoch 0 did.
                self._skip(range(1, mark.epoch))
                outcome = self._again(mark, position, present)
            problem = problem or outcome.problem
            if problem and exact:
                raise NotRepeatable(problem)
            rest = outcome.rest if mark.epoch == epoch else None
        if done and rest is None:
            rest = self.draw(epoch)
            for _ in islice(rest, done):
                pass
        if problem or not position.marks:
            position.marks, position.earlier = [EpochMark(epoch, {}, None)] if done else [], {}
        learner.load(present)  # an encoder or a readout may have changed its buffers
        self.randomness.write(position.now)
        return rest

    def _again(self, mark: EpochMark, position: Position, present: dict[str, Any]) -> _Outcome:
        history, is_last = self.history, mark is position.marks[-1]
        # These are the values at the start of the last epoch, and so at the end of the one before.
        self.stepper.learner.load(position.earlier)
        self.randomness.write(mark.first)
        outcome, checksum, count = _Outcome(self.draw(mark.epoch)), 0, 0
        for count, batch in enumerate(islice(outcome.rest, history.batches_in(mark.epoch)), 1):
            if count == 1 and is_last and not self._has_same_loss(batch, mark.epoch):
                # An encoder's data has no checksum, so that only the loss can tell.
                outcome.problem, outcome.has_drifted = _OTHER_LOSS, batch.is_encoded
            checksum = batch.checksum(checksum)
        is_whole = mark.epoch < history.epoch
        count += is_whole and next(outcome.rest, None) is not None
        if (count, checksum) != (history.batches_in(mark.epoch), mark.checksum):
            outcome.has_drifted = True
            outcome.problem = (
                f"batches gives other data for epoch {mark.epoch} than it did before{_ADVICE}"
            )
        if is_whole and self.validate and mark.epoch in history.validations:
            self.stepper.learner.load(present if is_last else position.earlier)
            value = self.stepper.evaluate(self.validate, mark.epoch)
            outcome.has_drifted |= not self._is_close(value, history.validations[mark.epoch])
        return outcome

    def _skip(self, epochs: range) -> None:
        for epoch in epochs:
            for _ in islice(self.draw(epoch), self.history.batches_in(epoch) + 1):
                pass
            if self.validate and epoch in self.history.validations:
                self.stepper.evaluate(self.validate, epoch)

    def _has_same_loss(self, batch: TrainingBatch, epoch: int) -> bool:
        number = len(self.history.losses) - self.history.batches_in(epoch)
        if number == 0:
            # A generator in the loss is at its start, as it was then. Only a second call shows it.
            states, values = (
                json.loads(to_json(self.randomness.read())),
                self.stepper.learner.snapshot(),
            )
            self.stepper.loss(batch, number)
            self.stepper.learner.load(values)
            self.randomness.write(states)
        return self._is_close(self.stepper.loss(batch, number), self.history.losses[number])

    def _is_close(self, found: float, saved: float) -> bool:
        rounding = 1e-4 if self.stepper.like.element_size() == 4 else 1e-9  # another machine's
        return math.isclose(found, saved, rel_tol=rounding) or math.isnan(found) & math.isnan(saved)
