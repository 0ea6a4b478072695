"""The reference: every operation in its plainest NumPy or SciPy form."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ratesim.backends.arrays import Multiplier
from ratesim.description.wiring import Convolution, Sparse, Wiring
from ratesim.equations.numeric import NUMPY_FUNCTIONS
from ratesim.plan.program import Side


class NumpyArrays:
    draw = None
    functions: Mapping[str, Callable[..., np.ndarray]] = {
        **NUMPY_FUNCTIONS,
        "reciprocal": np.reciprocal,
    }

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype

    def convert(self, values: np.ndarray, wide: bool = False) -> np.ndarray:
        return np.asarray(values, np.float64 if wide else self.dtype)

    def indices(self, values: np.ndarray) -> np.ndarray:
        return values

    def to_numpy(self, values: np.ndarray) -> np.ndarray:
        return values

    def full(self, shape: tuple[int, ...], value: float, wide: bool = False) -> np.ndarray:
        return np.full(shape, value, np.float64 if wide else self.dtype)

    def broadcast(self, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return np.broadcast_to(values, shape)

    def copy(self, values: np.ndarray) -> np.ndarray:
        return values.copy()

    def reduce(self, function: str, values: np.ndarray) -> np.ndarray:
        return getattr(np, function)(values, axis=-1, keepdims=True)

    def scatter_add(self, values: np.ndarray, indices: np.ndarray, size: int) -> np.ndarray:
        return np.array([np.bincount(indices, row, size) for row in values], self.dtype)

    def multiplier(self, wiring: Wiring, weights: np.ndarray) -> Multiplier:
        if isinstance(wiring, Convolution):
            return lambda values, into: _convolve(wiring, wiring.expand(weights), values, into)
        matrix = wiring.matrix(weights) if isinstance(wiring, Sparse) else wiring.expand(weights)
        return lambda values, into: ((matrix if into == "row" else matrix.T) @ values.T).T

    def has_no_negative(self, values: np.ndarray) -> bool:
        return bool(values.min() >= 0)

    def too_large(self, values: np.ndarray) -> None:
        return None

    def guard(self, values: np.ndarray, used: np.ndarray) -> np.ndarray:
        return values

    def simulating(self) -> AbstractContextManager[Any]:
        return np.errstate(all="ignore")


def _convolve(
    wiring: Convolution, kernel: np.ndarray, values: np.ndarray, into: Side
) -> np.ndarray:
    """One product over the channels for each kernel position."""
    forward = into == "row"
    given, made = (wiring.source, wiring.target) if forward else (wiring.target, wiring.source)
    maps = np.moveaxis(values.reshape(-1, *given), 1, -1)
    result = np.zeros((len(maps), *made[1:], made[0]), values.dtype)
    for y, x, target, source in wiring.offsets():
        if forward:
            result[:, *target] += np.tensordot(maps[:, *source], kernel[:, :, y, x].T, 1)
        else:
            result[:, *source] += np.tensordot(maps[:, *target], kernel[:, :, y, x], 1)
    return np.moveaxis(result, -1, 1).reshape(len(maps), -1)
