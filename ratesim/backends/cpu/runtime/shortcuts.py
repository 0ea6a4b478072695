"""The operators for products as functions of NumPy arrays, for the few that lie outside a step."""

from collections.abc import Callable

import numpy as np

from ratesim.backends.arrays import Multiplier
from ratesim.backends.cpu.codegen.fusion import Products
from ratesim.backends.cpu.operators.products import ProductBuilder, as_filter
from ratesim.backends.cpu.runtime.cache import callable_at, operator_address
from ratesim.backends.cpu.runtime.memory import Memory
from ratesim.backends.cpu.runtime.primitives import ALWAYS, ELEMENTS, RUN_SIZE, THREADS
from ratesim.backends.cpu.runtime.table import AddressTable
from ratesim.backends.numpy_arrays import NumpyArrays
from ratesim.description.wiring import Convolution, Wiring
from ratesim.plan.program import Product, Side, Slot, Space

FEWEST_TERMS = 1 << 13  # of a matrix; NumPy multiplies a smaller one in the time of a call
_FEWEST_CONVOLVED = 1 << 28  # terms, for which loading or compiling an operator pays


class SetupArrays(NumpyArrays):
    """For what a run computes once, such as the response of a layer to a still image."""

    def multiplier(self, wiring: Wiring, weights: np.ndarray) -> Multiplier:
        plain = super().multiplier(wiring, weights)
        if not isinstance(wiring, Convolution):
            return plain

        def multiply(values: np.ndarray, into: Side) -> np.ndarray:
            if len(values) * wiring.rows * wiring.size < _FEWEST_CONVOLVED * wiring.shape[0]:
                return plain(values, into)
            sizes = (wiring.rows, wiring.columns)[:: 1 if into == "row" else -1]
            target, source = (Slot(n, Space(n, size)) for n, size in zip("ts", sizes, strict=True))
            weight = Slot("w", Space("w", wiring.size, wiring))
            stage = Products([Product(target, source, weight, into)], source, weight, into)
            memory = Memory({}, {weight: weights[None]}, (), 1, 1, False, self.dtype)
            builder = ProductBuilder(memory, stage, {}, as_filter(stage, weights, self.dtype))
            return product_function(builder)(values)

        return multiply if weights.dtype == self.dtype else plain


def product_function(builder: ProductBuilder) -> Callable[[np.ndarray], np.ndarray]:
    """The builder's memory must be for one worker, and serve nothing else."""
    memory, stage = builder.memory, builder.stage
    source, target = (memory[slot].arrays[0] for slot in (stage.operand, stage.targets["all"]))
    table, run = AddressTable(0, 1, memory.dtype), np.zeros(RUN_SIZE, np.int64)
    starts = [
        (operator_address(call.operator, memory.dtype), table.append(*call.arguments))
        for call in builder.calls()
        if call.when == ALWAYS
    ]
    entries, run[THREADS], run_address = table.frozen()(0, 0), 1, run.ctypes.data
    calls = [(callable_at(address), entries[start:].ctypes.data) for address, start in starts]

    def product(values: np.ndarray, kept: object = (table, entries)) -> np.ndarray:
        sums = np.empty((len(values), target.shape[1]), values.dtype)
        for first in range(0, len(values), memory.tile):
            run[ELEMENTS] = count = min(memory.tile, len(values) - first)
            source[:count] = values[first : first + count]
            for operator, arguments in calls:
                operator(arguments, run_address)
            sums[first : first + count] = target[:count]
        return sums

    return product
