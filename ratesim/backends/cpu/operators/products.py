"""Choose how each product is computed from its weights and the batch, and lay the weights out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from numba.extending import get_cython_function_address

from ratesim.backends.cpu.codegen.fusion import Products
from ratesim.backends.cpu.operators import copies, delays, matrices, panels
from ratesim.backends.cpu.operators.convolution_plans import convolution_call
from ratesim.backends.cpu.runtime.memory import Memory
from ratesim.backends.cpu.runtime.primitives import ALWAYS, IF_NEGATIVE, IF_OBSERVED
from ratesim.backends.cpu.runtime.table import Invocation, Rows
from ratesim.backends.synapse_views import sending_units
from ratesim.description.wiring import Convolution, Dense, Sparse
from ratesim.plan.program import History

SMALLEST_BLAS_TILE = 4
_TINY = 25  # weights; a panel would be mostly padding
_SPARSE_BELOW = 0.1  # the share of non-zero weights under which a dense matrix is stored sparse

# Multiplies a source by the weights of one sign (0: all) into a target, or adds to it.
SignedCall = Callable[[int, Rows, Rows, bool, int], Invocation]


@dataclass
class ProductBuilder:
    """`prepared` keeps laid-out weights when the batch shrinks and the calls are made anew."""

    memory: Memory
    stage: Products
    prepared: dict[Any, Any]

    def calls(self) -> list[Invocation]:
        wiring = self.stage.weight.space.wiring
        if history := self.stage.history:
            is_past = self.stage.operand == history.ring
            return [self._delayed(history) if is_past else self._sparse(history.lag == 0)]
        if isinstance(wiring, Convolution):
            return self._by_sign(self._convolution)
        if isinstance(wiring, Sparse) and wiring.is_diagonal:
            weights = self._keep("diagonal", lambda: np.array(self._weights(), self.memory.dtype))
            return [Invocation(matrices.diagonal_product, [*self._leading_arguments(), weights])]
        if isinstance(wiring, Sparse) or self._keep("mostly zero", self._is_mostly_zero):
            return [self._sparse()]
        if self.memory.tile >= SMALLEST_BLAS_TILE:
            return self._by_sign(self._blas)
        return [self._tiny() if self.stage.weight.space.size <= _TINY else self._panels()]

    def _keep(self, form: Any, make: Callable[[], Any]) -> Any:
        key = self.stage.weight, self.stage.into, form
        if key not in self.prepared:
            self.prepared[key] = make()
        return self.prepared[key]

    def _weights(self, sign: int = 0) -> np.ndarray:
        weights = self.memory.weights(self.stage.weight)
        return weights if not sign else (np.maximum if sign > 0 else np.minimum)(weights, 0)

    def _is_mostly_zero(self) -> bool:
        weights = self._weights()
        glimpse = weights[:: weights.size // 1000 * 2 + 1]
        return weights.size > 4096 and all(
            np.count_nonzero(part) < _SPARSE_BELOW * part.size for part in (glimpse, weights)
        )

    def _matrix(self, kept: np.ndarray | None = None) -> Any:
        """Indexed [target, source], with all synapses or just those that are `kept`."""
        wiring = self.stage.weight.space.wiring
        assert isinstance(wiring, Dense | Sparse)
        weights = self._weights()
        if kept is not None:
            starts = np.searchsorted(np.flatnonzero(kept), wiring.row_starts)
            entries = weights[kept], sending_units(wiring)[kept], starts
            return scipy.sparse.csr_array(entries, shape=wiring.shape)
        matrix = wiring.matrix(weights) if isinstance(wiring, Sparse) else wiring.expand(weights)
        return matrix if self.stage.into == "row" else matrix.T

    def _leading_arguments(self) -> list[Any]:
        targets, rows = self.stage.targets, self.stage.space.size
        has_parts = len(targets) > ("all" in targets)
        spare = (
            self.memory.scratch(rows)
            if len(targets) < 3 and has_parts
            else Rows([np.empty((1, 1))])
        )
        outputs = [
            self.memory[targets[p]] if p in targets else spare
            for p in ("all", "positive", "negative")
        ]
        return [self.memory[self.stage.operand], *outputs, rows, "all" in targets, has_parts]

    def _sparse(self, kept: np.ndarray | None = None) -> Invocation:
        def compress() -> list[np.ndarray]:
            matrix = scipy.sparse.csr_array(self._matrix(kept))
            index = np.uint16 if matrix.shape[1] <= 1 << 16 else np.int32
            parts = matrix.indptr, matrix.indices, matrix.data
            kinds = np.int64, index, self.memory.dtype
            return [
                np.ascontiguousarray(part, kind) for part, kind in zip(parts, kinds, strict=True)
            ]

        arrays = self._keep(("sparse", kept is None), compress)
        narrow = arrays[1].dtype == np.uint16
        operator = matrices.narrow_sparse_product if narrow else matrices.sparse_product
        return Invocation(operator, [*self._leading_arguments(), *arrays])

    def _delayed(self, history: History) -> Invocation:
        memory, wiring = self.memory, self.stage.weight.space.wiring
        assert wiring is not None
        lists = self._keep(
            "lags", lambda: delays.synapse_lists(wiring, history, self._weights(), memory.dtype)
        )
        slack = delays.slack(history)
        series = memory.scratch(history.ring.space.size + slack)
        ahead = memory.scratch(3 * wiring.rows * delays.AHEAD)
        sizes = history.source.space.size, history.depth, slack
        arguments = [*self._leading_arguments(), series, ahead, *sizes, *lists]
        return Invocation(delays.delayed_product, arguments)

    def _tiny(self) -> Invocation:
        weights = self._keep("tiny", lambda: np.array(self._matrix(), self.memory.dtype, order="C"))
        arguments = [*self._leading_arguments(), weights.shape[1], weights]
        return Invocation(matrices.tiny_product, arguments)

    def _panels(self) -> Invocation:
        weights = self._keep("panels", lambda: panels.packed(self._matrix(), self.memory.dtype))
        arguments = [*self._leading_arguments(), *panels.arguments(weights, self.memory)]
        return Invocation(panels.panel_product, arguments)

    def _by_sign(self, call: SignedCall) -> list[Invocation]:
        """Like signs make the positive terms, and unlike signs the negative ones."""
        memory, targets = self.memory, self.stage.targets
        source, size = memory[self.stage.operand], self.stage.operand.space.size
        calls = [call(0, source, memory[targets["all"]], False, ALWAYS)] if "all" in targets else []
        signs = {
            sign: targets[p] for sign, p in ((1, "positive"), (-1, "negative")) if p in targets
        }
        if signs:
            above, below = memory.scratch(size), memory.scratch(size)
            calls.append(Invocation(copies.split_signs, [above, below, source, size], IF_OBSERVED))
            for sign, target in signs.items():
                calls.append(call(sign, above, memory[target], False, IF_OBSERVED))
                calls.append(call(-sign, below, memory[target], True, IF_NEGATIVE))
        return calls

    def _blas(self, sign: int, source: Rows, target: Rows, adds: bool, when: int) -> Invocation:
        dtype, rows, columns = (
            self.memory.dtype,
            self.stage.space.size,
            self.stage.operand.space.size,
        )
        weights = self._keep(
            ("blas", sign), lambda: np.ascontiguousarray(self._weights(sign), dtype)
        )
        # BLAS reads a row-major [post, pre] matrix as its transpose.
        forward = self.stage.into == "row"
        sizes = self.memory.private(4, np.int32)
        for entries in sizes.arrays:
            entries[:] = rows, 0, columns, columns if forward else rows
        letters = np.frombuffer((b"T" if forward else b"N") * 4 + b"NNNN", np.uint8)
        gemm = "dgemm" if dtype == np.float64 else "sgemm"
        address = get_cython_function_address("scipy.linalg.cython_blas", gemm)
        arguments = [source, target, address, weights, sizes, letters, np.array([1, adds], dtype)]
        return Invocation(matrices.blas_product, arguments, when)

    def _convolution(
        self, sign: int, source: Rows, target: Rows, adds: bool, when: int
    ) -> Invocation:
        wiring = self.stage.weight.space.wiring
        assert isinstance(wiring, Convolution)
        kernel = wiring.expand(self._weights(sign))
        operator, arguments = convolution_call(
            wiring, kernel, self.stage.into, self.memory, exact_signs=bool(sign),
            keep=lambda form, make: self._keep((form, sign), make),
        )  # fmt: skip
        return Invocation(operator, [source, target, adds, *arguments], when)
