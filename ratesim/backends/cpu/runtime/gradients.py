"""A plan and its adjoint as two compiled functions of arrays."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ratesim.backends.buffers import allocate
from ratesim.backends.cpu.codegen.fusion import stored
from ratesim.backends.cpu.runtime.scan import Extent, Scan
from ratesim.backends.protocol import Values
from ratesim.plan.passes.adjoint import adjoint, gradient, moving_slots, seed
from ratesim.plan.program import Plan, Slot


@dataclass
class Forward:
    samples: list[np.ndarray]  # (batch, steps, size) for each sampled slot
    final: list[np.ndarray]  # for each carried slot, if they were asked for
    tape: list[np.ndarray]  # what `backward` needs
    extent: Extent


class Differentiated:
    """`plan` is straightened. Gradients are taken by the `wanted` constants, inputs and states."""

    def __init__(
        self, plan: Plan, wanted: frozenset[Slot], per_trial: frozenset[Slot], dtype: np.dtype
    ) -> None:
        self._plan, self._wanted, self._per_trial, self._dtype = plan, wanted, per_trial, dtype
        self.moving = moving_slots(plan, wanted)
        whole = adjoint(plan, self.moving, [s for s in plan.sampled if s in self.moving], dtype)
        self._tape = whole.tape
        self._pasts = [h.ring for h in plan.histories if h in whole.plan.histories]
        recording = replace(plan, recorded=(*plan.sampled, *self._tape))
        self._forward = Scan(recording, plan.sampled, self._tape, per_trial, dtype)
        self._stored = [stored(slot) for slot in plan.sampled]
        self._backward, self._extent = cache(self._make_backward), cache(self._make_extent)

    def forward(
        self, values: Values, span: range, batch: int, threads: int, with_final: bool
    ) -> Forward:
        """`values` holds the constants, the first state, and each input over time."""
        grain = 1 << max(0, len(span).bit_length() - 2)  # so that like lengths share a binding
        extent = self._extent(batch, -(-len(span) // grain) * grain, threads)
        scan = self._forward.bound(extent)
        samples = [allocate((batch, len(span), s.space.size), self._dtype) for s in self._stored]
        tape = allocate((scan.tape_bytes + 64,), np.uint8)
        tape = tape[-tape.ctypes.data % 64 :][: scan.tape_bytes]
        with scan.lock:
            scan.run(
                values, {**values, **dict(zip(self._stored, samples, strict=True))}, span, tape
            )
            final = [scan.carried(slot) for slot in self._plan.carried] if with_final else []
            return Forward(samples, final, [tape, *map(scan.series, self._pasts)], extent)

    def backward(
        self,
        values: Values,
        span: range,
        extent: Extent,
        tape: list[np.ndarray],
        by_samples: Values,
        by_final: Values,
    ) -> dict[Slot, np.ndarray]:
        """The gradient by each wanted slot that has one, not yet summed to that slot's shape."""
        unbound, seeds, inputs, totals, states = self._backward(tuple(by_samples))
        scan = unbound.bound(extent)
        found = {
            slot: allocate((extent.batch, len(span), slot.space.size), self._dtype)
            for slot in inputs
        }
        arrays = dict(zip(seeds, by_samples.values(), strict=True))
        arrays |= {inputs[slot]: array for slot, array in found.items()}
        given = {**values, **dict(zip(self._pasts, tape[1:], strict=True))}
        given |= {gradient(slot): array for slot, array in by_final.items()}
        with scan.lock:
            scan.run(given, arrays, span, tape[0])
            found |= {slot: scan.carried(own) for slot, own in states.items()}
            for total, slot in totals.items():
                part = scan.total(total)
                part = part if part.shape[1] == slot.space.size else part.sum(1, keepdims=True)
                found[slot] = found[slot] + part if slot in found else part
        return found

    def _make_extent(self, batch: int, capacity: int, threads: int) -> Extent:
        return Extent(batch, capacity, self._forward.divide(batch, threads))

    def _make_backward(self, seeded: Collection[Slot]) -> tuple:
        back = adjoint(self._plan, self.moving, seeded, self._dtype, self._tape)
        own = {total for total, slot in back.totals.items() if slot in self._per_trial}
        scan = Scan(
            back.plan, back.plan.recorded, self._tape, self._per_trial | own, self._dtype, True
        )
        inputs = {s: stored(gradient(s)) for s in self._plan.loaded if s in self._wanted}
        states = {s: gradient(s) for s in self._plan.carried if s in self._wanted}
        return scan, [seed(slot) for slot in seeded], inputs, back.totals, states
