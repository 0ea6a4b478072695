"""Advance a bound network: in chunks that allow Ctrl-C and a progress bar, and checked for NaN."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from math import isfinite
from typing import Any, cast

import numpy as np
from tqdm.auto import tqdm

from ratesim.backends import start_engine
from ratesim.backends.buffers import allocate
from ratesim.backends.grouped import GroupedEngine, rows_of
from ratesim.backends.protocol import Advance, Chunk, Engine, Mode, Remote, Values
from ratesim.errors import DivergenceError
from ratesim.plan.program import Plan, Slot
from ratesim.running.bind import Binding
from ratesim.running.divergence import divergence_error, first_non_finite, watched
from ratesim.running.step_check import StepCheck
from ratesim.running.window_means import ended_windows, prepare_means

CHUNK_SECONDS = 0.2
LONGEST_CHUNK_SECONDS = 1.0  # for a state so large that checking it more often would show
CHUNK_BYTES = 32 << 20  # of inputs, noise and samples on their way
QUIET_SECONDS = 2.0  # shorter work shows no progress bar
FIRST_CHUNK_WORK = 1 << 20  # values that are computed, which takes about a millisecond

Buffers = Mapping[Slot, np.ndarray]


def progress_bar(total: int | None, unit: str, wanted: bool, **options: Any) -> Any:
    pause = 0.1 if sys.stderr.isatty() else QUIET_SECONDS  # a log keeps every update
    options |= {"delay": QUIET_SECONDS, "mininterval": pause, "leave": False}
    return tqdm(total=total, unit=unit, disable=not wanted, **options)


class Simulation:
    """An engine at a step. The caller says where samples go."""

    def __init__(self, binding: Binding) -> None:
        self.binding, self.now = binding, binding.steps.start
        self.step_check = StepCheck(binding)
        self._seconds = self._checking_seconds = 0.0  # that the last chunk took
        self.start_engine(binding.values)

    def start_engine(self, values: Values) -> None:
        binding, options = self.binding, self.binding.options

        def started(plan: Plan, own: Values, size: int) -> Engine:
            return start_engine(
                options.backend, plan, own, size, binding.dtype, options.device, options.compile
            )

        groups = [
            (started(plan, rows_of(own, rows), len(rows)), rows)
            for plan, own, rows in binding.by_delay(values)
        ]
        self.engine: Engine = (
            GroupedEngine(binding.plan, groups)
            if groups
            else started(binding.plan, values, binding.batch.size)
        )
        binding.kernels = partial(getattr, groups[0][0] if groups else self.engine, "kernels", None)
        is_remote = options.backend == "torch" and isinstance(self.engine, Remote)
        self._remote = cast(Remote, self.engine) if is_remote else None
        self._watched = watched(binding.plan) if options.strict else []
        self._before: dict[Slot, np.ndarray] = {}  # the state at the start of the last chunk
        self._read_before: Callable[[], Values] = self._before.copy

    def sampled_steps(self, first: int, stop: int) -> range:
        """Samples lie on one grid from t = 0, so that joined runs equal one long run."""
        every = self.binding.every
        if self.binding.options.average:
            return ended_windows(first, stop, every)
        return range(-(-first // every) * every, stop, every)

    def buffers(self, samples: int) -> dict[Slot, np.ndarray]:
        batch, dtype = self.binding.batch.size, self.binding.dtype
        plan = self.binding.plan
        slots = (plan.window_sums.get(slot, slot) for slot in plan.sampled)
        return {slot: allocate((batch, samples, slot.space.size), dtype) for slot in slots}

    def longest_chunk(self, bytes_per_sample: int, most_bytes: int) -> int:
        per_step = self.binding.fed_bytes_per_step() + bytes_per_sample / self.binding.every
        return max(1, int(most_bytes / max(1, per_step)))

    def chunks(
        self, steps: range, bytes_per_sample: int, room: Callable[[], int] | None = None
    ) -> Iterator[int]:
        """The length of each next chunk, which the caller then passes to `advance`."""
        longest = self.longest_chunk(bytes_per_sample, CHUNK_BYTES * (8 if self._remote else 1))
        length = max(1, FIRST_CHUNK_WORK // (self.binding.plan.work * self.binding.batch.size))
        is_wanted = self.binding.options.progress and steps.stop - self.now > length
        done = self.now - steps.start
        with progress_bar(len(steps), "step", is_wanted, initial=done, unit_scale=True) as bar:
            while self.now < steps.stop:
                self.step_check.if_due(self.engine, self.now)
                limits = longest, steps.stop - self.now, self.step_check.due - self.now
                yield (count := min(length, *limits, room() if room else length))
                bar.update(count)
                aim = min(max(CHUNK_SECONDS, 50 * self._checking_seconds), LONGEST_CHUNK_SECONDS)
                length = max(1, int(min(100 * length, count * aim / max(self._seconds, 1e-6))))
        self.step_check.if_due(self.engine, self.now)

    def prepare(self, count: int, out: Buffers) -> Advance:
        """A function that takes any of the next `count` steps."""
        steps, every = range(self.now, self.now + count), self.binding.every
        samples = len(self.sampled_steps(steps.start, steps.stop))
        out = {slot: array[:, :samples] for slot, array in out.items()}
        keys = self.binding.keys_for_noise() if self.engine.draws_noise else {}
        feeds = self.binding.feeds(steps, [s for s in self.binding.plan.loaded if s not in keys])
        chunk, sums = Chunk(steps, feeds, every, out, keys), self.binding.plan.window_sums
        return prepare_means(self.engine, chunk, sums) if sums else self.engine.prepare(chunk)

    def advance(self, count: int, out: Buffers) -> None:
        started = time.perf_counter()
        prepared = self.prepare(count, out)
        self.keep_state()
        taking = time.perf_counter()
        first, self.now = self.now, self.now + count
        prepared(first, count, Mode.LAST)
        if self._remote:
            self._remote.wait()
        taken = time.perf_counter()
        self.check_finite(prepared, first)
        self._checking_seconds = time.perf_counter() - taken
        self._seconds = max(taken - taking, taken - started - self._checking_seconds)

    def keep_state(self) -> None:
        """So that a step at which it stops being finite can be found."""
        if self._remote and self._watched:
            self._read_before = self._remote.snapshot()
            return
        for slot in self.binding.plan.carried if self._watched else ():
            values = self.engine.read(slot)
            if slot not in self._before or self._before[slot].shape != values.shape:
                self._before[slot] = allocate(values.shape, values.dtype)
            self._before[slot][...] = values

    def check_finite(self, prepared: Advance, first: int | None) -> None:
        """`first` is the kept state's step. After an error, `now` is just past the fatal one."""
        if self._remote and not self._remote.may_not_be_finite(self._watched):
            return
        for slot in self._watched:
            values = self.engine.read(slot)
            # The quickest test there is. A sum of squares can also overflow, so it is confirmed.
            is_suspect = values.size > 4096 or not isfinite(np.vdot(values, values))
            if is_suspect and first_non_finite({slot: values}):
                raise self._locate(prepared, first)

    def _state(self) -> Values:
        return {slot: self.engine.read(slot).copy() for slot in self.binding.plan.carried}

    def _locate(self, prepared: Advance, first: int | None) -> DivergenceError:
        """Halve the chunk until the fatal step is left. Its samples are the same when redone."""

        def watched_now() -> Values:
            return {slot: self.engine.read(slot) for slot in self._watched}

        if first is None:
            return divergence_error(self.binding, None, watched_now(), self.now - 1)
        state = self._read_before()
        count = self.now - first
        while count > 1:
            half = count // 2
            self.engine.write(state)
            prepared(first, half, Mode.PLAIN)
            if first_non_finite(watched_now()):
                count = half
            else:
                state, first, count = self._state(), first + half, count - half
        self.engine.write(state)
        prepared(first, 1, Mode.LAST)
        self.now = first + 1
        return divergence_error(self.binding, state, watched_now(), first)
