"""An engine's operator for a product, as a function of NumPy arrays that runs on one thread."""

from collections.abc import Callable

import numpy as np

from ratesim.backends.cpu.operators.products import ProductBuilder
from ratesim.backends.cpu.runtime.cache import callable_at, operator_address
from ratesim.backends.cpu.runtime.primitives import ALWAYS, ELEMENTS, RUN_SIZE, THREADS
from ratesim.backends.cpu.runtime.table import AddressTable

FEWEST_TERMS = 1 << 13  # of a matrix; NumPy multiplies a smaller one in the time of a call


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
        sums = np.empty((len(values), target.shape[1]))
        for first in range(0, len(values), memory.tile):
            run[ELEMENTS] = count = min(memory.tile, len(values) - first)
            source[:count] = values[first : first + count]
            for operator, arguments in calls:
                operator(arguments, run_address)
            sums[first : first + count] = target[:count]
        return sums

    return product
