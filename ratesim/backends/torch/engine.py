"""The torch backend on an accelerator, or with `compile=True`."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ratesim.backends.buffers import allocate
from ratesim.backends.interpreter import InterpretedEngine
from ratesim.backends.protocol import Chunk, Values
from ratesim.backends.torch.arrays import TorchArrays
from ratesim.backends.torch.graphs import GraphedLoop
from ratesim.backends.torch.scan import Loop, Scan, Tensors
from ratesim.backends.triton import (
    DoesNotFit,
    eager_loop,
    fused_loop,
    tries_fusing,
    unfused,
    with_plain_delays,
)
from ratesim.plan.passes.straighten import straightened
from ratesim.plan.program import Plan, Slot

SHORTEST_SCAN = 8  # steps. Fewer do not repay an eager scan's own launches.


def torch_engine(
    plan: Plan, values: Values, arrays: TorchArrays, compile: bool | None
) -> InterpretedEngine:
    if not tries_fusing(arrays, compile):
        kind = ScanEngine if arrays.is_accelerated else InterpretedEngine
        return kind(plan, values, arrays)
    engine = ScanEngine(plan, values, arrays)
    try:
        engine.use(fused_loop(arrays), "triton")
    except DoesNotFit as refusal:
        if compile:
            from ratesim.backends.torch.blocks import BlockEngine  # slow to import

            blocks = BlockEngine(plan, values, arrays)
            blocks.kernels = unfused(refusal, compile)
            return blocks
        engine.give_up_fusing(refusal)
    return engine


class ScanEngine(InterpretedEngine):
    """Its values stay on the device until they are asked for."""

    _arrays: TorchArrays

    def __init__(self, plan: Plan, values: Values, arrays: TorchArrays) -> None:
        super().__init__(plan, values, arrays)
        self._stepped = plan.kept(straightened)
        with arrays.simulating():
            self._machine.run(self._stepped.setup[len(plan.setup) :])
        self.use(GraphedLoop, None)

    def use(self, loop: type[Loop], kernels: str | None) -> None:
        arrays, machine, is_eager = self._arrays, self._machine, issubclass(loop, GraphedLoop)
        batched = frozenset(slot for slot, array in machine.values.items() if len(array) > 1)
        made = machine.plan.compiled
        per_trial = batched - self._stepped.varying - machine.plan.varying
        if (form := (loop, per_trial, arrays.dtype, arrays.device)) not in made:
            stepped = self._stepped if is_eager else with_plain_delays(self._stepped)
            made[form] = Scan(stepped, per_trial, loop, arrays)
        self._scan: Scan = made[form]
        self._is_eager, self.kernels = is_eager, kernels

    def give_up_fusing(self, refusal: DoesNotFit) -> None:
        self.use(eager_loop(self._arrays, True), unfused(refusal, None))

    def snapshot(self) -> Callable[[], Values]:
        plan, values = self._machine.plan, self._machine.values
        rings = {history.ring for history in plan.histories}  # the only arrays that are changed
        kept = {s: values[s].clone() if s in rings else values[s] for s in plan.carried}
        return lambda: {slot: self._arrays.to_numpy(tensor) for slot, tensor in kept.items()}

    def wait(self) -> None:
        if self._arrays.device.type == "cuda":
            torch.cuda.current_stream(self._arrays.device).synchronize()

    def may_not_be_finite(self, slots: Sequence[Slot]) -> bool:
        sums = [self._machine.values[slot].sum(dtype=self._arrays.dtype) for slot in slots]
        return bool(sums) and not np.isfinite(self._arrays.to_numpy(torch.stack(sums))).all()

    def release(self, slot: Slot) -> np.ndarray:
        values = self._machine.values[slot]
        self._fetch(values, kept := allocate(values.shape, str(values.dtype).partition(".")[2]))
        return kept

    def _fetch(self, values: Tensor, into: np.ndarray) -> None:
        self._arrays.fetch(values, into)

    def _sampled(self, data: Tensor, samples: np.ndarray) -> Tensor:
        if (np.diff(samples) == 1).all():
            return data[:, samples[0] : samples[-1] + 1]
        return data[:, self._arrays.indices(samples)]

    def _take_steps(self, chunk: Chunk, buffers: Tensors, closes: bool) -> None:
        if self._is_eager and len(chunk.steps) < SHORTEST_SCAN:
            return super()._take_steps(chunk, buffers, closes)
        machine, plan, steps = self._machine, self._machine.plan, chunk.steps
        indices, feeds = self._arrays.indices, chunk.feeds
        rows = {slot: indices(feed.rows) for slot, feed in feeds.items() if feed.rows is not None}
        arrays = *machine.values.values(), *(rows.get(s, feed.data) for s, feed in feeds.items())
        batch = max(map(len, arrays), default=1)

        def take(span: range) -> None:
            own = slice(span.start - steps.start, span.stop - steps.start)
            series = {
                slot: self._sampled(feed.data, feed.samples[own]) for slot, feed in feeds.items()
            }
            series |= {slot: series[slot][chosen] for slot, chosen in rows.items()}
            try:
                made = self._scan.run(machine, series, span, batch, chunk.every)
            except DoesNotFit as refusal:  # which some kernels show only at their launch
                self.give_up_fusing(refusal)
                made = self._scan.run(machine, series, span, batch, chunk.every)
            for slot in made.keys() & buffers.keys():
                first = chunk.samples_before(span.start)
                buffers[slot][:, first : first + made[slot].shape[1]] = made[slot]

        plain, length = steps[: len(steps) - closes], self._scan.longest(batch, chunk.every)
        for done in range(0, len(plain), length):
            take(plain[done : done + length])
        if closes:  # a scan keeps only what is recorded, and the results are of the last step
            machine.step = steps[-1]
            machine.run((*plan.evaluate, *plan.observe, *plan.close))
            results = {s: x for s, x in machine.values.items() if s not in plan.carried}
            take(steps[-1:])
            machine.values |= results
        return None
