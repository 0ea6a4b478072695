"""A short sweep runs in the calling process, since starting workers takes seconds."""

import time
from collections.abc import Callable, Sequence
from math import inf

from ratesim.sweeping.experiment import Experiment
from ratesim.sweeping.grid import parts_left
from ratesim.sweeping.table import Results

MOST_SECONDS = 5.0  # that may be left, for workers not to be worth starting
TELLING_SECONDS = 0.25  # a shorter part is mostly the fixed cost of a run
GROWTH = 8
QUICK_WORK = 1 << 28  # values that are computed, which takes about a tenth of a second


def run_while_short(
    experiment: Experiment, done: Sequence[range], largest: int, receive: Callable[[Results], None]
) -> list[range]:
    """Run ever larger parts, until they show that the rest is long. Returns all that are done."""
    finished, total = list(done), experiment.grid.size
    size = min(max(1, QUICK_WORK * total // experiment.work), experiment.per_run, largest)
    left = total - sum(map(len, done))
    while left:
        part, started = parts_left(total, finished, size)[0], time.perf_counter()
        is_first = len(finished) == len(done)
        receive(results := experiment.run(part, TELLING_SECONDS if is_first else inf))
        seconds = time.perf_counter() - started
        if results.points != part:  # the reduction is slow
            part, size = results.points, len(results.points)
        finished.append(part)
        left -= len(part)
        # The first part may have compiled the model, so another as small is timed in its place.
        if seconds <= TELLING_SECONDS:
            size = min(GROWTH * size, largest)
        elif not is_first and seconds * left / len(part) > MOST_SECONDS:
            break
    return finished
