"""For a loop that is no one kernel: each stage of equations between its sums becomes one."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import cycle

from ratesim.backends.interpreter import Interpreter
from ratesim.backends.torch.arrays import TorchArrays
from ratesim.backends.torch.graphs import GraphedLoop
from ratesim.backends.triton.frames import DoesNotFit
from ratesim.backends.triton.loop import FusedLoop
from ratesim.description.wiring import Dense
from ratesim.equations.expression import Call
from ratesim.plan.program import Assign, Exact, Operation, Operations, Plan, Product, Slot, Time

MOST_STAGES = 24  # since each takes up to a second to compile
LONG_ROW = 1024  # weights


class StagedLoop(GraphedLoop):
    def __init__(self, plan: Plan, arrays: TorchArrays, backwards: bool) -> None:
        evaluate, observe = (list(_stages(part)) for part in (plan.evaluate, plan.observe))
        ordered = replace(plan, evaluate=sum(evaluate, ()), observe=sum(observe, ()))
        super().__init__(ordered, arrays, backwards)
        stages = sorted(filter(_gains, evaluate + observe), key=len, reverse=True)
        for stage in stages[:MOST_STAGES]:
            with suppress(DoesNotFit):
                kernel = _Stage(plan, stage, arrays)
                self.joined |= {op.target: None for op in stage} | {stage[0].target: kernel}
        turns: dict[Slot, Iterator[bool]] = defaultdict(lambda: cycle((False, True)))
        for op in plan.step:
            wiring = op.weight.space.wiring if type(op) is Product and op.into == "row" else None
            if isinstance(op, Product) and type(wiring) is Dense and min(wiring.shape) >= LONG_ROW:
                self.joined[op.target] = _LongProduct(op, turns[op.weight])


class _LongProduct:
    """For a batch of one. It goes up and down the matrix in turns, and so finds a part cached."""

    def __init__(self, operation: Product, turns: Iterator[bool]) -> None:
        self._operation, self._turns, self._works = operation, turns, True

    def __call__(self, machine: Interpreter) -> None:
        operation = self._operation
        weights, values = machine.whole(operation.weight), machine.whole(operation.operand)
        if self._works and len(values) == 1 and weights.is_contiguous():
            try:
                from ratesim.backends.triton.matvec import product

                sums = product(weights, values.contiguous(), next(self._turns))
                return machine.values.update({operation.target: sums})
            except Exception:  # Triton needs a C compiler. torch raises any other fault again.
                self._works = False
        return Interpreter.run(machine, [operation])


class _Stage:
    def __init__(self, plan: Plan, stage: Operations, arrays: TorchArrays) -> None:
        own = [op.target for op in stage]
        wanted = {slot for op in plan.step if op.target not in own for slot in op.reads()}
        made = tuple(slot for slot in own if slot in wanted or slot in plan.recorded)
        alone = replace(plan, observe=(), advance=(), memories={}, histories=(), recorded=made)
        self._loop = FusedLoop(replace(alone, evaluate=stage), arrays, backwards=False)
        self._stage, self._read = stage, {slot for op in stage for slot in op.reads()} - set(own)

    def __call__(self, machine: Interpreter) -> None:
        batch = max((len(machine.values[slot]) for slot in self._read), default=1)
        try:
            made = self._loop.run(machine, {}, range(1), batch, 1)
        except DoesNotFit:
            return Interpreter.run(machine, self._stage)
        return machine.values.update({slot: samples[:, 0] for slot, samples in made.items()})


def _is_pointwise(operation: Operation) -> bool:
    """The time is left out, since a graph keeps it on the device."""
    leaves = (leaf.leaf if isinstance(leaf, Exact) else leaf for leaf in operation.leaves)
    is_plain = type(operation) is Assign and operation.target.space.wiring is None
    return is_plain and not any(isinstance(leaf, Time) for leaf in leaves)


def _gains(stage: Operations) -> bool:
    calls = [op.operand for op in stage if isinstance(op.operand, Call)]
    is_nested = any(isinstance(part, Call) for call in calls for part in call.arguments)
    return _is_pointwise(stage[0]) and (len(calls) > 1 or is_nested)


def _stages(operations: Operations) -> Iterator[Operations]:
    """All else comes as early as it can, so that the equations of a space form long runs."""
    waiting = list(operations)
    while waiting:
        missing, stage = set[Slot](), list[Operation]()
        for operation in waiting:
            if not _is_pointwise(operation) and missing.isdisjoint(operation.reads()):
                stage.append(operation)
                yield (operation,)
            else:
                missing.add(operation.target)
        if not stage:
            missing.clear()
            for operation in waiting:
                is_alike = operation.target.space is waiting[0].target.space
                if is_alike and _is_pointwise(operation) and missing.isdisjoint(operation.reads()):
                    stage.append(operation)
                else:
                    missing.add(operation.target)
            yield tuple(stage)
        taken = set(map(id, stage))  # several may add to one target
        waiting = [operation for operation in waiting if id(operation) not in taken]
