"""Launch a generated kernel on an interpreter's values."""

import hashlib
import linecache
from collections.abc import Collection
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ratesim.backends.interpreter import Interpreter
from ratesim.backends.torch.arrays import TorchArrays
from ratesim.backends.torch.gradients import past
from ratesim.backends.torch.scan import Tensors
from ratesim.backends.triton.source import HELD, Argument, DoesNotFit, Source, padded
from ratesim.plan.program import History, Operation, Outer, Plan, Product, Slot

PROGRAMS = 512  # that keep a large GPU busy. A smaller batch is not gathered into tiles.
_TILE_UNITS = 512  # in a tile, since each of a model's variables takes as many registers
# One stage, since a load that is moved ahead would miss what the step before it stores.
OPTIONS = {"num_stages": 1, "enable_fp_fusion": True}


class FusedLoop:
    def __init__(self, plan: Plan, per_trial: Collection[Slot], backwards: bool) -> None:
        self._plan, self._backwards = plan, backwards
        self._source = cache(partial(Source, plan, per_trial, backwards))
        source = self._source(1, 64)
        self._widest = source.widest
        self._largest_tile = min(HELD // source.widest, _TILE_UNITS // source.longest)
        self._tables: dict[tuple[Argument, torch.device], Tensor] = {}
        for role, wiring in source.arguments:
            if role == "places" and np.sum(_places(wiring) >= 0) < wiring.size:
                raise DoesNotFit("some units are joined by several synapses")

    @staticmethod
    def leaves_out(operation: Operation) -> bool:
        return isinstance(operation, Product | Outer)

    def run(
        self, machine: Interpreter, series: Tensors, span: range, batch: int, every: int
    ) -> Tensors:
        arrays, values = machine.arrays, machine.values
        assert isinstance(arrays, TorchArrays)
        tile = max(1, min(self._largest_tile, padded(batch // PROGRAMS)))
        source = self._source(tile, 8 * arrays.numpy_dtype.itemsize)
        skipped = -(-span.start // every)
        # An adjoint is given the forward pass's pasts, and carries only those of gradients.
        given = values if self._backwards else {}
        carried = [h for h in self._plan.histories if past(h.ring) not in given]
        values |= {past(h.ring): self._unrolled(h, machine, span, batch) for h in carried}

        def tensor(argument: Argument) -> Tensor:
            role, of = argument
            if role in ("lags", "places"):
                if (key := (argument, arrays.device)) not in self._tables:
                    table = of.lag if role == "lags" else _places(of)
                    self._tables[key] = arrays.indices(table).int().reshape(1, 1, -1)
                return self._tables[key]
            if role == "past":
                return values[past(of)]
            if role in ("sample", "final"):
                count = 1 if role == "final" else max(1, len(span[-span.start % every :: every]))
                return arrays.empty((batch, count, of.space.size), of.wide)
            own = arrays.convert(series[of] if role == "series" else values[of][:, None], of.wide)
            return own.expand(batch if len(own) == 1 else -1, -1, of.space.size)

        tensors = {argument: tensor(argument) for argument in source.arguments}
        flat = [x for own in tensors.values() for x in (own, *own.stride())]
        warps = min(8, max(1, tile * self._widest // 128))
        sizes = batch, span.start, len(span), every, skipped
        with torch.cuda.device(arrays.device) if arrays.device.type == "cuda" else nullcontext():
            launch(source.text, -(-batch // tile), warps, *sizes, *flat)

        values |= {of: own[:, 0] for (role, of), own in tensors.items() if role == "final"}
        step = span.start if self._backwards else span.stop
        for history in carried:
            rows = values[past(history.ring)][:, step - span.start :][:, : history.depth]
            values[history.ring] = rows.roll(step % history.depth, 1).flatten(1)
        return {of: own for (role, of), own in tensors.items() if role == "sample"}

    def _unrolled(self, history: History, machine: Interpreter, span: range, batch: int) -> Tensor:
        """A row for every step from a depth before the span, with the ring's in their places."""
        depth, width = history.depth, history.source.space.size
        step = span.stop if self._backwards else span.start
        rows = machine.arrays.full((batch, depth + len(span), width), 0.0, history.ring.wide)
        ring = machine.whole(history.ring).reshape(-1, depth, width)
        rows[:, step - span.start :][:, :depth] = ring.roll(-(step % depth), 1)
        return rows


def launch(text: str, programs: int, warps: int, *arguments: Any) -> None:
    with np.errstate(all="ignore"):  # Triton's interpreter computes the padding with NumPy
        kernel_of(text)[programs,](*arguments, num_warps=warps, **OPTIONS)


@cache
def kernel_of(text: str) -> Any:
    """Triton reads a kernel's source back through `inspect`, and keeps the binaries itself."""
    name = f"<ratesim kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    module: dict[str, Any] = {"__name__": __name__}
    exec(compile(text, name, "exec"), module)
    return module["kernel"]


def _places(wiring: Any) -> np.ndarray:
    """For each pair of units, the number of its synapse, or -1."""
    return wiring.expand(np.arange(1, wiring.size + 1)) - 1
