"""How a run stretches a small displacement, at the speed of the compiled backend."""

from collections.abc import Mapping

import numpy as np

from ratesim.backends import start_engine
from ratesim.backends.protocol import Chunk, Values
from ratesim.plan.passes.neighbour import GROWTH, beside, with_neighbour
from ratesim.plan.program import Plan, Slot

GAP = 1e-7  # of each component, relative to its size
WORK_AT_ONCE = 10**9  # an interrupt is seen only between chunks


class Stretching:
    """Made by `VectorField.stretching`."""

    def __init__(
        self, plan: Plan, values: Values, places: Mapping[Slot, slice], sizes: np.ndarray
    ) -> None:
        self._places, self._sizes, self._gap = places, sizes, GAP * len(sizes) ** 0.5
        plan = with_neighbour(plan, self._gap)
        given = {**values, **{slot: np.zeros((1, 1)) for slot in plan.carried}}
        given |= {beside(slot).size: sizes[None, place] for slot, place in places.items()}
        self._engine = start_engine("numba", plan, given, 1, np.dtype(np.float64), None)
        self._longest = 1 + WORK_AT_ONCE // (100 + sum(value.size for value in given.values()))

    def __call__(
        self, state: np.ndarray, direction: np.ndarray, steps: int
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """The state and direction after some steps, and the logarithm of the stretch.

        A direction is in units of `sizes`. It has length 1 afterwards, or 0 if it was forgotten.
        """
        sizes, engine = self._sizes, self._engine
        direction = direction * self._gap / np.linalg.norm(direction / (1 + abs(state) / sizes))
        neighbour = state + direction * sizes
        for slot, place in self._places.items():
            engine.write({slot: state[None, place], beside(slot).neighbour: neighbour[None, place]})
        engine.write({GROWTH: np.zeros((1, 1))})
        for first in range(0, steps, self._longest):
            engine.advance(Chunk(first, min(self._longest, steps - first), {}, 1, {}, False))
        state = np.concatenate([engine.read(slot)[0] for slot in self._places])
        neighbour = np.concatenate([engine.read(beside(s).neighbour)[0] for s in self._places])
        with np.errstate(all="ignore"):
            apart = (neighbour - state) / sizes
            length = np.linalg.norm(apart)
            grown = engine.read(GROWTH).item() + np.log(length / np.linalg.norm(direction))
            return state, apart / (length or 1), float(grown)
