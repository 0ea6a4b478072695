"""Choose how each product is computed from its weights and the batch, and lay the weights out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from ratesim.backends.cpu.codegen.fusion import Products
from ratesim.backends.cpu.operators import copies, delays, dense, matrices, panels
from ratesim.backends.cpu.operators.convolution_plans import convolution_call, fourier_geometry
from ratesim.backends.cpu.operators.fourier_plans import (
    FOURIER_MARGIN,
    Geometry,
    fourier_call,
    turned,
)
from ratesim.backends.cpu.operators.grids import as_convolution
from ratesim.backends.cpu.runtime.memory import Memory
from ratesim.backends.cpu.runtime.primitives import ALWAYS, IF_NEGATIVE, IF_OBSERVED
from ratesim.backends.cpu.runtime.table import Invocation, Rows
from ratesim.backends.synapse_views import sending_units
from ratesim.description.wiring import Convolution, Dense, Sparse
from ratesim.plan.program import History, Part

_DENSE_TERM, _SPARSE_TERM = 2, 12  # their costs, in multiply-adds of a product for a batch
_SMALLEST_BATCH = 3
_PARTS: tuple[Part, ...] = ("all", "positive", "negative")
_TINY = 25  # weights; a panel would be mostly padding
_SPARSE_BELOW = 0.1  # the share of non-zero weights under which a dense matrix is stored sparse
Transform = tuple[Geometry, np.ndarray]

# Multiplies a source by the weights of one sign (0: all) into a target, or adds to it.
SignedCall = Callable[[int, Rows, Rows, bool, int], Invocation]


def _signed(weights: np.ndarray, sign: int) -> np.ndarray:
    return weights if not sign else (np.maximum if sign > 0 else np.minimum)(weights, 0)


def as_transform(stage: Products, weights: np.ndarray, dtype: np.dtype) -> Transform | None:
    """The geometry and the kernel, if the product is best taken by Fourier transform."""
    wiring = stage.weight.space.wiring
    assert wiring is not None
    if isinstance(wiring, Convolution):
        geometry = fourier_geometry(wiring, stage.into, dtype, False)
        return (geometry, turned(wiring.expand(weights), stage.into)) if geometry else None
    if stage.history or (isinstance(wiring, Sparse) and wiring.bands is not None):
        return None
    found = as_convolution(wiring, weights, stage.space.shape, dtype)
    terms = wiring.size * (_DENSE_TERM if isinstance(wiring, Dense) else _SPARSE_TERM)
    if found is None or FOURIER_MARGIN * found[0].cost > terms:
        return None
    return found[0] if stage.into == "row" else found[0].transposed, turned(found[1], stage.into)


@dataclass
class ProductBuilder:
    """`prepared` keeps laid-out weights when the batch shrinks and the calls are made anew."""

    memory: Memory
    stage: Products
    prepared: dict[Any, Any]
    transform: Transform | None

    def calls(self) -> list[Invocation]:
        wiring = self.stage.weight.space.wiring
        if history := self.stage.history:
            is_past = self.stage.operand == history.ring
            return [self._delayed(history) if is_past else self._sparse(history.lag == 0)]
        if self.transform:
            return self._by_sign(partial(self._fourier, *self.transform))
        if isinstance(wiring, Convolution):
            return self._by_sign(self._convolution)
        if isinstance(wiring, Sparse) and wiring.bands is not None:
            bands = self._keep("bands", partial(self._bands, wiring))
            return [Invocation(matrices.banded_product, [*self._leading_arguments(), *bands])]
        if isinstance(wiring, Sparse) or self._keep("mostly zero", self._is_mostly_zero):
            return [self._sparse()]
        size, has_parts = self.stage.weight.space.size, list(self.stage.targets) != ["all"]
        # Here every operator sums in the same order, and looking for silent units would not pay.
        is_small = _TINY < size < panels.FEWEST_FOR_FAINT
        if self.memory.tile >= _SMALLEST_BATCH or (is_small and not has_parts):
            return self._batched()
        return [self._tiny() if size <= _TINY else self._panels()]

    def _keep(self, form: Any, make: Callable[[], Any]) -> Any:
        key = self.stage.weight, self.stage.into, form
        if key not in self.prepared:
            self.prepared[key] = make()
        return self.prepared[key]

    def _weights(self, sign: int = 0) -> np.ndarray:
        return _signed(self.memory.weights(self.stage.weight), sign)

    def _is_mostly_zero(self) -> bool:
        weights = self._weights()
        glimpse = weights[:: weights.size // 1000 * 2 + 1]
        return weights.size > 4096 and all(
            np.count_nonzero(part) < _SPARSE_BELOW * part.size for part in (glimpse, weights)
        )

    def _bands(self, wiring: Sparse) -> list[Any]:
        assert wiring.bands is not None
        spans, places = wiring.bands
        weights = np.zeros(places.max() + 1, self.memory.dtype)
        weights[places] = self._weights()
        if self.stage.into == "column":
            spans = spans * [-1, 1, 1, 1] + spans[:, :1] * [0, 1, 1, -1]
        return [len(spans), spans, weights]

    def _fourier(
        self, geometry: Geometry, kernel: np.ndarray, sign: int, *ends_and_when: Any
    ) -> Invocation:
        *ends, when = ends_and_when
        operator, arguments = fourier_call(
            geometry,
            _signed(kernel, sign),
            self.memory,
            lambda form, make: self._keep((form, sign), make),
        )
        return Invocation(operator, [*ends, *arguments], when)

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
        outputs = [self.memory[targets[p]] if p in targets else spare for p in _PARTS]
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
        size = self.stage.weight.space.size
        arguments = [*self._leading_arguments(), *panels.arguments(weights, size, self.memory)]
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

    def _batched(self) -> list[Invocation]:
        """The parts follow from the total and from the same product of the absolute values."""
        memory, targets, source = self.memory, self.stage.targets, self.memory[self.stage.operand]
        size, depth = self.stage.space.size, self.stage.operand.space.size
        registers = dense.best_registers(memory.tile, size, memory.dtype)

        def call(source: Rows, target: Rows, is_absolute: bool, when: int) -> Invocation:
            def lay_out() -> np.ndarray:
                packed = dense.packed(self._matrix(), registers, memory.dtype)
                return np.abs(packed, out=packed) if is_absolute else packed

            weights = self._keep(("packed", registers, is_absolute), lay_out)
            return Invocation(
                dense.PRODUCTS[registers], [source, target, size, depth, weights], when
            )

        if list(targets) == ["all"]:
            return [call(source, memory[targets["all"]], False, ALWAYS)]
        total, positive, negative = (
            memory[targets[part]] if part in targets else memory.scratch(size) for part in _PARTS
        )
        sizes = memory.scratch(depth)
        return [
            call(source, total, False, ALWAYS if "all" in targets else IF_OBSERVED),
            Invocation(copies.sizes, [sizes, source, depth], IF_OBSERVED),
            call(sizes, positive, True, IF_OBSERVED),
            Invocation(copies.halves, [positive, negative, total, size], IF_OBSERVED),
        ]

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
