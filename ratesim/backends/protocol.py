"""What the run layer hands to a backend, and what it gets back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np

from ratesim.plan.program import Side, Slot

Values = Mapping[Slot, np.ndarray]  # each (batch or 1, size or 1)
Shortcuts = Mapping[tuple[Slot, Side], Callable[[np.ndarray], np.ndarray]]


@dataclass(frozen=True)
class Feed:
    """Values from outside: at the chunk's step k, element b reads data[rows[b], samples[k]]."""

    data: Any  # (rows, samples, size or 1)
    rows: np.ndarray | None  # None where data has one row for all, or one for each
    samples: np.ndarray

    def part(self, steps: slice) -> "Feed":
        """A lone sample is copied, since its owner may write the next value into it."""
        samples = self.samples[steps]
        data = self.data[:, samples[0] : samples[-1] + 1]
        is_lone = data.shape[1] == 1 and isinstance(data, np.ndarray)
        return Feed(data.copy() if is_lone else data, self.rows, samples - samples[0])


@dataclass(frozen=True)
class Chunk:
    """A stretch of steps. Those whose number `every` divides are recorded."""

    steps: range
    feeds: Mapping[Slot, Feed]
    every: int
    out: Mapping[Slot, np.ndarray]  # (batch, recorded steps, size) for each sampled slot
    keys: Mapping[Slot, np.ndarray] = field(default_factory=dict)  # of noise that has no feed

    def part(self, first: int, count: int) -> "Chunk":
        done = first - self.steps.start
        feeds = {s: f.part(slice(done, done + count)) for s, f in self.feeds.items()}
        out = {s: array[:, self.samples(first, count)] for s, array in self.out.items()}
        return Chunk(range(first, first + count), feeds, self.every, out, self.keys)

    def samples(self, first: int, count: int) -> slice:
        """Where those steps are recorded in `out`."""
        return slice(self.samples_before(first), self.samples_before(first + count))

    def samples_before(self, step: int) -> int:
        return -(-step // self.every) + self.steps.start // -self.every


class Mode:
    """How a call ends. Plain numbers, since a closed loop cannot afford an enum's lookup."""

    PLAIN = 0
    LAST = 1  # its last step also computes the results
    LOOK = 2  # it computes the results of the present state, and takes no step


Advance = Callable[[int, int, int], None]  # the first step, their number, and a `Mode`


@runtime_checkable
class Remote(Protocol):
    """An engine whose values are costly to read."""

    def snapshot(self) -> Callable[[], Values]:
        """A function that gives the carried values as they are now."""

    def wait(self) -> None:
        """Until the steps that were asked for are taken."""

    def may_not_be_finite(self, slots: Sequence[Slot]) -> bool: ...


class Engine(Protocol):
    works_in_place: bool  # whether `read` always gives the same array for a varying slot
    draws_noise: bool  # whether it takes each element's key in place of a feed of draws

    def prepare(self, chunk: Chunk) -> Advance:
        """A function that takes some of the chunk's steps. It is valid until the next call."""

    def shortcuts(self) -> Shortcuts:
        """Its own ways to take some products, by their weights, in its precision, for NumPy."""

    def read(self, slot: Slot) -> np.ndarray:
        """A present value as (batch or 1, size or 1). It is valid until the next step."""

    def release(self, slot: Slot) -> np.ndarray:
        """The same for the caller to keep, once the run is over."""

    def write(self, values: Values) -> None:
        """Replace carried values."""

    def keep(self, rows: np.ndarray) -> None:
        """Go on with these batch elements only."""
