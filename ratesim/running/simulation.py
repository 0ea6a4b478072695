"""Advance a job in chunks: short enough for Ctrl-C and a progress bar, and checked for NaN."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ratesim.backends import start_engine
from ratesim.backends.protocol import Chunk, Values
from ratesim.buffers import allocate
from ratesim.errors import DivergenceError
from ratesim.plan.program import Slot
from ratesim.running.divergence import divergence_error, first_non_finite, watched
from ratesim.running.job import Job

CHUNK_SECONDS = 0.2
LONGEST_CHUNK_SECONDS = 1.0  # for a state so large that checking it more often would show
CHUNK_BYTES = 32 << 20  # of inputs, noise and samples on their way
QUIET_SECONDS = 2.0  # shorter work shows no progress bar


def progress_bar(total: int | None, unit: str, wanted: bool, **options: Any) -> Any:
    pause = 0.1 if sys.stderr.isatty() else QUIET_SECONDS  # a log keeps every update
    options |= {"delay": QUIET_SECONDS, "mininterval": pause, "leave": False}
    return tqdm(total=total, unit=unit, disable=not wanted, **options)


class Simulation:
    def __init__(
        self, job: Job, backend: str, device: Any, every: int, strict: bool, compile: bool = False
    ) -> None:
        self.job, self.every, self.strict = job, every, strict
        self.engine = start_engine(
            backend, job.plan, job.values, job.batch.size, job.dtype, device, compile
        )
        self.step = job.steps.start
        self._before: dict[Slot, np.ndarray] = {}  # the state at the start of the last chunk
        self._seconds = self._checking_seconds = 0.0  # that the last chunk took

    def sampled_steps(self, first: int, stop: int) -> range:
        """Samples lie on one grid from t = 0, so that joined runs equal one long run."""
        return range(-(-first // self.every) * self.every, stop, self.every)

    def buffers(self, samples: int) -> dict[Slot, np.ndarray]:
        batch, dtype = self.job.batch.size, self.job.dtype
        return {s: allocate((batch, samples, s.space.size), dtype) for s in self.job.plan.sampled}

    def chunks(
        self, progress: bool, bytes_per_sample: int, room: Callable[[], int] | None = None
    ) -> Iterator[int]:
        """The length of each next chunk, which the caller then passes to `advance`."""
        job = self.job
        bytes_per_step = job.fed_bytes_per_step() + bytes_per_sample / self.every
        longest, count = max(1, int(CHUNK_BYTES / max(1, bytes_per_step))), 1
        done = self.step - job.steps.start
        with progress_bar(len(job.steps), "step", progress, initial=done, unit_scale=True) as bar:
            while self.step < job.steps.stop:
                count = min(count, longest, job.steps.stop - self.step, room() if room else count)
                yield count
                bar.update(count)
                aim = min(max(CHUNK_SECONDS, 50 * self._checking_seconds), LONGEST_CHUNK_SECONDS)
                count = max(1, int(count * min(100, aim / max(self._seconds, 1e-6))))

    def advance(self, count: int, out: Mapping[Slot, np.ndarray], is_last: bool) -> None:
        """Take `count` steps. After a `DivergenceError`, `step` is just past the fatal one."""
        first, started = self.step, time.perf_counter()
        for slot in self.job.plan.carried if self.strict else ():
            values = self.engine.read(slot)
            if slot not in self._before or self._before[slot].shape != values.shape:
                self._before[slot] = allocate(values.shape, values.dtype)
            self._before[slot][...] = values
        self._take(first, count, out, is_last)
        if self.strict and first_non_finite(self._watched()):
            raise self._locate(self._before, first, count, out)
        self._checking_seconds = time.perf_counter() - started - self._seconds

    def _take(self, first: int, count: int, out: Mapping[Slot, np.ndarray], is_last: bool) -> None:
        started, samples = time.perf_counter(), len(self.sampled_steps(first, first + count))
        out = {slot: array[:, :samples] for slot, array in out.items()}
        feeds = self.job.feeds(range(first, first + count))
        self.engine.advance(Chunk(first, count, feeds, self.every, out, is_last))
        self.step, self._seconds = first + count, time.perf_counter() - started

    def _watched(self) -> Values:
        return {slot: self.engine.read(slot) for slot in watched(self.job.plan)}

    def _snapshot(self) -> Values:
        return {slot: self.engine.read(slot).copy() for slot in self.job.plan.carried}

    def _locate(
        self, state: Values, first: int, count: int, out: Mapping[Slot, np.ndarray]
    ) -> DivergenceError:
        """Halve the chunk until the fatal step is left. Its samples are the same when redone."""
        while count > 1:
            half = count // 2
            self.engine.write(state)
            self._take(first, half, out, is_last=False)
            if first_non_finite(self._watched()):
                count = half
            else:
                taken = len(self.sampled_steps(first, first + half))
                out = {slot: array[:, taken:] for slot, array in out.items()}
                state, first, count = self._snapshot(), first + half, count - half
        self.engine.write(state)
        self._take(first, 1, out, is_last=True)
        return divergence_error(self.job, state, self._watched(), first)
