"""Run a few operations many times in NumPy, where walking their trees would take the longest."""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from operator import itemgetter
from typing import Any

import numpy as np

from ratesim.backends.interpreter import Interpreter
from ratesim.backends.protocol import Shortcuts
from ratesim.description.wiring import Dense
from ratesim.equations.expression import Call, Expression, Number, nodes
from ratesim.equations.numeric import NUMPY_FUNCTIONS
from ratesim.plan.program import Assign, Operation, Product, Slot

_LONGEST_SPREAD = 4096  # values, up to which broadcasting takes longer than the arithmetic
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **NUMPY_FUNCTIONS,
    "float32": np.asarray,
    "float64": np.asarray,
    "reciprocal": lambda divisor, limit: np.reciprocal(divisor),
}


class Repeater:
    """What moves stands in numbered registers, each (rows, size). The first are the `given` slots.

    `machine` works in float64. It has all that stays, and computes all that is not plain.
    """

    def __init__(
        self, machine: Interpreter, given: Sequence[Slot], rows: int, shortcuts: Shortcuts
    ) -> None:
        self._machine, self._rows, self._shortcuts = machine, rows, shortcuts
        self._registers: list[Any] = [None] * len(given)
        self._moving: dict[Expression, int] = {slot: n for n, slot in enumerate(given)}
        self._steps: list[tuple[int, Callable[..., Any], itemgetter]] = []

    def function(
        self, operations: Iterable[Operation], wanted: Iterable[tuple[Expression, int]]
    ) -> Callable[..., Sequence[np.ndarray]]:
        """From the given slots to expressions of those sizes. It sees what earlier ones made."""
        registers, steps = self._registers, list[Any]()
        self._steps = steps
        for operation in operations:
            self._moving[operation.target] = self._operation(operation)
        results = _taking([self._spread(node, size) for node, size in wanted])

        def run(*given: np.ndarray) -> Sequence[np.ndarray]:
            registers[: len(given)] = given
            for target, function, arguments in steps:
                registers[target] = function(*arguments(registers))
            return results(registers)

        return run

    def _spread(self, node: Expression, size: int) -> int:
        """The register that will have the value of an expression for each of so many units."""
        place, shape = self._moved(node, size), (self._rows, size)
        slots = (leaf for leaf in nodes(node) if isinstance(leaf, Slot) and leaf in self._moving)
        if place is not None and any(slot.space.size == size for slot in slots):
            return place
        place = self._constant(node, size) if place is None else place
        return self._step(lambda values: np.broadcast_to(values, shape), [place])

    def _moved(self, node: Expression, size: int) -> int | None:
        """None for an expression that stays."""
        if not isinstance(node, Call):
            return self._moving.get(node)
        moved = [self._moved(argument, size) for argument in node.arguments]
        if all(place is None for place in moved):
            return None
        places = [
            self._constant(argument, size) if place is None else place
            for argument, place in zip(node.arguments, moved, strict=True)
        ]
        if node.function == "pow" and isinstance(exponent := node.arguments[1], Number):
            self._registers[places[1]] = exponent.value  # NumPy then knows a square
        return self._step(_FUNCTIONS[node.function], places)

    def _constant(self, node: Expression, size: int) -> int:
        values, shape = self._machine.evaluate(node), (self._rows, size)
        self._registers.append(np.full(shape, values) if prod(shape) <= _LONGEST_SPREAD else values)
        return len(self._registers) - 1

    def _operation(self, operation: Operation) -> int:
        machine, target = self._machine, operation.target
        moving = [slot for slot in dict.fromkeys(operation.reads()) if slot in self._moving]
        places = [self._moving[slot] for slot in moving]
        if type(operation) is Assign and target.space.wiring is None:
            return self._spread(operation.operand, target.space.size)
        if type(operation) is Product and operation.part == "all":
            wiring = operation.weight.space.wiring
            if shortcut := self._shortcuts.get((operation.weight, operation.into)):
                return self._step(shortcut, places)
            if isinstance(wiring, Dense):
                matrix = machine.whole(operation.weight).reshape(wiring.shape)
                self._registers.append(matrix.T if operation.into == "row" else matrix)
                return self._step(np.ndarray.dot, [*places, len(self._registers) - 1])

        def interpret(*values: np.ndarray) -> np.ndarray:
            machine.values.update(zip(moving, values, strict=True))
            machine.run([operation])
            return machine.whole(target)

        return self._step(interpret, places)

    def _step(self, function: Callable[..., Any], places: list[int]) -> int:
        self._steps.append((len(self._registers), function, _taking(places)))
        self._registers.append(None)
        return len(self._registers) - 1


def _taking(places: list[int]) -> itemgetter:
    """It gives a sequence, also for one place."""
    return itemgetter(slice(places[0], places[0] + 1)) if len(places) == 1 else itemgetter(*places)
