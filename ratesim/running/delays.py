"""Delays that a run's inputs give. The batch elements that share all of theirs share a plan."""

from collections.abc import Mapping

import numpy as np

from ratesim.description.model import Model
from ratesim.errors import RatesimError
from ratesim.plan.system import Lags, in_steps
from ratesim.running.batch import Batch
from ratesim.running.inputs import Signal

Settings = tuple[Lags, ...]


def given_lags(
    model: Model, signals: Mapping[str, Signal], depths: Mapping[str, int]
) -> dict[str, list[Lags]]:
    """For each projection, the lags in each row of its signal. All keep the longest one's past."""
    found = {}
    for key, signal in signals.items():
        name, what = key.partition(".")[0], f"The input '{key}'"
        if not ((signal.data >= 0) & (signal.data < np.inf)).all():
            raise RatesimError(f"{what} must be finite and not negative.")
        rows = [in_steps(row[0], model.clock, what) for row in signal.data]
        depth = max(1, depths.get(name, 0), *(int(row.max()) for row in rows))
        found[name] = [Lags(name, row.tobytes(), depth) for row in rows]
    return found


def longest(lags: Mapping[str, list[Lags]]) -> Settings:
    return tuple(max(rows, key=lambda row: row.steps.min()) for rows in lags.values())


def groups(
    lags: Mapping[str, list[Lags]], signals: Mapping[str, Signal], batch: Batch
) -> dict[Settings, np.ndarray]:
    """The batch elements that have each combination."""
    columns = []
    for name, rows in lags.items():
        dims = signals[f"{name}.delay"].dims
        columns.append([rows[n] for n in batch.rows(dims)] if dims else rows * batch.size)
    found: dict[Settings, list[int]] = {}
    for element, settings in enumerate(zip(*columns, strict=True)):
        found.setdefault(settings, []).append(element)
    return {settings: np.array(elements) for settings, elements in found.items()}
