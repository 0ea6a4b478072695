"""The eager loop, replayed as CUDA graphs where launching its kernels would take most of the time.

A graph works on tensors at fixed addresses, and counts its steps from 0. So it has its own copy of
all that a block of steps reads and writes, and serves at any time and in any later call.
"""

import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ratesim.backends.interpreter import Interpreter
from ratesim.backends.torch.arrays import TorchArrays
from ratesim.backends.torch.scan import EagerLoop, Lean, Tensors, turn_rings
from ratesim.description.wiring import Sparse
from ratesim.plan import program as ops
from ratesim.plan.program import Operation, Plan
from ratesim.storage.collector import collector_paused

FIRST_STEPS = 32  # that are taken one by one, since fewer do not repay a capture
FIRST_CALLS = 16  # the same for whole calls
LONGEST_BLOCK = 32  # steps
_BLOCK_OPERATIONS = 256  # which a capture takes about 10 ms for
_MOST_VALUES = 1 << 22  # in one array. A kernel over more hides the launch of the next.
_MOST_CONSTANTS = 1 << 25
_KEPT_FORMS = 4

_in_use = threading.RLock()

Function = Callable[[dict[Any, Tensor]], dict[Any, Tensor]]


class GraphedLoop(EagerLoop):
    def __init__(self, plan: Plan, arrays: TorchArrays, backwards: bool) -> None:
        super().__init__(plan, arrays, backwards)
        self._arrays, self._taken = arrays.for_tracing(), 0
        self._length = max(1, min(LONGEST_BLOCK, _BLOCK_OPERATIONS // max(1, len(plan.step))))
        self._widest = max(map(_values, plan.step), default=0)
        totals = (op.target for op in plan.step if isinstance(op, ops.Accumulate))
        self._state = list(dict.fromkeys((*plan.carried, *totals)))
        self._constants = list({slot for op in plan.step for slot in op.reads()} - plan.varying)
        self._blocks: dict[Any, _Block] = {}

    def run(
        self, machine: Interpreter, series: Tensors, span: range, batch: int, every: int
    ) -> Tensors:
        self._taken += len(span)
        constants = {slot: machine.values[slot] for slot in self._constants}
        if (
            self._taken <= FIRST_STEPS
            or batch * self._widest > _MOST_VALUES
            or sum(x.numel() for x in constants.values()) > _MOST_CONSTANTS
            or (situation := _situation(self._arrays)) is None
        ):
            return super().run(machine, series, span, batch, every)
        first, last = (span.stop, span.start) if self._backwards else (span.start, span.stop)
        turn_rings(machine, self._plan, -first)
        given = constants | {s: machine.whole(s).expand(batch, -1) for s in self._state}
        series = {slot: series[slot] for slot in self._plan.loaded}
        form = situation, batch, *(x.shape for x in given.values())
        form += tuple(x.shape[::2] for x in series.values())
        count = len(span[-span.start % every :: every])
        made = {
            slot: self._arrays.empty((batch, count, slot.space.size), slot.wide)
            for slot in self._plan.recorded
            if count
        }
        with _in_use:
            block = self._blocks.pop(form, None) or _Block(self, given, series, batch)
            self._blocks = dict(list(self._blocks.items())[1 - _KEPT_FORMS :]) | {form: block}
            for slot, values in given.items():
                block.values[slot].copy_(values)
            for part in self._parts(span):
                own = slice(part.start - span.start, part.stop - span.start)
                offset, row = -part.start % every, -(-part.start // every) + span.start // -every
                block.take(part, {s: x[:, own] for s, x in series.items()}, offset < len(part))
                for slot in made if offset < len(part) else ():
                    samples = block.samples[slot][:, offset : len(part) : every]
                    made[slot][:, row : row + samples.shape[1]] = samples
            machine.values |= {slot: block.values[slot].clone() for slot in self._state}
        turn_rings(machine, self._plan, last)
        return made

    def _parts(self, span: range) -> list[range]:
        """Whole blocks and then single steps, so that there are few graphs."""
        whole = len(span) - len(span) % self._length
        parts = [span[k : k + self._length] for k in range(0, whole, self._length)]
        parts += [span[k : k + 1] for k in range(whole, len(span))]
        return parts[::-1] if self._backwards else parts


class _Block:
    def __init__(self, loop: GraphedLoop, given: Tensors, series: Tensors, batch: int) -> None:
        self._plan, self._arrays, self._state = loop._plan, loop._arrays, loop._state
        self._eagerly, self._batch = partial(EagerLoop.run, loop), batch
        self._backwards = loop._backwards
        with torch.inference_mode(False):  # a later call may be outside it
            self.values = {slot: x.new_empty(x.shape) for slot, x in given.items()}
            self._series = {
                slot: x.new_empty(len(x), loop._length, x.shape[2]) for slot, x in series.items()
            }
            self.samples = {
                slot: self._arrays.empty((batch, loop._length, slot.space.size), slot.wide)
                for slot in self._plan.recorded
            }
            self._origin = self._arrays.empty((1, 1), wide=True)
        self._cache: dict[Any, Any] = {}
        self._replays: dict[tuple[int, bool], Callable[[], None]] = {}

    def take(self, steps: range, series: Tensors, records: bool) -> None:
        self._origin.fill_(steps.start)
        for slot, values in series.items():
            self._series[slot][:, : len(steps)] = values
        if replay := self._replays.get(key := (len(steps), records)):
            return replay()
        self._replays[key] = _called_and_captured(partial(self._steps, *key), self._arrays.device)
        return None

    def _steps(self, count: int, records: bool) -> None:
        machine = Lean(self._plan, self.values, self._arrays, self._cache)
        machine.origin = self._origin
        if self._backwards:  # between blocks, the rings lie as at step 0
            turn_rings(machine, self._plan, count)
        made = self._eagerly(machine, self._series, range(count), self._batch, int(records))
        for slot, samples in made.items():
            self.samples[slot][:, :count] = samples
        if not self._backwards:
            turn_rings(machine, self._plan, -count)
        # One may be another's old tensor, so none is overwritten before all are read.
        for slot, values in [(slot, machine.values[slot].clone()) for slot in self._state]:
            self.values[slot].copy_(values)


class Replays:
    """Whole calls of a function, which are replayed once their form has come up a few times.

    It must launch the same kernels for the same form, and never wait for the device.
    """

    def __init__(self, arrays: TorchArrays) -> None:
        self._arrays = arrays
        self._forms: dict[Any, int | _Replay] = {}  # the calls so far, until there is a graph

    def __call__(
        self, function: Function, given: dict[Any, Tensor], form: Any
    ) -> dict[Any, Tensor]:
        if (situation := _situation(self._arrays)) is None:
            return function(given)
        form = form, situation, torch.is_inference_mode_enabled(), *given
        form += tuple([(x.shape, x.dtype) for x in given.values()])
        with _in_use:
            known = self._forms.pop(form, 0)
            if isinstance(known, int):
                is_due = known >= FIRST_CALLS
                known = _Replay(function, given, self._arrays.device) if is_due else known + 1
            self._forms = dict(list(self._forms.items())[1 - _KEPT_FORMS :]) | {form: known}
            if isinstance(known, _Replay):
                return known(given)
        return function(given)


class _Replay:
    def __init__(self, function: Function, given: dict[Any, Tensor], device: torch.device) -> None:
        own, made = {key: x.clone() for key, x in given.items()}, dict[Any, Tensor]()
        self._given, self._made = own, made
        self._replay = _called_and_captured(lambda: made.update(function(own)), device)

    def __call__(self, given: dict[Any, Tensor]) -> dict[Any, Tensor]:
        for own, values in zip(self._given.values(), given.values(), strict=True):
            own.copy_(values)
        self._replay()
        return {key: values.clone() for key, values in self._made.items()}


def _situation(arrays: TorchArrays) -> tuple[Any, str] | None:
    """What a graph would keep from its capture. None where there can be no graph."""
    stream = arrays.stream_for_graphs()
    # Some deterministic algorithms wait for the host.
    if stream is None or torch.are_deterministic_algorithms_enabled():
        return None
    return stream, torch.backends.cuda.matmul.fp32_precision


def _values(operation: Operation) -> int:
    """In the largest array that it makes for each batch element."""
    if type(operation) is ops.Product and not isinstance(operation.weight.space.wiring, Sparse):
        return max(operation.target.space.size, operation.operand.space.size)
    over = getattr(operation, "over", operation.target.space)
    return max(over.size, *(slot.space.size for slot in (operation.target, *operation.reads())))


@cache
def _beside(stream: Any) -> Any:
    return torch.cuda.Stream(stream.device)


def _called_and_captured(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Do it once, which also makes what it keeps, and return a quicker way to do it again."""
    if device.type != "cuda":
        work()
        return work
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(device)
    _beside(stream).wait_stream(stream)
    # To free another graph within a capture would spoil it.
    with torch.cuda.stream(_beside(stream)), collector_paused():
        work()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
    stream.wait_stream(_beside(stream))
    return graph.replay
