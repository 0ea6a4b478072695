"""A plan and its adjoint as two scans on a device."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ratesim.backends.interpreter import Interpreter
from ratesim.backends.torch.arrays import TorchArrays
from ratesim.backends.torch.draws import draw
from ratesim.backends.torch.graphs import Replays
from ratesim.backends.torch.rings import lost, nothing, noting_losses, rewinding
from ratesim.backends.torch.scan import EagerLoop, Loop, Scan, Tensors
from ratesim.plan.passes.adjoint import adjoint, gradient, moving_slots, seed
from ratesim.plan.program import Outer, Plan, Slot

_MOST_REPLAYED = 1 << 25  # values that go in and out of a call. A graph has its own copy of them.


class Taken(NamedTuple):
    samples: list[Tensor]  # (batch, steps, size) for each sampled slot
    final: list[Tensor]  # for each carried slot, if they were asked for
    tape: list[Tensor]  # what `backward` needs
    extent: int  # the batch


def past(ring: Slot) -> Slot:
    """Where a fused loop leaves all that a ring has held."""
    return ring.derived("past")


class Scans:
    """`plan` is straightened. Gradients are taken by the `wanted` constants, inputs and states."""

    def __init__(
        self,
        plan: Plan,
        wanted: frozenset[Slot],
        per_trial: frozenset[Slot],
        arrays: TorchArrays,
        loop: type[Loop],
    ) -> None:
        self._plan, self._wanted, self._per_trial = plan, wanted, per_trial
        self._arrays, self._loop, self.moving = arrays, loop, moving_slots(plan, wanted)
        seeded = tuple(slot for slot in plan.sampled if slot in self.moving)
        whole = adjoint(plan, self.moving, seeded, arrays.numpy_dtype)
        self._is_eager, self._chosen = issubclass(loop, EagerLoop), whole.tape
        read = [history for history in plan.histories if history in whole.plan.histories]
        self._pasts = [h.ring if self._is_eager else past(h.ring) for h in read]
        self._tape = (*whole.tape, *(lost(h) for h in read if self._is_eager))
        taping = replace(plan, recorded=(*plan.sampled, *self._tape))
        taping = noting_losses(taping, read) if self._is_eager else taping
        self._forward, self._replays = Scan(taping, per_trial, loop, arrays), Replays(arrays)
        self._width = sum(slot.space.size for slot in (*taping.recorded, *plan.loaded))
        self._backward = cache(self._make_backward)
        self._backward(seeded)  # a loop that refuses it must do so before the forward pass

    def forward(
        self, values: Mapping[Slot, Any], span: range, batch: int, threads: int, with_final: bool
    ) -> Taken:
        """`values` holds the constants, the first state, each input over time and noise's keys."""
        plan, arrays, given = self._plan, self._arrays, dict(values)
        device = arrays.device if arrays.draw else torch.device("cpu")
        for noise in plan.noises:
            drawn = draw(noise, values[noise.slot], span, dtype=arrays.dtype, device=device)
            given[noise.slot] = arrays.convert(drawn)
        made = [*self._call(self._forward, self._advance, given, span, batch, with_final).values()]
        sampled, taped = len(plan.sampled), len(made) - len(self._tape) - len(self._pasts)
        return Taken(made[:sampled], made[sampled:taped], made[taped:], batch)

    def backward(
        self,
        values: Mapping[Slot, Any],
        span: range,
        batch: int,
        tape: list[Tensor],
        by_samples: Tensors,
        by_final: Tensors,
    ) -> Tensors:
        """The gradient by each wanted slot that has one, not yet summed to that slot's shape."""
        given = {slot: tensor for slot, tensor in values.items() if slot not in self._plan.varying}
        given |= zip((*self._tape, *self._pasts), tape, strict=True)
        given |= {seed(slot): tensor for slot, tensor in by_samples.items()}
        given |= {gradient(slot): tensor for slot, tensor in by_final.items()}
        scan, _ = self._backward(seeded := tuple(by_samples))
        return self._call(scan, self._go_back, given, span, batch, seeded)

    def _call(
        self, scan: Scan, function: Any, given: Tensors, span: range, batch: int, option: Any
    ) -> dict[Any, Tensor]:
        """A fused loop can be quicker than launching the few kernels around it."""
        work = partial(function, span, batch, option)
        size = batch * len(span) * self._width + sum(map(Tensor.numel, given.values()))
        if self._is_eager or size > _MOST_REPLAYED or not scan.is_plain_outside:
            return work(given)
        return self._replays(work, given, (scan, span, batch, option))

    def _advance(self, span: range, batch: int, with_final: bool, given: Tensors) -> dict:
        plan = self._plan
        series = {slot: given[slot] for slot in plan.loaded}
        values = {slot: tensor for slot, tensor in given.items() if slot not in series}
        machine = Interpreter(plan, values, self._arrays)
        made = self._forward.run(machine, series, span, batch)
        samples = [made[s].expand(batch, -1, s.space.size).contiguous() for s in plan.sampled]
        final = [machine.whole(s).expand(batch, -1).clone() for s in plan.carried if with_final]
        tape = [*(made[s] for s in self._tape), *(machine.values[s] for s in self._pasts)]
        return dict(enumerate((*samples, *final, *tape)))

    def _go_back(self, span: range, batch: int, seeded: tuple, given: Tensors) -> Tensors:
        (scan, totals), plan, given = self._backward(seeded), self._plan, dict(given)
        series = {slot: given.pop(slot) for slot in (*self._tape, *map(seed, seeded))}
        shared = {op.target for op in scan.plan.step if isinstance(op, Outer)}
        for slot in (*scan.plan.carried, *totals):
            if slot not in given and slot not in plan.carried:
                shape = 1 if slot in shared else batch, slot.space.size
                given[slot] = self._arrays.full(shape, 0.0, slot.wide)
        for history in scan.plan.histories if self._is_eager else ():
            given[nothing(history)] = self._arrays.full((1, 1), 0.0)
        machine = Interpreter(scan.plan, given, self._arrays)
        made = scan.run(machine, series, span, batch)
        found = {
            slot: made[gradient(slot)].expand(batch, -1, slot.space.size)
            for slot in self._wanted.intersection(plan.loaded)
        }
        for slot in self._wanted.intersection(plan.carried):
            found[slot] = machine.whole(gradient(slot)).expand(batch, -1)
        for total, slot in totals.items():
            part = machine.values[total]
            part = part if slot in self._per_trial else part.sum(0, keepdim=True)
            part = part if part.shape[1] == slot.space.size else part.sum(1, keepdim=True)
            found[slot] = found[slot] + part if slot in found else part
        return found

    def _make_backward(self, seeded: Collection[Slot]) -> tuple[Scan, dict[Slot, Slot]]:
        back = adjoint(self._plan, self.moving, seeded, self._arrays.numpy_dtype, self._chosen)
        plan = rewinding(back.plan, self._plan.histories) if self._is_eager else back.plan
        scan = Scan(plan, self._per_trial, self._loop, self._arrays, backwards=True)
        return scan, back.totals
