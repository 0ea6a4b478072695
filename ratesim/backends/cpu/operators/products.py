"""Choose how each product is computed from its weights and the batch, and lay the weights out."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from ratesim.backends.cpu.codegen.fusion import Pair, Products
from ratesim.backends.cpu.operators import copies, delays, dense, matrices, panels, sparse
from ratesim.backends.cpu.operators.convolution_plans import convolution_call, fourier_geometry
from ratesim.backends.cpu.operators.fourier_plans import FOURIER_MARGIN, fourier_call
from ratesim.backends.cpu.operators.geometry import Geometry, turned
from ratesim.backends.cpu.operators.grids import as_convolution
from ratesim.backends.cpu.operators.stencils import stencil_call, stencil_cost
from ratesim.backends.cpu.operators.uniform import Uniform, as_uniform, uniform_product
from ratesim.backends.cpu.operators.vectors import PANEL
from ratesim.backends.cpu.runtime.memory import Memory
from ratesim.backends.cpu.runtime.primitives import ALWAYS, IF_NEGATIVE, IF_OBSERVED
from ratesim.backends.cpu.runtime.table import Invocation, Rows
from ratesim.backends.synapse_views import sending_units
from ratesim.description.sealed import remembered
from ratesim.description.wiring import Convolution, Dense, Sparse
from ratesim.plan.program import History, Part

_DENSE_TERM, _SPARSE_TERM = 2, 12  # their costs, in multiply-adds of a product for a batch
_SMALLEST_BATCH = 3
_PARTS: tuple[Part, ...] = ("all", "positive", "negative")
_TINY = 25  # weights; a panel would be mostly padding
_FEWEST_FILLED = 256  # synapses, for which a second call pays
_FEWEST_PAIRED = 1 << 12  # weights
_SPARSE_BELOW = 0.1  # the share of non-zero weights under which a dense matrix is stored sparse

# Multiplies a source by the weights of one sign (0: all) into a target, or adds to it.
SignedCall = Callable[[int, Rows, Rows, bool, int], Invocation]


def _signed(weights: np.ndarray, sign: int) -> np.ndarray:
    return weights if not sign else (np.maximum if sign > 0 else np.minimum)(weights, 0)


def _is_quicker_in_full(wiring: Sparse, dtype: np.dtype) -> bool:
    """A listed synapse takes as long as so many bytes of a matrix, by the cache that those fit."""
    size = wiring.rows * wiring.columns * dtype.itemsize
    worth = 40 if size <= 512 << 10 else 24 if size <= 16 << 20 else 10
    return wiring.size >= _FEWEST_FILLED and size < worth * wiring.size


class Filter(NamedTuple):
    """A product as a convolution: term by term if it `is_direct`, or else by Fourier transform."""

    geometry: Geometry
    kernel: np.ndarray
    is_direct: bool = False

    @property
    def cost(self) -> float:
        """In multiply-adds of a matrix product."""
        if self.is_direct:
            return stencil_cost(self.geometry, int(np.count_nonzero(self.kernel)))
        return self.geometry.cost


def as_filter(stage: Products, weights: np.ndarray, dtype: np.dtype) -> Filter | Uniform | None:
    """For a kernel that is best transformed, or a matrix that is best taken as a kernel or sum."""
    wiring = stage.weight.space.wiring
    assert wiring is not None
    if isinstance(wiring, Convolution):
        geometry = fourier_geometry(wiring, stage.into, dtype, False)
        return Filter(geometry, turned(wiring.expand(weights), stage.into)) if geometry else None
    if stage.history:
        return None
    if uniform := remembered(weights, Uniform, partial(as_uniform, wiring, weights)):
        return uniform
    find = partial(as_convolution, wiring, weights, stage.space.shape, dtype)
    if not (found := remembered(weights, (stage.space.shape, dtype), find)):
        return None
    geometry = found[0] if stage.into == "row" else found[0].transposed
    direct = Filter(geometry, turned(found[1], stage.into), True)
    term = _DENSE_TERM if isinstance(wiring, Dense) else _SPARSE_TERM
    if FOURIER_MARGIN * geometry.cost < min(direct.cost, term * wiring.size):
        return direct._replace(is_direct=False)
    return direct if direct.cost < term * wiring.size else None


@dataclass
class ProductBuilder:
    """`prepared` keeps laid-out weights when the batch shrinks and the calls are made anew."""

    memory: Memory
    stage: Products
    prepared: dict[Any, Any]
    filter: Filter | Uniform | None

    def calls(self) -> list[Invocation]:
        wiring = self.stage.weight.space.wiring
        if isinstance(self.stage, Pair):
            return self._pair([replace(self, stage=member) for member in self.stage.members])
        if history := self.stage.history:
            is_past = self.stage.operand == history.ring
            return [self._delayed(history) if is_past else self._sparse(history.lag == 0)]
        if isinstance(self.filter, Uniform):
            return [self._uniform(self.filter)]
        if self.filter:
            return self._by_sign(partial(self._filtered, self.filter))
        if isinstance(wiring, Convolution):
            return self._by_sign(self._convolution)
        if isinstance(wiring, Sparse) and wiring.bands is not None:
            bands = self._keep("bands", partial(self._bands, wiring))
            return [Invocation(matrices.banded_product, [*self._leading_arguments(), *bands])]
        if isinstance(wiring, Dense):
            is_sparse = self._keep("mostly zero", self._is_mostly_zero)
            return self._listed_calls() if is_sparse else self._dense(wiring.size)
        assert wiring is not None
        if _is_quicker_in_full(wiring, self.memory.dtype):
            return [*self._dense(wiring.rows * wiring.columns), self._sparse(mends=True)]
        return self._listed_calls()

    def _pair(self, members: list["ProductBuilder"]) -> list[Invocation]:
        """A matrix beyond the nearest cache is read once for both."""
        memory, size, depth = self.memory, self.stage.space.size, self.stage.operand.space.size
        is_apart = self.filter or memory.tile >= _SMALLEST_BATCH or size * depth < _FEWEST_PAIRED
        if is_apart or self._is_wide or self._keep("mostly zero", self._is_mostly_zero):
            return [call for member in members for call in member.calls()]
        weights = self._keep(
            "pair", lambda: dense.packed(self._matrix(), dense.PAIR_REGISTERS, memory.dtype)
        )
        ends = [memory[slot] for m in members for slot in (m.stage.operand, m.stage.targets["all"])]
        sources = memory.private(2 * depth, memory.dtype)
        return [Invocation(dense.pair_product, [*ends, size, depth, weights, sources])]

    def _listed_calls(self) -> list[Invocation]:
        is_batched = self.memory.tile >= _SMALLEST_BATCH
        return self._batched(self._grouped) if is_batched else [self._sparse()]

    def _dense(self, size: int) -> list[Invocation]:
        has_parts = list(self.stage.targets) != ["all"]
        # Here every operator sums in the same order, and looking for silent units would not pay.
        is_small = _TINY < size < panels.FEWEST_FOR_FAINT
        if self.memory.tile < _SMALLEST_BATCH and self._is_wide:
            return [self._by_rows(matrices.wide_product)]
        if self.memory.tile >= _SMALLEST_BATCH or (is_small and not has_parts):
            return self._batched(self._packed)
        return [self._by_rows(matrices.tiny_product) if size <= _TINY else self._panels(size)]

    @property
    def _is_wide(self) -> bool:
        """Whether the rows fill so few panels that each term would wait for the last."""
        rows, columns = self.stage.space.size, self.stage.operand.space.size
        return rows * self.memory.dtype.itemsize < 4 * PANEL and columns >= 64 + 16 * rows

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

    def _filtered(self, found: Filter, sign: int, *ends_and_when: Any) -> Invocation:
        (*ends, when), kernel = ends_and_when, _signed(found.kernel, sign)
        call = partial(stencil_call, summed=kernel != 0) if found.is_direct else fourier_call
        operator, arguments = call(
            found.geometry, kernel, self.memory, lambda form, make: self._keep((form, sign), make)
        )
        return Invocation(operator, [*ends, *arguments], when)

    def _matrix(self) -> np.ndarray:
        """Indexed [target, source]."""
        wiring = self.stage.weight.space.wiring
        assert wiring is not None
        weights = self._weights()
        if isinstance(wiring, Sparse):
            weights = wiring.matrix(weights.astype(self.memory.dtype)).toarray().ravel()
        matrix = weights.reshape(wiring.rows, wiring.columns)
        return matrix if self.stage.into == "row" else matrix.T

    def _listed(self, kept: np.ndarray | None) -> scipy.sparse.csr_array:
        """The same, with all synapses or just those that are `kept`."""
        wiring = self.stage.weight.space.wiring
        assert isinstance(wiring, Dense | Sparse)
        weights = self._weights()
        if kept is not None:
            starts = np.searchsorted(np.flatnonzero(kept), wiring.row_starts)
            entries = weights[kept], sending_units(wiring)[kept], starts
            return scipy.sparse.csr_array(entries, shape=wiring.shape)
        matrix = wiring.matrix(weights) if isinstance(wiring, Sparse) else wiring.expand(weights)
        return scipy.sparse.csr_array(matrix if self.stage.into == "row" else matrix.T)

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

    def _lists(self, kept: np.ndarray | None, index: type) -> list[np.ndarray]:
        def compress() -> list[np.ndarray]:
            matrix = self._listed(kept)
            parts = matrix.indptr, matrix.indices, matrix.data
            kinds = np.dtype(np.int64), np.dtype(index), self.memory.dtype
            return [
                np.ascontiguousarray(part, kind) for part, kind in zip(parts, kinds, strict=True)
            ]

        return self._keep(("sparse", kept is None, index), compress)

    def _sparse(self, kept: np.ndarray | None = None, mends: bool = False) -> Invocation:
        wiring = self.stage.weight.space.wiring
        assert wiring is not None
        narrow = (wiring.columns if self.stage.into == "row" else wiring.rows) <= 1 << 16
        arrays = self._lists(kept, np.uint16 if narrow else np.int32)
        operator = matrices.narrow_sparse_product if narrow else matrices.sparse_product
        checked = self.stage.operand.space.size * mends
        return Invocation(operator, [*self._leading_arguments(), *arrays, checked])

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

    def _uniform(self, found: Uniform) -> Invocation:
        columns, dtype = self.stage.operand.space.size, self.memory.dtype
        weights, terms = np.array(found[:2], dtype), self.memory.private(columns, dtype)
        return Invocation(uniform_product, [*self._leading_arguments(), columns, weights, terms])

    def _by_rows(self, operator: Callable[..., None]) -> Invocation:
        weights = self._keep("rows", lambda: np.array(self._matrix(), self.memory.dtype, order="C"))
        arguments = [*self._leading_arguments(), weights.shape[1], weights]
        return Invocation(operator, arguments)

    def _panels(self, size: int) -> Invocation:
        memory = self.memory
        weights = self._keep("panels", lambda: panels.packed(self._matrix(), memory.dtype))
        arguments = [*self._leading_arguments(), *panels.arguments(weights, size, memory)]
        direction = self._keep(("direction", memory.workers), partial(memory.private, 1, np.int32))
        return Invocation(panels.panel_product, [*arguments, direction])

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

    def _packed(self, source: Rows, target: Rows, is_absolute: bool, when: int) -> Invocation:
        memory, size, depth = self.memory, self.stage.space.size, self.stage.operand.space.size
        registers = dense.best_registers(memory.tile, size, memory.dtype)

        def lay_out() -> np.ndarray:
            packed = dense.packed(self._matrix(), registers, memory.dtype)
            return np.abs(packed, out=packed) if is_absolute else packed

        weights = self._keep(("packed", registers, is_absolute), lay_out)
        return Invocation(dense.PRODUCTS[registers], [source, target, size, depth, weights], when)

    def _grouped(self, source: Rows, target: Rows, is_absolute: bool, when: int) -> Invocation:
        memory, size, depth = self.memory, self.stage.space.size, self.stage.operand.space.size
        starts, columns, weights = self._lists(None, np.int32)
        weights = self._keep("sizes", partial(np.abs, weights)) if is_absolute else weights
        scratch = (memory.private(sparse.GROUP * n, memory.dtype) for n in (depth, 1))
        arguments = [source, target, depth, size, starts, columns, weights, *scratch]
        return Invocation(sparse.product, arguments, when)

    def _batched(self, call: Callable[[Rows, Rows, bool, int], Invocation]) -> list[Invocation]:
        """The parts follow from the total and from the same product of the absolute values."""
        memory, targets, source = self.memory, self.stage.targets, self.memory[self.stage.operand]
        size, depth = self.stage.space.size, self.stage.operand.space.size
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
