"""From the window sums that an engine records to the means that a recording holds."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ratesim.backends.protocol import Advance, Chunk, Engine, Mode
from ratesim.plan.program import Slot


def ended_windows(first: int, stop: int, every: int) -> range:
    """The first step of each window whose last lies from `first` to before `stop`."""
    return range(first - first % every, stop - stop % every, every)


def prepare_means(engine: Engine, chunk: Chunk, sums: Mapping[Slot, Slot]) -> Advance:
    """`chunk.out` takes the windows that end in the chunk, under the slots that are summed."""
    every, start = chunk.every, chunk.steps.start
    opened = range(-(-start // every), -(-chunk.steps.stop // every))
    seen = {}
    for total, source in sums.items():
        batch, _, size = chunk.out[source].shape
        seen[total] = np.empty((batch, len(opened), size), chunk.out[source].dtype)
    advance = engine.prepare(replace(chunk, out=seen))

    def take(first: int, count: int, mode: int) -> None:
        advance(first, count, mode)
        low, (high, into_next) = first // every, divmod(first + count, every)
        if mode == Mode.LOOK or low == high:
            return
        shown = high - (not into_next)  # a window is recorded by the first step of the next
        for total, source in sums.items():
            out = chunk.out[source][:, low - start // every : high - start // every]
            earlier = seen[total][:, low + 1 - opened.start : shown + 1 - opened.start]
            np.divide(earlier, every, out=out[:, : shown - low])
            if not into_next:
                out[:, -1] = engine.read(total) / every

    return take
