"""Launch a generated kernel on an interpreter's values."""

import hashlib
import linecache
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ratesim.backends.interpreter import Interpreter
from ratesim.backends.torch.arrays import TorchArrays
from ratesim.backends.torch.gradients import past
from ratesim.backends.torch.scan import Tensors
from ratesim.backends.triton.frames import Argument, DoesNotFit, padded
from ratesim.backends.triton.source import BLOCK, Source
from ratesim.description.wiring import Sparse
from ratesim.plan.program import History, Operation, Outer, Plan, Product, Side, Slot

_MOST_READING = 1024  # batch elements, of a model whose weights do not fit in the registers
WIDEST = 8192  # units of a program that meets others. More would not stay in its registers.
_MOST_SPILLED = 640  # bytes a thread of such a program. Beyond, a kernel for each stage is faster.
# One stage, since a load that is moved ahead would miss what the step before it stores.
OPTIONS = {"num_stages": 1, "enable_fp_fusion": True}


class FusedLoop:
    def __init__(self, plan: Plan, arrays: TorchArrays, backwards: bool) -> None:
        self._plan, self._arrays, self._backwards = plan, arrays, backwards
        self._sources = cache(partial(Source, plan, backwards, 8 * arrays.numpy_dtype.itemsize))
        self._source, self._at_once = self._sources(BLOCK), arrays.multiprocessors
        if self._source.meetings and self._source.units > (most := self._at_once * WIDEST):
            raise DoesNotFit(f"it sums over a population, and has one of more than {most:,} units")
        self._widest, self._tried = WIDEST, {self._source}
        self._tables: dict[Argument, Tensor] = {}
        self._refusal: str | None = None
        for argument in self._source.arguments:
            role, of, by_column = argument
            wiring = of[0].space.wiring if role == "matrix" else of
            if role == "lags" or isinstance(wiring, Sparse):
                table = arrays.indices(of.lag if role == "lags" else _places(wiring)).int()
                rows = len(table) if role != "lags" else len(table) // of.source.space.size
                table = table.reshape(1, 1, -1)
                self._tables[argument] = _transposed(table, rows) if by_column else table

    @staticmethod
    def leaves_out(operation: Operation) -> bool:
        return isinstance(operation, Product | Outer)

    def run(
        self, machine: Interpreter, series: Tensors, span: range, batch: int, every: int
    ) -> Tensors:
        arrays, values, source = self._arrays, machine.values, self._source
        if self._refusal:
            raise DoesNotFit(self._refusal)
        # A program works on one batch element, where cuBLAS would use each weight for many.
        if source.read_bytes and batch > _MOST_READING and not self._plan.histories:
            raise DoesNotFit("its weights are too many for so large a batch")
        if source.meetings:  # as many programs as can run at once, which is at least one each
            units = -(-source.units // max(1, self._at_once // batch))
            source = self._sources(min(max(padded(units), BLOCK), self._widest))
        due = -span.start % every
        # An adjoint is given the forward pass's pasts, and carries only those of gradients.
        given = values if self._backwards else {}
        carried = [h for h in self._plan.histories if past(h.ring) not in given]
        values |= {past(h.ring): self._unrolled(h, machine, span, batch) for h in carried}

        def tensor(argument: Argument) -> Tensor:
            role, of, by_column = argument
            if role in ("lags", "places"):
                return self._tables[argument].expand(batch, 1, -1)
            if role == "matrix":
                return self._matrix(values[of[0]], *of).expand(batch, -1, -1)
            if role in ("board", "arrived"):
                dtype = torch.float64 if role == "board" else torch.int64
                return torch.zeros(batch, 2, source.blocks, dtype=dtype, device=arrays.device)
            if role == "past":
                return values[past(of)]
            if role in ("sample", "final"):
                count = 1 if role == "final" else max(1, len(span[due::every]))
                return arrays.empty((batch, count, of.space.size), of.wide)
            own = arrays.convert(series[of] if role == "series" else values[of][:, None], of.wide)
            own = own.expand(-1, -1, of.space.size)
            return (_transposed(own, of.space.wiring.rows) if by_column else own).expand(
                batch, -1, -1
            )

        tensors = {argument: tensor(argument) for argument in source.arguments}
        group = self._at_once // source.blocks if source.meetings else batch

        def take(first: int, steps: int) -> Any:
            parts = (own[first:] if first else own for own in tensors.values())
            flat = [x for own in parts for x in (own, *own.stride())]
            return self._launch(
                source, min(group, batch - first), (span.start, steps, every, due), flat
            )

        if source not in self._tried:  # a launch with no steps shows what the binary needs
            self._tried.add(source)
            if 4 * getattr(take(0, 0), "n_spills", 0) > _MOST_SPILLED:
                self._narrow(source)
                return self.run(machine, series, span, batch, every)
        for first in range(0, batch, group):
            take(first, len(span))

        for (role, of, by_column), own in tensors.items():
            if role in ("final", "total"):
                values[of] = (_transposed(own, of.space.wiring.columns) if by_column else own)[:, 0]
        step = span.start if self._backwards else span.stop
        for history in carried:
            rows = values[past(history.ring)][:, step - span.start :][:, : history.depth]
            values[history.ring] = rows.roll(step % history.depth, 1).flatten(1)
        return {of: own for (role, of, _), own in tensors.items() if role == "sample"}

    def _launch(self, source: Source, batch: int, steps: tuple[int, ...], flat: list[Any]) -> Any:
        try:
            with torch.cuda.device_of(flat[0]):
                programs = -(-batch // source.tile), source.blocks
                return launch(source, programs, batch, *steps, *flat)
        except Exception as error:  # Triton has faults of its own, and needs a C compiler
            if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
                raise
            reason = str(error).strip().rpartition("\n")[2][:200]
            self._refusal = f"Triton could not build its kernel ({reason})"
            raise DoesNotFit(self._refusal) from error

    def _narrow(self, source: Source) -> None:
        """An adjoint is never refused for this, since autograd would have to take over."""
        if source.units <= self._at_once * source.width // 2:
            self._widest = source.width // 2
        elif not self._backwards:
            self._refusal = "its units need more registers than the GPU has"

    def _matrix(self, weights: Tensor, slot: Slot, into: Side) -> Tensor:
        """Dense, with a row for each source."""
        wiring, weights = slot.space.wiring, weights.expand(1, slot.space.size)[0]
        assert wiring is not None
        if (places := self._tables.get(Argument("matrix", (slot, into)))) is not None:
            weights = torch.where(places < 0, 0.0, weights[places])
        matrix = weights.reshape(wiring.shape)
        return (matrix.T if into == "row" else matrix).contiguous()

    def _unrolled(self, history: History, machine: Interpreter, span: range, batch: int) -> Tensor:
        """A row for every step from a depth before the span, with the ring's in their places."""
        depth, width = history.depth, history.source.space.size
        step = span.stop if self._backwards else span.start
        rows = machine.arrays.full((batch, width, depth + len(span)), 0.0, history.ring.wide).mT
        ring = machine.whole(history.ring).reshape(-1, depth, width)
        rows[:, step - span.start :][:, :depth] = ring.roll(-(step % depth), 1)
        return rows


def launch(source: Source, programs: tuple[int, int], *arguments: Any) -> Any:
    # CUDA refuses a cooperative grid whose programs could wait for each other for ever.
    options = {"num_warps": source.warps, "launch_cooperative_grid": bool(source.meetings)}
    with np.errstate(all="ignore"):  # Triton's interpreter computes the padding with NumPy
        return kernel_of(source.text)[programs](*arguments, **options, **OPTIONS)


@cache
def kernel_of(text: str) -> Any:
    """Triton reads a kernel's source back through `inspect`, and keeps the binaries itself."""
    name = f"<ratesim kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    module: dict[str, Any] = {"__name__": __name__}
    exec(compile(text, name, "exec"), module)
    return module["kernel"]


def _transposed(matrices: Tensor, rows: int) -> Tensor:
    return matrices.unflatten(2, (rows, -1)).mT.flatten(2)


def _places(wiring: Sparse) -> np.ndarray:
    """For each pair of units, the number of its synapse, or -1."""
    places = wiring.expand(np.arange(1, wiring.size + 1)).reshape(wiring.shape) - 1
    if np.sum(places >= 0) < wiring.size:
        raise DoesNotFit("some units are joined by several synapses")
    return places
