"""What the interpreter needs of an array library."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from ratesim.description.wiring import Wiring
from ratesim.plan.program import Noise, Side

Array = Any

# Multiplies (batch, units) by fixed weights, summing into one side of their wiring.
Multiplier = Callable[[Array, Side], Array]
# Makes (trial, step, unit) draws from each trial's key.
Draw = Callable[[Noise, np.ndarray, range], Array]


class Arrays(Protocol):
    @property
    def functions(self) -> Mapping[str, Callable[..., Array]]:
        """Those of the equation language."""

    @property
    def draw(self) -> Draw | None:
        """None where noise is better made on the host."""

    def convert(self, values: Any, wide: bool = False) -> Array:
        """In the run's dtype, or with `wide` in float64."""

    def indices(self, values: np.ndarray) -> Array: ...

    def to_numpy(self, values: Array) -> np.ndarray: ...

    def full(self, shape: tuple[int, ...], value: float, wide: bool = False) -> Array: ...

    def broadcast(self, values: Array, shape: tuple[int, ...]) -> Array: ...

    def copy(self, values: Array) -> Array: ...

    def reduce(self, function: str, values: Array) -> Array:
        """sum, mean or max over the last axis, which is kept."""

    def scatter_add(self, values: Array, indices: Array, size: int) -> Array: ...

    def multiplier(self, wiring: Wiring, weights: Array) -> Multiplier: ...

    def has_no_negative(self, values: Array) -> bool:
        """May say False where looking would cost more than it saves."""

    def too_large(self, values: Array) -> Array | None:
        """Where a divisor is too large for its gradient to be taken. None for nowhere."""

    def guard(self, values: Array, used: Array) -> Array:
        """The same values, through which no gradient flows where `used` is False."""

    def simulating(self) -> AbstractContextManager[Any]:
        """The context of a plain run: no gradients, and no warnings about IEEE results."""
