"""Go through the epochs, so that the state between any two steps can be saved and taken up."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from ratesim.errors import RatesimError
from ratesim.running.simulation import progress_bar
from ratesim.storage import StopSignals
from ratesim.training.batches import BatchReader, TrainingBatch
from ratesim.training.checkpoints import Checkpoint
from ratesim.training.history import LossHistory
from ratesim.training.position import NotRepeatable, Position
from ratesim.training.randomness import Randomness, to_json
from ratesim.training.replay import Replay
from ratesim.training.stepper import Stepper


class _Signals(StopSignals):
    """Installed once for a whole training, since changing a handler at each step is slow."""

    def hold(self, wanted: bool) -> None:
        self._hold = wanted
        if self.waiting and not wanted:
            self.deliver()


class Training:
    def __init__(
        self,
        stepper: Stepper,
        batches: Any,
        steps: int | None,
        validate: Callable[..., Any] | None,
        generators: Any,
        store: Checkpoint | None,
        save_interval: float,
    ) -> None:
        self._stepper, self._batches = stepper, batches
        self._read = BatchReader(stepper.module, stepper.like, steps)
        self._validate, self._store, self._interval = validate, store, save_interval
        self._randomness = Randomness(stepper.device, batches, generators)
        self._history, self._position = LossHistory(), Position()
        self._saved_at, self._can_save = time.monotonic(), False
        self._signals = _Signals(hold=False)

    def run(self, factors: Sequence[float], exact: bool, progress: bool) -> LossHistory:
        """`factors` scale the learning rate, one for each epoch."""
        processes = self._stepper.processes
        if processes.count > 1:  # so that all shuffle alike
            states = processes.leaders(to_json(self._randomness.read()))
            self._randomness.write(json.loads(states))
        if self._store is None:
            self._train(factors, None, progress)
            return self._history
        rest = self._resume(self._store, exact)
        with self._signals:
            try:
                self._train(factors, rest, progress)
                self._save()
            except BaseException as error:
                try:
                    self._save()
                except RatesimError as failure:
                    error.add_note(f"The last steps were not saved. {failure}")
                raise
        processes.agree(0)  # none returns before the file is written
        return self._history

    def _draw(self, epoch: int) -> Iterator[TrainingBatch]:
        batches = self._batches(epoch) if callable(self._batches) else self._batches
        if batches is None:
            raise RatesimError("The function given as batches must return or yield them.")
        is_ready_made = isinstance(batches, Sequence) and bool(self._stepper.learner.others)
        for number, given in enumerate(batches):
            batch = self._read(given)
            if is_ready_made and (number or not callable(self._batches)) and batch.is_encoded:
                raise RatesimError(
                    "These batches were encoded before the updates that change the encoder. Give "
                    "a function of the epoch that encodes and yields one batch at a time."
                )
            yield batch

    def _resume(self, store: Checkpoint, exact: bool) -> Iterator[TrainingBatch] | None:
        stepper = self._stepper
        try:
            self._history, self._position = store.restore(exact)
            if not stepper.processes.agree(len(self._history.losses)):
                raise RatesimError(f"Every process must be able to read '{store.path}'.")
            replay = Replay(self._draw, self._validate, stepper, self._randomness, self._history)
            return replay.regain(self._position, exact)
        except NotRepeatable as problem:
            raise RatesimError(
                f"Cannot resume '{store.path}' exactly: {problem}. Repeat the call that wrote it, "
                "give another checkpoint path to start afresh, or pass exact=False to go on from "
                "its weights all the same."
            ) from None

    def _train(
        self, factors: Sequence[float], rest: Iterator[TrainingBatch] | None, progress: bool
    ) -> None:
        stepper, history, epochs, total = self._stepper, self._history, len(factors), None
        with suppress(TypeError):  # a function has no length, and a DataLoader may have none
            total = epochs * len(self._batches)
        changing: Any = self._changing if self._store else nullcontext
        wanted = progress and not stepper.processes.rank
        with progress_bar(total, "batch", wanted, initial=len(history.losses)) as bar:
            for epoch in range(history.epoch, epochs):
                stepper.learner.scale_rate(factors[epoch])
                first = self._randomness.read() if self._store else {}
                for batch in rest or self._draw(epoch):
                    loss = stepper.find_gradients(batch, len(history.losses))
                    with changing():
                        if self._store:
                            self._position.add(epoch, first, batch, stepper.learner)
                        stepper.update()
                        history.add(loss, epoch)
                    if wanted:
                        bar.set_postfix_str(f"epoch {epoch + 1}/{epochs}, loss {loss:.4g}", False)
                        bar.update()
                if not history.batches_in(epoch):
                    raise RatesimError(f"batches gave no batch in epoch {epoch}.")
                validation = stepper.evaluate(self._validate, epoch) if self._validate else None
                with changing():
                    history.end_epoch(validation)
                rest, bar.total = None, bar.total or epochs * history.batches_in(epoch)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """The state goes from one whole to the next. If that fails, it must not be saved."""
        self._signals.hold(True)
        try:
            self._can_save = False
            yield
            self._position.now = self._randomness.read()
            self._can_save = True
        finally:
            self._signals.hold(False)
        if time.monotonic() - self._saved_at >= self._interval:
            self._save()

    def _save(self) -> None:
        with StopSignals():
            if self._store and self._can_save:
                self._can_save = False
                self._store.save(self._history, self._position)
                self._saved_at = time.monotonic()
