"""The torch backend on an accelerator, or with `compile=True`."""

from ratesim.backends.interpreter import InterpretedEngine
from ratesim.backends.protocol import Chunk, Values
from ratesim.backends.torch.arrays import TorchArrays
from ratesim.backends.torch.scan import EagerLoop, Loop, Scan, Tensors
from ratesim.backends.triton import DoesNotFit, fused_loop, in_graphs, with_plain_delays
from ratesim.plan.passes.straighten import straightened
from ratesim.plan.program import Plan

SHORTEST_SCAN = 8  # steps. Fewer do not repay an eager scan's own launches.


def torch_engine(
    plan: Plan, values: Values, arrays: TorchArrays, compile: bool
) -> InterpretedEngine:
    engine: InterpretedEngine
    if not compile:
        if arrays.is_accelerated:
            return ScanEngine(plan, values, arrays, EagerLoop)
        return InterpretedEngine(plan, values, arrays)
    try:
        engine = ScanEngine(plan, values, arrays, fused_loop(arrays))
        engine.kernels = "triton"
    except DoesNotFit as refusal:
        from ratesim.backends.torch.blocks import BlockEngine  # slow to import

        engine = BlockEngine(plan, values, arrays)
        engine.kernels = in_graphs(arrays, refusal)
    return engine


class ScanEngine(InterpretedEngine):
    def __init__(self, plan: Plan, values: Values, arrays: TorchArrays, loop: type[Loop]) -> None:
        super().__init__(plan, values, arrays)
        if (key := "straightened") not in plan.compiled:
            plan.compiled[key] = straightened(plan)
        stepped, machine = plan.compiled[key], self._machine
        with arrays.simulating():
            machine.run(stepped.setup[len(plan.setup) :])
        batched = frozenset(slot for slot, array in machine.values.items() if len(array) > 1)
        per_trial, self._is_eager = batched - plan.varying, loop is EagerLoop
        if (form := (loop, per_trial)) not in plan.compiled:
            stepped = stepped if self._is_eager else with_plain_delays(stepped)
            plan.compiled[form] = Scan(stepped, per_trial, loop)
        self._scan: Scan = plan.compiled[form]

    def _take_steps(self, chunk: Chunk, buffers: Tensors, closes: bool) -> None:
        if self._is_eager and len(chunk.steps) < SHORTEST_SCAN:
            return super()._take_steps(chunk, buffers, closes)
        machine, plan, steps = self._machine, self._machine.plan, chunk.steps
        indices, feeds = self._arrays.indices, chunk.feeds
        samples = {slot: indices(feed.samples) for slot, feed in feeds.items()}
        rows = {slot: indices(feed.rows) for slot, feed in feeds.items() if feed.rows is not None}
        arrays = *machine.values.values(), *(rows.get(s, feed.data) for s, feed in feeds.items())
        batch = max(map(len, arrays), default=1)

        def take(span: range) -> None:
            own = slice(span.start - steps.start, span.stop - steps.start)
            series = {slot: feed.data[:, samples[slot][own]] for slot, feed in feeds.items()}
            series |= {slot: series[slot][chosen] for slot, chosen in rows.items()}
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
